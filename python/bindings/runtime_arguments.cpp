#include "runtime_arguments.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "runtime_dlpack.h"

namespace tw::python {
namespace {

using runtime::Argument;
using runtime::Device;

/// What a class offers for reading its instances without running Python.
struct TensorClass {
  PyObject* type;
  const dlpack::ExchangeTable* table;
  PyObject* is_negated;  ///< torch's lazy negation does not cross DLPack, so it has to be asked for.
  bool may_be_traced;
  PyCFunction native_is_negated = nullptr;  ///< The same, where it can be called without the interpreter.
  PyObject* note_writes = nullptr;          ///< Takes a tuple of instances, if their framework wants to know.
};

PyCFunction native_method(nb::handle object, const char* name) {
  const nb::object method = nb::getattr(object, name, nb::none());
  const bool is_native = PyCFunction_Check(method.ptr()) && PyCFunction_GetFlags(method.ptr()) == METH_NOARGS &&
                         PyCFunction_GetSelf(method.ptr()) == object.ptr();
  return is_native ? PyCFunction_GetFunction(method.ptr()) : nullptr;
}

bool is_negated(const TensorClass& type, nb::handle object) {
  if (type.native_is_negated == nullptr) return type.is_negated && nb::handle(type.is_negated)(object).ptr() == Py_True;
  const nb::object answer = nb::steal(type.native_is_negated(object.ptr(), nullptr));
  if (!answer.is_valid()) throw nb::python_error();
  return answer.ptr() == Py_True;
}

TensorClass class_of(nb::handle object) {
  static std::vector<TensorClass> known;  // Its references are never dropped, so no address is reused.
  const nb::handle type = object.type();
  for (const TensorClass& entry : known) {
    if (entry.type == type.ptr()) return entry;
  }
  constexpr const char* kCapsule = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const dlpack::ExchangeTable* table = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), kCapsule) != 0) {
    table = static_cast<const dlpack::ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kCapsule));
  }
  while (table != nullptr && table->major != dlpack::kMajorVersion) table = table->older;
  if (table != nullptr && table->view == nullptr) table = nullptr;
  PyObject* negated = nb::hasattr(type, "is_neg") ? nb::getattr(type, "is_neg").release().ptr() : nullptr;
  const bool may_be_traced = nb::cast<bool>(frameworks().attr("may_be_traced")(object));
  nb::object note_writes = frameworks().attr("write_listener")(object);
  return known.emplace_back(TensorClass{type.inc_ref().ptr(), table, negated, may_be_traced,
                                        native_method(object, "is_neg"),
                                        note_writes.is_none() ? nullptr : note_writes.release().ptr()});
}

Scalar by_width(int bits, std::initializer_list<Scalar> candidates) {
  for (Scalar scalar : candidates) {
    if (Type{scalar}.element_bits() == bits) return scalar;
  }
  return Scalar::Void;
}

Scalar scalar_of(const dlpack::Tensor& tensor) {
  using enum Scalar;
  switch (tensor.code) {
    case dlpack::kInt: return by_width(tensor.bits, {Int32, Int64, Int8, Int16, Int4});
    case dlpack::kUInt: return by_width(tensor.bits, {UInt8, UInt32, UInt16, UInt64, UInt4});
    case dlpack::kFloat: return by_width(tensor.bits, {Float16, Float32, Float64});
    case dlpack::kBFloat: return BFloat16;
    case dlpack::kBool: return Bool;
    case dlpack::kE4M3:
    case dlpack::kE4M3Finite: return Float8E4M3;
    case dlpack::kE5M2: return Float8E5M2;
    case dlpack::kE8M0: return Float8E8M0;
    case dlpack::kE2M1: return Float4E2M1;
    default: return Void;
  }
}

Device device_of(int32_t type, int32_t index) {
  if (type == dlpack::kCpu || type == dlpack::kCudaHost) return {};
  return {type == dlpack::kCuda || type == dlpack::kCudaManaged ? Device::Kind::Cuda : Device::Kind::Other, index};
}

Argument other(std::string_view description) { return {.kind = Argument::Kind::Other, .foreign_name = description}; }

Argument read_integer(nb::handle object) {
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (overflow == 0) return {.kind = Argument::Kind::Integer, .integer = value};
  const uint64_t bits = PyLong_AsUnsignedLongLong(object.ptr());
  if (PyErr_Occurred() == nullptr) {
    return {.kind = Argument::Kind::Integer, .integer = static_cast<int64_t>(bits), .above_int64 = true};
  }
  PyErr_Clear();
  return other("an int of more than 64 bits");
}

}  // namespace

nb::module_ frameworks() { return nb::module_::import_("tilewright.frameworks"); }

Argument ArgumentReader::read(nb::handle object) {
  PyObject* raw = object.ptr();
  if (object.is_none()) return {};
  if (PyBool_Check(raw)) return {.kind = Argument::Kind::Bool, .integer = raw == Py_True ? 1 : 0};
  if (PyLong_Check(raw)) return read_integer(object);
  if (PyFloat_CheckExact(raw)) return {.kind = Argument::Kind::Real, .real = PyFloat_AsDouble(raw)};

  if (is_negated(class_of(object), object)) return other("a lazily negated view: call .resolve_neg() on it");
  return read_new(object);
}

