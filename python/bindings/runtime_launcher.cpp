// The warm call: look up, check, allocate, launch.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>

#include "ir/assumptions.h"
#include "ir/visit.h"
#include "runtime/bind.h"
#include "runtime/driver.h"
#include "runtime/executable.h"
#include "runtime_arguments.h"

namespace tw::python {
namespace {

using namespace tw::runtime;

nb::object tuple_of(const std::vector<int64_t>& values) {
  nb::object tuple = nb::steal(PyTuple_New(static_cast<Py_ssize_t>(values.size())));
  Py_ssize_t index = 0;
  for (int64_t value : values) PyTuple_SetItem(tuple.ptr(), index++, PyLong_FromLongLong(value));
  return tuple;
}

/// The arguments of one call.
struct Inputs {
  explicit Inputs(size_t count) { arguments.reserve(count); }

  void add(nb::handle object) {
    const bool is_tensor = arguments.emplace_back(reader.read(object)).kind == Argument::Kind::Tensor;
    if (is_tensor && first_tensor.is_none()) first_tensor = object;
  }

  ArgumentReader reader;
  std::vector<Argument> arguments;
  nb::handle first_tensor = Py_None;
};

/// The base of JITKernel, whose `_executable(how, gpu, on_host, breaches)` it asks for what it does not know yet. `how`
/// is None for a plain call. Its members are only touched under the GIL.
class Launcher {
 public:
  using Stream = std::optional<uintptr_t>;  ///< Empty for the framework's current one.

  /// `stored` are the positions of the inputs that the kernel surely writes to.
  Launcher(std::string name, std::vector<std::string> inputs, std::vector<size_t> stored)
      : name_(std::move(name)), inputs_(std::move(inputs)), stored_(std::move(stored)) {}

  nb::object call(nb::handle self, nb::handle how, const nb::tuple& args, Stream stream = {}) {
    if (args.size() != inputs_.size()) {
      throw nb::value_error(format("Kernel expected {} inputs, but {} are provided. The inputs of {} are: {}",
                                   inputs_.size(), args.size(), name_, join(inputs_))
                                .c_str());
    }
    for (nb::handle arg : args) {
      if (how.is_none() && may_be_traced(arg)) return frameworks().attr("record")(self, args);
    }
    Inputs inputs(args.size());
    for (nb::handle arg : args) inputs.add(arg);
    return launch(
        self, how, inputs, [&](size_t input) { return PyTuple_GetItem(args.ptr(), static_cast<Py_ssize_t>(input)); },
        stream);
  }

  /// `object_of` gives the Python object of an input.
  nb::object launch(nb::handle self, nb::handle how, Inputs& inputs, Callback<nb::handle(size_t)> object_of,
                    Stream chosen = {}) {
    if (!host_mapped_.empty() && how.is_none()) map_host_memory(self, inputs.arguments);
    const std::vector<Argument>& arguments = inputs.arguments;
    ArgumentReader& reader = inputs.reader;
    const int first = first_tensor(arguments);
    const std::optional<Device> device = first < 0 ? std::nullopt : std::optional(arguments[first].tensor.device);
    nb::handle like = inputs.first_tensor;

    std::vector<Breaches> breaches;
    Variant variant = find_variant(self, how, device, breaches, first);
    Frame frame = bind_inputs(variant.executable->plan(), arguments);
    for (size_t input : stored_) {
      if (arguments[input].kind == Argument::Kind::Tensor && overlaps_itself(arguments[input].tensor))
        refuse_overlap(input, arguments[input].tensor);
    }
    frame.sm_count = variant.executable->sm_count();
    const nb::object outputs = allocate_outputs(*variant.executable, like, frame, reader);

    for (Breaches broken; !(broken = variant.executable->plan().breaches(frame)).empty();) {
      breaches.push_back(std::move(broken));
      variant = find_variant(self, how, device, breaches, first);
      frame.slots.resize(variant.executable->plan().slot_count());
    }

    if (has_repacked_operands(variant.executable->plan()) &&
        (chosen || !nb::cast<bool>(frameworks().attr("can_allocate")(like)))) {
      breaches.push_back({kLendsNoWorkspace});
      variant = find_variant(self, how, device, breaches, first);
      frame.slots.resize(variant.executable->plan().slot_count());
    }

    // The framework's allocator is ordered by the stream, so scratch can be given back as soon as it is in use.
    const Executable& executable = *variant.executable;
    const std::vector<nb::object> scratch = allocate_scratch(executable, like, frame, reader);
    const Py_ssize_t output_count = PyList_Size(outputs.ptr());
    if (like.is_none() && output_count > 0) like = PyList_GetItem(outputs.ptr(), 0);
    const bool on_gpu = executable.device().kind == Device::Kind::Cuda;
    void* stream = on_gpu && !chosen ? current_stream(like, executable.device().index)
                                     : reinterpret_cast<void*>(chosen.value_or(0));
    {
      const nb::gil_scoped_release unlocked;  // Even a GPU launch blocks when the queue is full.
      executable.run(frame, stream);
    }
    for (size_t input : stored_) note_write(object_of(input));
    return output_count == 1 ? nb::borrow(PyList_GetItem(outputs.ptr(), 0)) : outputs;
  }

