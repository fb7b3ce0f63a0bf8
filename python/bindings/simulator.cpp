// What the simulator needs from Python: the present settings, and somewhere to send errors, output and progress.
#include "sim/simulator.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "bindings.h"
#include "runtime/executable.h"
#include "runtime/thread_pool.h"

namespace tw::python {
namespace {

using namespace nb::literals;

nb::object hook(const char* name) { return nb::module_::import_("tilewright.simulation.hooks").attr(name); }

nb::object to_python(const sim::SimulationError& error) {
  nb::list notes;
  for (const KernelError::Note& note : error.notes)
    notes.append(nb::make_tuple(file_of(note.loc), note.loc.line, note.text));
  return hook("make_error")(error.kind, error.what(), error.remedy, file_of(error.loc), error.loc.line, notes);
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const sim::SimulationError& error) {
    const nb::object exception = to_python(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  }
}

/// Each of the program's threads stands for a stream.
const std::shared_ptr<sim::LaunchQueue>& launch_queue() {
  static thread_local const auto queue = std::make_shared<sim::LaunchQueue>();
  return queue;
}

/// Takes the GIL a few times a second, which is also when Ctrl-C is noticed.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (!display_) return;
    const nb::gil_scoped_acquire gil;
    display_.reset();
  }

  void update(const Kernel& kernel, int64_t finished, int64_t blocks) {
    const auto now = std::chrono::steady_clock::now();
    if (now - last_ < std::chrono::milliseconds(100)) return;
    last_ = now;
    const nb::gil_scoped_acquire gil;
    if (!display_) display_ = hook("Progress")();
    display_(kernel.name, finished, blocks);
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  nb::object display_;
};

/// For one call, from the present `tilewright.simulate`. Its callbacks take the GIL.
sim::Options simulation_options() {
  const nb::object settings = hook("settings")();
  const auto checks = nb::cast<std::string>(settings.attr("checks"));
  const auto reports = [&](const char* kind) {
    return nb::cast<bool>(settings.attr("report").attr("__contains__")(kind));
  };
  const nb::object threads = settings.attr("threads");
  sim::Options options{.sm_count = nb::cast<int>(settings.attr("sm_count")),
                       .threads = threads.is_none() ? runtime::usable_cores() : nb::cast<int>(threads),
                       .checks = checks != "off",
                       .finite_values = reports("nonfinite"),
                       .whole_outputs = reports("partial"),
                       .queue = launch_queue()};
  options.on_doubt = [](const sim::SimulationError& error) {
    const nb::gil_scoped_acquire held;
    hook("warn")(to_python(error));
  };
  if (checks == "warn") options.on_warning = options.on_doubt;
  options.on_print = [](const std::string& text) {
    const nb::gil_scoped_acquire held;
    hook("write")(nb::bytes(text.data(), text.size()));
  };
  options.on_progress = [progress = std::make_shared<Progress>()](const Kernel& kernel, int64_t finished,
                                                                  int64_t blocks) {
    progress->update(kernel, finished, blocks);
  };
  return options;
}

runtime::ExecutableRef load(const Function& lowered, const std::vector<int>& outputs, const Target& target,
                            const Function* traced, const nb::object& unmerged, std::shared_ptr<sim::Watcher> watcher) {
  sim::Options options = simulation_options();
  for (const Kernel& kernel : traced != nullptr ? traced->kernels : std::vector<Kernel>())
    walk_each<Alloc>(kernel.body, [&](const Stmt&, const Alloc& alloc) { options.declared.push_back(alloc.buffer); });
  if (!unmerged.is_none()) options.unmerged = nb::cast<std::function<Function()>>(unmerged);
  // Probes read what may not be ready, and their barriers hide races.
  options.checks = options.checks && !watcher;
  options.watcher = std::move(watcher);
  return runtime::load_in_simulator(runtime::Plan(lowered, outputs), target, std::move(options));
}

}  // namespace

void bind_simulator(nb::module_& core) {
  nb::register_exception_translator(translate_error);
  core.def("load_in_simulator", &load, "lowered"_a, "outputs"_a, "target"_a, "traced"_a.none() = nb::none(),
           "unmerged"_a.none() = nb::none(), "watcher"_a.none() = nb::none());
  core.def("finish_simulated_launches", [] { launch_queue()->last.reset(); });
  core.def("shared_memory_limits", [](const Target& target) {
    return nb::make_tuple(target.machine().shared_bytes_per_sm, target.shared_bytes_per_block());
  });
}

}  // namespace tw::python
