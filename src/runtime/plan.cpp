#include "runtime/plan.h"

#include <algorithm>

#include "ir/launches.h"
#include "ir/number.h"
#include "target/target.h"

namespace tw::runtime {
namespace {

std::vector<int64_t> sizes(const Formulas& formulas, const Frame& frame, const Buffer& buffer) {
  std::vector<int64_t> values;
  values.reserve(formulas.size());
  for (const Formula& formula : formulas) {
    values.push_back(formula.value(frame));
    if (values.back() < 0) {
      throw CallError(format("`{}` cannot be allocated: `{}` is {}", buffer->name, formula.expr(), values.back()));
    }
  }
  return values;
}

int64_t spanned_bytes(const Plan::Storage& storage, Type type) {
  int64_t last = 0;
  for (size_t axis = 0; axis < storage.shape.size(); ++axis) {
    if (storage.shape[axis] == 0) return 0;
    last += (storage.shape[axis] - 1) * storage.strides[axis];
  }
  return ceil_div((last + 1) * type.bits(), int64_t{8});
}

bool may_overlap(const Slot& a, const Slot& b) {
  auto is_bare_address = [](const Slot& slot) { return slot.value != 0 && slot.begin == 0; };
  return is_bare_address(a) || is_bare_address(b) || std::max(a.begin, b.begin) < std::min(a.end, b.end);
}

}  // namespace

std::string to_string(Device device) {
  switch (device.kind) {
    case Device::Kind::Cpu: return "cpu";
    case Device::Kind::Cuda: return format("cuda:{}", device.index);
    case Device::Kind::Other: return "an unsupported device";
  }
  TW_UNREACHABLE();
}

Type storage_type(Type type) { return type.element_bits() < 8 ? type.with_lanes(2) : type.element(); }

void place(Slot& slot, const Tensor& tensor) {
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  slot = {static_cast<int64_t>(address), true, address, address};
  int64_t lowest = 0, highest = 0;
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] == 0) return;
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    (reach < 0 ? lowest : highest) += reach;
  }
  const int bits = tensor.type.bits();
  slot.begin += lowest * bits / 8;
  slot.end += ((highest + 1) * bits + 7) / 8;
}

Plan::Plan(Function lowered, std::vector<int> outputs) : function_(std::move(lowered)), outputs_(std::move(outputs)) {
  int next = 0;
  for (const Param& param : function_.params) {
    if (param.scalar) scalar_slots_[param.scalar] = next;
    if (std::find(outputs_.begin(), outputs_.end(), next) == outputs_.end()) inputs_.push_back(next);
    ++next;
  }
  for (const Expr& symbol : symbols_of(function_)) scalar_slots_[symbol] = next++;
  for (int position : outputs_) TW_CHECK(function_.params.at(position).tensor);

  std::map<Buffer, int, ByAge> buffer_slots;
  auto operand = [&](const Buffer& buffer, int slot, Access access) -> Operand {
    if (!buffer) return {buffer, slot, Access::None, {}, {}};
    buffer_slots[buffer] = slot;
    return {buffer, slot, access, make_formulas(buffer->shape, scalar_slots_),
            make_formulas(buffer->strides, scalar_slots_)};
  };
  for (const Param& param : function_.params) {
    params_.push_back(operand(param.tensor, static_cast<int>(params_.size()), param.access));
  }
  for (const Buffer& buffer : function_.scratch) scratch_.push_back(operand(buffer, next++, Access::ReadWrite));
  slot_count_ = next;

  launch_slots_ = scalar_slots_;
  for (const Kernel& kernel : function_.kernels) {
    for (const HostLoop& loop : kernel.loops) next += launch_slots_.emplace(loop.var, next).second ? 1 : 0;
    Launch& launch = launches_.emplace_back();
    launch.grid = make_formulas({kernel.grid.begin(), kernel.grid.end()}, launch_slots_);
    if (kernel.used_shared_bytes) launch.used_shared_bytes.emplace(kernel.used_shared_bytes, launch_slots_);
    for (const Buffer& buffer : kernel.buffer_args) launch.buffer_slots.push_back(buffer_slots.at(storage_of(buffer)));
    for (const TensorMap& map : kernel.tensor_maps) {
      launch.maps.push_back({buffer_slots.at(storage_of(map.tensor)), make_formulas(map.extents, scalar_slots_),
                             make_formulas(map.byte_strides, scalar_slots_)});
    }
    for (const Expr& scalar : kernel.scalar_args) launch.scalar_slots.push_back(launch_slots_.at(scalar));
  }
  for (const Requirement& requirement : function_.requirements) {
    requirements_.emplace_back(requirement.condition, scalar_slots_);
  }
  assumptions_ = assumptions_of(function_);
  conditions_ = make_formulas(function_.assumptions, scalar_slots_);
}