  /// These inputs are pinned host memory.
  void set_host_mapped(std::vector<size_t> inputs) { host_mapped_ = std::move(inputs); }

 private:
  /// As a breach: the arrays' library has no allocator that we know, or the call is on a stream that it does not
  /// follow.
  static constexpr int kLendsNoWorkspace = -1;

  static bool has_repacked_operands(const Plan& plan) {
    return std::any_of(plan.scratch().begin(), plan.scratch().end(),
                       [](const auto& scratch) { return scratch.buffer->name.ends_with(kRepacked); });
  }

  struct Variant {
    nb::object owner;
    const Executable* executable;
  };
  struct KnownVariant {
    int gpu;
    std::vector<Breaches> breaches;  ///< Of the fast variant, then of the one that this led to, and so on.
    Variant variant;
  };
  struct Allocator {
    nb::object tensor_class;
    Device device;
    Type type;
    nb::object allocate;
  };

  /// Afterwards those inputs are tensors of the GPU that the others are on, or else of the current one.
  void map_host_memory(nb::handle self, std::vector<Argument>& arguments) const {
    const nb::object current = self.attr("_gpu_for_host_memory")();
    if (current.is_none()) return;
    Device gpu{Device::Kind::Cuda, nb::cast<int>(current)};
    for (const Argument& argument : arguments) {
      if (argument.kind == Argument::Kind::Tensor && argument.tensor.device.kind == gpu.kind)
        gpu = argument.tensor.device;
    }
    for (size_t input : host_mapped_) {
      if (arguments[input].kind != Argument::Kind::Tensor) continue;
      Tensor& tensor = arguments[input].tensor;
      if (tensor.device.kind != Device::Kind::Cpu) refuse_device(input, "cpu, in pinned memory", tensor.device);
      tensor.device = gpu;
      if (tensor.data == nullptr) continue;
      tensor.data = mapped_address(tensor.data, gpu.index);
      if (tensor.data == nullptr)
        throw CallError(
            format("kernel {} input {} is host-mapped, but its memory is not pinned", name_, inputs_[input]));
    }
  }

