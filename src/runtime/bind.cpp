#include "runtime/bind.h"

#include <algorithm>
#include <bit>

#include "ir/number.h"
#include "ir/visit.h"

namespace tw::runtime {
namespace {

std::string describe(const Argument& argument) {
  switch (argument.kind) {
    case Argument::Kind::None: return "None";
    case Argument::Kind::Tensor: return "a tensor";
    case Argument::Kind::Bool: return "a bool";
    case Argument::Kind::Integer: return "an int";
    case Argument::Kind::Real: return "a float";
    case Argument::Kind::Other: return std::string(argument.foreign_name);
  }
  TW_UNREACHABLE();
}

bool fits(int64_t value, Type type) {
  if (type.is_bool()) return value == 0 || value == 1;
  return wrap_integer(type.scalar, value) == value && (value >= 0 || type.is_signed());
}

/// Can a tensor of `given` elements stand for one of `declared`?
bool accepts(Type declared, Type given) {
  if (declared == given) return true;
  if (declared.element_bits() < 8) return given.is_integer() || given.scalar == declared.scalar;
  if (given.lanes != 1) return false;
  if (declared.is_bool()) return given.is_bool() || (given.is_integer() && given.bits() == 8);
  return given.scalar == (declared.scalar == Scalar::TFloat32 ? Scalar::Float32 : declared.scalar);
}

/// Would a pointer to `given` elements be misread as one to `declared`? Bytes and integers may stand for a value's
/// bits.
bool is_misread(Type declared, Type given, bool are_as_many) {
  const auto is_raw = [](Type type) {
    return type.element_bits() < 8 || (!type.is_float() && type.element().bytes() == 1);
  };
  if (accepts(declared, given) || given == kVoid || is_raw(declared) || is_raw(given)) return false;
  if (given.is_float()) return declared.is_float();
  return declared.element_bits() != given.element_bits() && (declared.is_float() || are_as_many);
}

bool is_empty(const Tensor& tensor) {
  return std::find(tensor.shape.begin(), tensor.shape.end(), 0) != tensor.shape.end();
}

bool is_contiguous(const Tensor& tensor) {
  int64_t expected = 1;
  for (size_t axis = tensor.shape.size(); axis-- > 0;) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

class Binder {
 public:
  explicit Binder(const Plan& plan) : plan_(plan) { frame_.slots.resize(plan.slot_count()); }

  Frame run(std::span<const Argument> inputs) && {
    TW_CHECK(inputs.size() == plan_.inputs().size());
    // Scalars go first, since shapes may name them.
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!input(i).buffer) bind_scalar(input(i), inputs[i]);
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (input(i).buffer) bind_tensor(input(i), inputs[i]);
    }
    settle_waiting();
    for (const Size& stride : free_strides_) {
      const int slot = stride.declared->solve(frame_, stride.given);
      if (slot >= 0 && !is_valid_symbol(slot)) frame_.slots[slot].value = 0;
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].kind == Argument::Kind::None || (input(i).buffer && is_empty(inputs[i].tensor))) {
        for (const Formula& extent : input(i).shape) extent.zero_unbound(frame_);
        for (const Formula& stride : input(i).strides) stride.zero_unbound(frame_);
      }
    }
    for (const auto& [var, slot] : plan_.scalar_slots()) {
      if (frame_.slots[slot].bound) continue;
      throw CallError(
          format("kernel {} cannot tell `{}` from its inputs: use it in an input's shape, or pass it as a "
                 "scalar parameter",
                 plan_.function().name, var->text));
    }
    plan_.check_requirements(frame_);
    return std::move(frame_);
  }

 private:
  /// An extent or stride, as declared and as given.
  struct Size {
    const Plan::Operand* operand;
    const Formula* declared;
    int64_t given;
    size_t axis;
    bool is_stride;
  };

  const Plan::Operand& input(size_t index) const { return plan_.params()[plan_.inputs()[index]]; }
  const Param& param(const Plan::Operand& operand) const { return plan_.function().params[operand.slot]; }

  [[noreturn]] void refuse(const Plan::Operand& operand, const std::string& why) const {
    throw CallError(format("kernel {} input {} {}", plan_.function().name, param(operand).name(), why));
  }

  void bind_scalar(const Plan::Operand& operand, const Argument& argument) {
    using Kind = Argument::Kind;
    const Type type = param(operand).scalar->type;
    if (type == kPointer) return bind_pointer(operand, argument);
    const bool is_whole = argument.kind == Kind::Integer || argument.kind == Kind::Bool;
    if (!is_whole && !(type.is_float() && argument.kind == Kind::Real)) {
      refuse(operand, format("expected a scalar of type {}, but got {}", type, describe(argument)));
    }
    const auto as_unsigned = static_cast<uint64_t>(argument.integer);
    int64_t value = argument.integer;
    if (type.is_float()) {
      const double whole = argument.above_int64 ? static_cast<double>(as_unsigned) : static_cast<double>(value);
      const double real = is_whole ? whole : argument.real;
      value = type == kFloat32 ? std::bit_cast<uint32_t>(static_cast<float>(real))
                               : static_cast<int64_t>(encode_float(type.scalar, real));
    } else if (argument.above_int64 ? type != kUInt64 : !fits(value, type)) {
      refuse(operand, format("expected a scalar of type {}, but got {}, which it cannot hold", type,
                             argument.above_int64 ? std::to_string(as_unsigned) : std::to_string(value)));
    }
    frame_.slots[operand.slot] = {value, true};
  }

  bool has_declared_count(const Plan::Operand& operand, const Tensor& tensor) const {
    uint64_t declared = 1, given = 1;
    for (const Formula& extent : operand.shape) declared *= extent.try_value(frame_).value_or(0);
    for (int64_t extent : tensor.shape) given *= extent;
    return declared == given && given > 0;
  }

  void bind_pointer(const Plan::Operand& operand, const Argument& argument) {
    if (argument.kind == Argument::Kind::Tensor) {
      // A pointer that the kernel also uses as such may be made into tensors of other types too.
      if (operand.buffer && !param(operand).may_alias &&
          is_misread(operand.buffer->type, argument.tensor.type, has_declared_count(operand, argument.tensor))) {
        refuse(operand,
               format("dtype expected {}, but got {}: to reinterpret its bits, pass a view of it or its address",
                      operand.buffer->type, argument.tensor.type));
      }
      return bind_memory(operand, argument.tensor);
    }
    if (argument.kind != Argument::Kind::None && argument.kind != Argument::Kind::Integer) {
      refuse(operand, format("expected a tensor or an address, but got {}", describe(argument)));
    }
    if (argument.integer == 0 && operand.access != Access::None) {
      refuse(operand, format("expected a tensor, since the kernel uses it, but got {}",
                             argument.kind == Argument::Kind::None ? "None" : "a null address"));
    }
    frame_.slots[operand.slot] = {argument.integer, true};
  }

  void bind_memory(const Plan::Operand& operand, const Tensor& tensor) {
    if (tensor.data == nullptr && operand.access != Access::None && !is_empty(tensor)) {
      refuse(operand, "has a null data pointer: a fake or meta tensor cannot be passed to a kernel");
    }
    if (tensor.read_only && writes(operand.access)) refuse(operand, "is read-only, but the kernel writes to it");
    place(frame_.slots[operand.slot], tensor);
  }

  void bind_tensor(const Plan::Operand& operand, const Argument& argument) {
    if (param(operand).is_pointer || argument.kind == Argument::Kind::None) return bind_pointer(operand, argument);
    if (argument.kind != Argument::Kind::Tensor) {
      refuse(operand, format("expected a tensor, but got {}", describe(argument)));
    }
    const Tensor& tensor = argument.tensor;
    const Type declared = operand.buffer->type;
    if (!accepts(declared, tensor.type)) {
      refuse(operand, format("dtype expected {}, but got {}", declared,
                             tensor.type == kVoid ? std::string(argument.foreign_name) : to_string(tensor.type)));
    }
    bind_memory(operand, tensor);
    if (declared.element_bits() < 8 && has_declared_bits(operand, tensor)) return;
    if (tensor.shape.size() != operand.shape.size()) {
      refuse(operand, format("ndim expected {}, but got {} (shape ({}))", operand.shape.size(), tensor.shape.size(),
                             join(tensor.shape)));
    }
    bind_sizes(operand, tensor);
  }

  /// Packed values come in any dense shape that holds the right number of bits.
  static bool has_declared_bits(const Plan::Operand& operand, const Tensor& tensor) {
    int64_t declared = 1, given = tensor.type.bits();
    for (size_t axis = operand.shape.size(); axis-- > 0;) {
      const std::optional<int64_t> extent = as_int(operand.shape[axis].expr());
      if (!extent || !is_int(operand.strides[axis].expr(), declared)) return false;
      declared *= *extent;
    }
    for (int64_t extent : tensor.shape) given *= extent;
    return round_up(declared * operand.buffer->type.bits(), 8) == given && is_contiguous(tensor);
  }

  void bind_sizes(const Plan::Operand& operand, const Tensor& tensor) {
    const size_t rank = tensor.shape.size();
    const int64_t given_bits = tensor.type.bits(), declared_bits = operand.buffer->type.bits();
    // Where the elements differ in size, the last extent and the other strides count the declared ones.
    auto rescaled = [&](int64_t size) {
      if (given_bits == declared_bits) return size;
      if (size * given_bits % declared_bits != 0 || (tensor.shape.back() > 1 && tensor.strides.back() != 1)) {
        refuse(operand, format("expected rows of whole, adjacent {} elements", operand.buffer->type));
      }
      return size * given_bits / declared_bits;
    };
    for (size_t axis = 0; axis < rank; ++axis) {
      const int64_t extent = axis + 1 == rank ? rescaled(tensor.shape[axis]) : tensor.shape[axis];
      require({&operand, &operand.shape[axis], extent, axis, false});
    }
    if (is_empty(tensor)) return;
    for (size_t axis = 0; axis < rank; ++axis) {
      Size stride{&operand, &operand.strides[axis], tensor.strides[axis], axis, true};
      if (axis + 1 == rank && given_bits != declared_bits) {
        stride.given = 1;
      } else if (tensor.shape[axis] == 1) {
        if (!stride.declared->try_value(frame_)) free_strides_.push_back(stride);
        continue;
      } else {
        stride.given = rescaled(stride.given);
      }
      require(stride);
    }
  }

  void require(const Size& size) {
    if (!settle(size)) waiting_.push_back(size);
  }

  /// Compares a size or solves for its one unknown. False if it has to wait for more symbols.
  bool settle(const Size& size) {
    std::optional<int64_t> expected = size.declared->try_value(frame_);
    if (expected == size.given) return true;
    if (expected) refuse_size(size, as_int(size.declared->expr()) ? "" : format(" = {}", *expected), hint(size));
    const int slot = size.declared->solve(frame_, size.given);
    if (slot < 0) return false;
    if (size.declared->try_value(frame_) != size.given || frame_.slots[slot].value < 0) {
      refuse_size(size, "", format(", which no whole `{}` from 0 up can give", symbol(slot)->text));
    }
    if (!is_valid_symbol(slot)) {
      refuse_size(
          size, "",
          format(", too much for {}: declare T.dynamic(\"{}\", \"int64\")", symbol(slot)->type, symbol(slot)->text));
    }
    return true;
  }

  void settle_waiting() {
    while (!waiting_.empty()) {
      if (std::erase_if(waiting_, [&](const Size& size) { return settle(size); }) > 0) continue;
      // A size like `rows * 0` says nothing of `rows`, and holds whatever that is.
      const Size size = waiting_.front();
      if (size.given != 0) refuse_size(size, "", ", from which its symbols cannot be told: pass them as scalars");
      size.declared->zero_unbound(frame_);
      if (!settle(size)) refuse_size(size, "", "");
    }
  }

  static std::string hint(const Size& size) {
    return size.is_stride ? ": pass a contiguous tensor, or declare its strides with T.StridedTensor" : "";
  }

  [[noreturn]] void refuse_size(const Size& size, const std::string& value, const std::string& why) const {
    refuse(*size.operand, format("{}[{}] expected {}{}, but got {}{}", size.is_stride ? "strides" : "shape", size.axis,
                                 size.declared->expr(), value, size.given, why));
  }

  const Expr& symbol(int slot) const {
    for (const auto& [var, number] : plan_.scalar_slots()) {
      if (number == slot) return var;
    }
    TW_UNREACHABLE();
  }
  bool is_valid_symbol(int slot) const {
    const int64_t value = frame_.slots[slot].value;
    return value >= 0 && fits(value, symbol(slot)->type);
  }

  const Plan& plan_;
  Frame frame_;
  std::vector<Size> waiting_;
  std::vector<Size> free_strides_;  ///< Of dimensions of size 1: never checked, and a symbol's last resort.
};

}  // namespace

Frame bind_inputs(const Plan& plan, std::span<const Argument> inputs) { return Binder(plan).run(inputs); }

bool overlaps_itself(const Tensor& tensor) {
  if (is_contiguous(tensor) || is_empty(tensor)) return false;
  for (size_t inner = 0; inner < tensor.shape.size(); ++inner) {
    const int64_t step = std::abs(tensor.strides[inner]);
    if (tensor.shape[inner] == 1) continue;
    if (step == 0) return true;
    for (size_t outer = 0; outer < tensor.shape.size(); ++outer) {
      const int64_t leap = std::abs(tensor.strides[outer]);
      if (outer != inner && tensor.shape[outer] > 1 && leap % step == 0 && leap / step < tensor.shape[inner])
        return true;
    }
  }
  return false;
}

}  // namespace tw::runtime