Plan::Storage Plan::output_storage(int position, const Frame& frame) const {
  const Operand& output = params_[position];
  Storage storage{sizes(output.shape, frame, output.buffer), sizes(output.strides, frame, output.buffer)};
  const Type declared = output.buffer->type;
  const int64_t bits = declared.bits(), stored_bits = storage_type(declared).bits();
  if (bits == stored_bits) return storage;

  const Storage flat{{spanned_bytes(storage, declared) * 8 / stored_bits}, {1}};
  if (storage.shape.empty() || storage.strides.back() != 1) return flat;
  for (size_t axis = 0; axis < storage.shape.size(); ++axis) {
    int64_t& scaled = axis + 1 == storage.shape.size() ? storage.shape[axis] : storage.strides[axis];
    if (scaled * bits % stored_bits != 0) return flat;
    scaled = scaled * bits / stored_bits;
  }
  return storage;
}

int64_t Plan::scratch_bytes(size_t index, const Frame& frame) const {
  const Operand& operand = scratch_[index];
  return spanned_bytes({sizes(operand.shape, frame, operand.buffer), sizes(operand.strides, frame, operand.buffer)},
                       operand.buffer->type);
}

bool Plan::overlaps_another(int position, const Frame& frame) const {
  const Operand& own = params_[position];
  return std::any_of(params_.begin(), params_.end(), [&](const Operand& other) {
    return &other != &own && other.access != Access::None && (writes(own.access) || writes(other.access)) &&
           may_overlap(frame.slots[own.slot], frame.slots[other.slot]);
  });
}

Breaches Plan::breaches(const Frame& frame) const {
  Breaches broken;
  auto condition = conditions_.begin();
  for (int index = 0; index < std::ssize(assumptions_); ++index) {
    const Assumption& assumption = assumptions_[index];
    bool holds = false;
    switch (assumption.kind) {
      case Assumption::Kind::Aligned: holds = frame.slots[assumption.param].value % kVectorBytes == 0; break;
      case Assumption::Kind::Disjoint: holds = !overlaps_another(assumption.param, frame); break;
      case Assumption::Kind::Holds: holds = (condition++)->try_value(frame).value_or(0) != 0; break;
    }
    if (!holds) broken.push_back(index);
  }
  return broken;
}

void Plan::check_requirements(const Frame& frame) const {
  for (const Formula& requirement : requirements_) {
    if (requirement.try_value(frame) != 0) continue;
    std::vector<std::string> values;
    for (const auto& [var, slot] : scalar_slots_) {
      if (uses(requirement.expr(), var)) values.push_back(format("{} = {}", var->text, frame.slots[slot].value));
    }
    throw CallError(format("kernel {} Assume: {} does not hold{}{}", function_.name, requirement.expr(),
                           values.empty() ? "" : " for ", join(values)));
  }
}

std::optional<std::array<int64_t, 3>> Plan::grid(size_t kernel, const Frame& frame) const {
  std::array<int64_t, 3> blocks{};
  for (size_t axis = 0; axis < blocks.size(); ++axis) {
    blocks[axis] = launches_[kernel].grid[axis].value(frame);
    if (blocks[axis] <= 0) return std::nullopt;
  }
  return blocks;
}

int64_t Plan::shared_bytes(size_t kernel, const Frame& frame) const {
  const int64_t most = function_.kernels[kernel].shared_bytes;
  const std::optional<Formula>& used = launches_[kernel].used_shared_bytes;
  const int64_t bytes = used ? used->value(frame) : most;
  if (bytes <= most) return bytes;
  throw CallError(format("kernel {} needs at least {} bytes of shared memory for these sizes, but a block has {}",
                         function_.kernels[kernel].name, bytes, most));
}

void Plan::for_each_launch(const Frame& frame, Callback<void(size_t, const Frame&)> launch) const {
  const size_t loops = launch_slots_.size() - scalar_slots_.size();
  if (loops == 0) {
    for (size_t kernel = 0; kernel < launches_.size(); ++kernel) launch(kernel, frame);
    return;
  }
  Frame looping = frame;
  looping.slots.resize(slot_count_ + loops);
  run_launches(
      function_, [&](const Expr& bound) { return Formula(bound, launch_slots_).value(looping); },
      [&](const Expr& var, int64_t value) {
        looping.slots[launch_slots_.at(var)] = {value, true};
      },
      [&](size_t kernel) { launch(kernel, looping); });
}

}  // namespace tw::runtime