  /// Checks that every tensor is where the first one is. Its position, or -1.
  int first_tensor(const std::vector<Argument>& arguments) const {
    int first = -1;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].kind != Argument::Kind::Tensor) continue;
      if (first < 0) first = static_cast<int>(i);
      const Device expected = arguments[first].tensor.device, given = arguments[i].tensor.device;
      if (given.kind == Device::Kind::Other) refuse_device(i, "cuda or cpu", given);
      if (given != expected) refuse_device(i, format("{}, where {} is", expected, inputs_[first]), given);
    }
    return first;
  }

  [[noreturn]] void refuse_device(size_t input, const std::string& expected, Device given) const {
    throw CallError(
        format("kernel {} input {} device expected {}, but got {}", name_, inputs_[input], expected, given));
  }

  [[noreturn]] void refuse_overlap(size_t input, const Tensor& tensor) const {
    throw CallError(
        format("kernel {} input {} is written, but several of its elements share one address (shape ({}), strides "
               "({})): pass a copy",
               name_, inputs_[input], join(tensor.shape), join(tensor.strides)));
  }

  Variant find_variant(nb::handle self, nb::handle how, std::optional<Device> device,
                       const std::vector<Breaches>& breaches, int first) {
    // Only a plain call on a GPU's tensors always goes the same way: any other may be sent to the simulator.
    const int gpu = device && device->kind == Device::Kind::Cuda ? device->index : -1;
    const bool is_settled = gpu >= 0 && how.is_none();
    for (const KnownVariant& known : variants_) {
      if (is_settled && known.gpu == gpu && known.breaches == breaches) return known.variant;
    }
    const nb::object owner =
        self.attr("_executable")(how, gpu >= 0 ? nb::cast(gpu) : nb::none(), device && gpu < 0, breaches);
    // In place of an executable comes a description of the device that the kernel needs.
    if (nb::isinstance<nb::str>(owner)) refuse_device(first, nb::cast<std::string>(owner), device.value());
    Variant variant{owner, nb::cast<const Executable*>(owner)};
    TW_CHECK(!device || *device == variant.executable->device());
    if (is_settled) variants_.push_back({gpu, breaches, variant});
    return variant;
  }

  nb::object find_allocator(nb::handle like, Device device, Type type) {
    for (const Allocator& known : allocators_) {
      if (known.tensor_class.is(like.type()) && known.device == device && known.type == type) return known.allocate;
    }
    const nb::object gpu = device.kind == Device::Kind::Cuda ? nb::cast(device.index) : nb::none();
    nb::object allocate = frameworks().attr("allocator")(like, gpu, to_string(type));
    allocators_.push_back({nb::borrow(like.type()), device, type, allocate});
    return allocate;
  }

  nb::object allocate(const Executable& executable, nb::handle like, Type type, const Plan::Storage& storage,
                      Slot& slot, ArgumentReader& reader) {
    nb::object tensor =
        find_allocator(like, executable.device(), type)(tuple_of(storage.shape), tuple_of(storage.strides));
    const Argument made = reader.read_new(tensor);
    if (made.kind != Argument::Kind::Tensor || made.tensor.device != executable.device()) {
      throw CallError(format("kernel {} could not allocate a tensor on {}", name_, executable.device()));
    }
    place(slot, made.tensor);
    if (slot.pointer() == nullptr && slot.begin != slot.end) {
      allocators_.clear();  // One may be a method of a fake tensor.
      throw CallError(format("kernel {} cannot run while the framework makes fake tensors", name_));
    }
    return tensor;
  }

  nb::list allocate_outputs(const Executable& executable, nb::handle like, Frame& frame, ArgumentReader& reader) {
    const Plan& plan = executable.plan();
    nb::list outputs;
    for (int position : plan.outputs()) {
      outputs.append(allocate(executable, like, storage_type(plan.params()[position].buffer->type),
                              plan.output_storage(position, frame), frame.slots[position], reader));
    }
    return outputs;
  }

  std::vector<nb::object> allocate_scratch(const Executable& executable, nb::handle like, Frame& frame,
                                           ArgumentReader& reader) {
    const Plan& plan = executable.plan();
    std::vector<nb::object> scratch;
    for (size_t i = 0; i < plan.scratch().size(); ++i) {
      scratch.push_back(allocate(executable, like, kUInt8, {{plan.scratch_bytes(i, frame)}, {1}},
                                 frame.slots[plan.scratch()[i].slot], reader));
    }
    return scratch;
  }

  std::string name_;
  std::vector<std::string> inputs_;
  std::vector<size_t> host_mapped_;
  std::vector<size_t> stored_;
  std::vector<KnownVariant> variants_;
  std::vector<Allocator> allocators_;
};

/// Finds and launches an eager function's kernel, for one way of writing a call, without binding a signature.
/// A call's *values* are its positional arguments, its keyword arguments, then the defaults that it leaves in place.
class Shortcut {
 public:
  /// Where a constant is read: the number of an input, an axis, and whether it is the stride.
  using Source = std::tuple<size_t, size_t, bool>;

  /// `inputs` and `statics` are positions among the values.
  Shortcut(std::vector<size_t> inputs, std::vector<size_t> statics, nb::tuple defaults)
      : inputs_(std::move(inputs)), statics_(std::move(statics)), defaults_(std::move(defaults)) {}

  /// None if no such call has been learnt.
  nb::object launch(const nb::tuple& args, const nb::dict& kwargs) {
    const std::vector<nb::handle> values = values_of(args, kwargs);
    PyObject* number = PyDict_GetItemWithError(family_numbers_.ptr(), static_key(values).ptr());
    if (number == nullptr) return PyErr_Clear(), nb::none();
    Family& family = families_[PyLong_AsSize_t(number)];
    Inputs inputs(inputs_.size());
    const std::optional<Constants> constants = read(values, family.sources, inputs);
    const auto found = constants ? family.kernels.find(*constants) : family.kernels.end();
    if (found == family.kernels.end()) return nb::none();
    return nb::inst_ptr<Launcher>(found->second)->launch(found->second, Py_None, inputs, [&](size_t input) {
      return values[inputs_[input]];
    });
  }

  void learn(const nb::tuple& args, const nb::dict& kwargs, const std::vector<Source>& sources,
             nb::pointer_and_handle<Launcher> kernel) {
    const std::vector<nb::handle> values = values_of(args, kwargs);
    Inputs inputs(inputs_.size());
    const std::optional<Constants> constants = read(values, sources, inputs);
    if (!constants) return;
    const auto number = nb::cast<size_t>(family_numbers_.attr("setdefault")(static_key(values), families_.size()));
    if (number == families_.size()) families_.push_back({sources, {}});
    families_[number].kernels.emplace(*constants, nb::borrow(kernel.h));
  }

