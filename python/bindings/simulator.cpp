// What the simulator needs from Python: the present settings, and somewhere to send errors, output and progress.
#include "sim/simulator.h"

#include <nanobind/stl/string.h>

#include <chrono>

#include "bindings.h"

namespace tw::python {
namespace {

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

}  // namespace

sim::Options simulation_options() {
  const nb::gil_scoped_acquire gil;
  const nb::object settings = hook("settings")();
  const auto checks = nb::cast<std::string>(settings.attr("checks"));
  sim::Options options{.sm_count = nb::cast<int>(settings.attr("sm_count")), .checks = checks != "off"};
  if (checks == "warn") {
    options.on_warning = [](const sim::SimulationError& error) {
      const nb::gil_scoped_acquire held;
      hook("warn")(to_python(error));
    };
  }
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

void bind_simulator(nb::module_& core) {
  nb::register_exception_translator(translate_error);
  core.def("shared_memory_limits", [](const Target& target) {
    return nb::make_tuple(target.machine().shared_bytes_per_sm, target.shared_bytes_per_block());
  });
}

}  // namespace tw::python