Argument ArgumentReader::read_new(nb::handle object) {
  const dlpack::ExchangeTable* table = class_of(object).table;
  if (table == nullptr) return read_described(object);
  dlpack::Tensor tensor{};
  if (table->view(object.ptr(), &tensor) == 0) return from_dlpack(object, &tensor);
  PyErr_Clear();
  return other("a tensor with no dense memory of its own");
}

Argument ArgumentReader::read_described(nb::handle object) {
  const nb::object description = objects_.emplace_back(frameworks().attr("describe")(object));
  if (PyCapsule_CheckExact(description.ptr())) return read_capsule(object, description);
  if (nb::isinstance<nb::str>(description)) return other(keep_text(description));
  if (!nb::isinstance<nb::tuple>(description)) return read(description);

  auto field = [&](int index) -> nb::object { return description[index]; };
  const std::string_view type_name = keep_text(field(3));
  const runtime::Tensor tensor{reinterpret_cast<void*>(nb::cast<uintptr_t>(field(0))),
                               device_of(nb::cast<int>(field(1)), nb::cast<int>(field(2))),
                               parse_type(type_name).value_or(kVoid),
                               sizes_.emplace_back(nb::cast<std::vector<int64_t>>(field(4))),
                               sizes_.emplace_back(nb::cast<std::vector<int64_t>>(field(5))),
                               nb::cast<bool>(field(6))};
  return {.kind = Argument::Kind::Tensor, .tensor = tensor, .foreign_name = type_name};
}

// The capsule is left unconsumed: it owns the tensor until the reader drops it.
Argument ArgumentReader::read_capsule(nb::handle object, nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    return from_dlpack(object, PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  }
  const auto* versioned =
      static_cast<dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (versioned == nullptr) throw nb::python_error();
  if (versioned->major != dlpack::kMajorVersion) return other("a tensor of an unknown DLPack version");
  if ((versioned->flags & dlpack::kPaddedToBytes) != 0 && versioned->tensor.bits < 8) {
    return other("a tensor with one 4-bit value to a byte; pack two into each uint8");
  }
  Argument argument = from_dlpack(object, &versioned->tensor);
  argument.tensor.read_only = (versioned->flags & dlpack::kReadOnly) != 0;
  return argument;
}

Argument ArgumentReader::from_dlpack(nb::handle object, const void* dlpack_tensor) {
  const auto& from = *static_cast<const dlpack::Tensor*>(dlpack_tensor);
  const auto rank = static_cast<size_t>(from.rank);
  Argument argument{.kind = Argument::Kind::Tensor};
  runtime::Tensor& tensor = argument.tensor;
  tensor.data = from.data != nullptr ? static_cast<char*>(from.data) + from.byte_offset : nullptr;
  tensor.device = device_of(from.device_type, from.device_id);
  tensor.type = {scalar_of(from), static_cast<uint8_t>(from.lanes)};
  tensor.shape = {from.shape, rank};
  if (from.strides != nullptr) {
    tensor.strides = {from.strides, rank};
  } else {
    std::vector<int64_t>& dense = sizes_.emplace_back(rank, 1);
    for (size_t axis = rank; axis-- > 1;) dense[axis - 1] = dense[axis] * from.shape[axis];
    tensor.strides = dense;
  }
  if (tensor.type.scalar == Scalar::Void) {
    tensor.type = kVoid;
    argument.foreign_name = keep_text(nb::str(nb::handle(nb::getattr(object, "dtype", nb::str("another type")))));
  }
  return argument;
}

std::string_view ArgumentReader::keep_text(nb::object text) {
  return nb::cast<std::string_view>(objects_.emplace_back(std::move(text)));
}

bool may_be_traced(nb::handle object) { return class_of(object).may_be_traced; }

void note_write(nb::handle tensor) {
  PyObject* listener = class_of(tensor).note_writes;
  if (listener == nullptr) return;
  const nb::object tensors = nb::steal(PyTuple_New(1));
  if (!tensors.is_valid()) throw nb::python_error();
  PyTuple_SetItem(tensors.ptr(), 0, tensor.inc_ref().ptr());
  // Every launch that writes an input comes here, so a native listener is called without the interpreter.
  const bool is_native = PyCFunction_Check(listener) && PyCFunction_GetFlags(listener) == METH_O;
  PyObject* result = is_native ? PyCFunction_GetFunction(listener)(PyCFunction_GetSelf(listener), tensors.ptr())
                               : PyObject_CallFunctionObjArgs(listener, tensors.ptr(), nullptr);
  if (!nb::steal(result).is_valid()) throw nb::python_error();
}

void* current_stream(nb::handle tensor, int device) {
  const dlpack::ExchangeTable* table = class_of(tensor).table;
  if (table == nullptr) {
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(frameworks().attr("current_stream")(tensor, device)));
  }
  void* stream = nullptr;
  if (table->current_stream(dlpack::kCuda, device, &stream) != 0) throw nb::python_error();
  return stream;
}

}  // namespace tw::python