 private:
  using Constants = std::vector<int64_t>;
  /// The kernels for one choice of static arguments.
  struct Family {
    std::vector<Source> sources;
    std::map<Constants, nb::object> kernels;
  };

  std::vector<nb::handle> values_of(const nb::tuple& args, const nb::dict& kwargs) const {
    std::vector<nb::handle> values;
    values.reserve(args.size() + kwargs.size() + defaults_.size());
    for (nb::handle value : args) values.push_back(value);
    for (const auto& [name, value] : kwargs) values.push_back(value);
    for (nb::handle value : defaults_) values.push_back(value);
    return values;
  }

  /// With their types, since 1, 1.0 and True are equal, and may trace differently.
  nb::object static_key(const std::vector<nb::handle>& values) const {
    nb::object key = nb::steal(PyTuple_New(2 * std::ssize(statics_)));
    Py_ssize_t index = 0;
    for (size_t position : statics_) {
      const nb::handle value = values.at(position);
      for (nb::handle part : {value.type(), value}) PyTuple_SetItem(key.ptr(), index++, part.inc_ref().ptr());
    }
    return key;
  }

  std::optional<Constants> read(const std::vector<nb::handle>& values, const std::vector<Source>& sources,
                                Inputs& inputs) const {
    for (size_t position : inputs_) {
      if (may_be_traced(values.at(position))) return std::nullopt;
      inputs.add(values[position]);
    }
    Constants constants;
    constants.reserve(sources.size());
    for (const auto& [input, axis, is_stride] : sources) {
      const Argument& argument = inputs.arguments.at(input);
      const std::span<const int64_t> sizes = is_stride ? argument.tensor.strides : argument.tensor.shape;
      if (argument.kind != Argument::Kind::None && axis >= sizes.size()) return std::nullopt;
      constants.push_back(axis < sizes.size() ? sizes[axis] : 0);
    }
    return constants;
  }

  std::vector<size_t> inputs_, statics_;
  nb::tuple defaults_;
  nb::dict family_numbers_;
  std::deque<Family> families_;
};

/// The interpreter calls this with no Python frame and no search for an overload, which are 4% of a launch.
PyObject* call_slot(PyObject* self, PyObject* args, PyObject* keywords) noexcept {
  try {
    if (!nb::inst_ready(self)) throw nb::type_error("the kernel was never initialised");
    if (keywords != nullptr && PyDict_Size(keywords) > 0) {
      return PyObject_Call(nb::getattr(self, "_call_with_options").ptr(), args, keywords);
    }
    return nb::inst_ptr<Launcher>(self)->call(self, Py_None, nb::borrow<nb::tuple>(args)).release().ptr();
  } catch (...) {
    // Only a bound function translates exceptions.
    const nb::object rethrow = nb::cpp_function([error = std::current_exception()] { std::rethrow_exception(error); });
    return PyObject_CallNoArgs(rethrow.ptr());
  }
}

/// Whoever looks up the class's `__call__`, as a tracer does, finds `function`; a call still takes the slot.
void show_call_as(const nb::type_object& subclass, const nb::callable& function) {
  const nb::object members = nb::steal(PyObject_GenericGetDict(subclass.ptr(), nullptr));
  if (!members.is_valid()) throw nb::python_error();
  members["__call__"] = function;
  PyType_Modified(reinterpret_cast<PyTypeObject*>(subclass.ptr()));
}

}  // namespace

void bind_launcher(nb::module_& m) {
  using Self = nb::pointer_and_handle<Launcher>;
  static const PyType_Slot kSlots[] = {{Py_tp_call, reinterpret_cast<void*>(call_slot)}, {}};
  nb::class_<Launcher>(m, "Launcher", nb::type_slots(kSlots))
      .def(nb::init<std::string, std::vector<std::string>, std::vector<size_t>>())
      .def("_set_host_mapped", &Launcher::set_host_mapped)
      .def("_launch", [](Self self, const nb::tuple& args) { return self.p->call(self.h, Py_None, args); })
      .def("_launch_on", [](Self self, Launcher::Stream stream,
                            const nb::tuple& args) { return self.p->call(self.h, Py_None, args, stream); })
      .def("_call",
           [](Self self, const nb::str& how, const nb::tuple& args) { return self.p->call(self.h, how, args); });
  m.def("show_call_as", &show_call_as);
  nb::class_<Shortcut>(m, "Shortcut")
      .def(nb::init<std::vector<size_t>, std::vector<size_t>, nb::tuple>())
      .def("launch", &Shortcut::launch)
      .def("learn", &Shortcut::learn);
}

}  // namespace tw::python
