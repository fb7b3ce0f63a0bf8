#include "runtime/staged.h"

#include "runtime/bind.h"

namespace tw::runtime {
namespace {

std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

/// Aligned, and far from every other.
void* stand_in_address(size_t tensor) { return reinterpret_cast<void*>((tensor + 1) << 48); }

}  // namespace

StagedCall::StagedCall(ExecutableRef executable, std::vector<Argument> inputs) : executable_(std::move(executable)) {
  const Plan& plan = executable_->plan();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].kind != Argument::Kind::Tensor) continue;
    inputs[i].tensor.data = stand_in_address(tensor_slots_.size());
    tensor_slots_.push_back(plan.inputs().at(i));
  }
  frame_ = bind_inputs(plan, inputs);
  frame_.sm_count = executable_->sm_count();
  for (int position : plan.outputs()) {
    const Buffer& output = plan.params()[position].buffer;
    Plan::Storage storage = plan.output_storage(position, frame_);
    if (storage.strides != dense_strides(storage.shape)) {
      throw CallError(format("kernel {} output {} has strides ({}), but this framework's arrays are contiguous",
                             plan.function().name, output->name, join(storage.strides)));
    }
    add_result(position, storage_type(output->type), std::move(storage.shape));
  }
  for (size_t i = 0; i < plan.scratch().size(); ++i) {
    add_result(plan.scratch()[i].slot, kUInt8, {plan.scratch_bytes(i, frame_)});
  }
}

void StagedCall::add_result(int slot, Type type, std::vector<int64_t> shape) {
  void* stand_in = stand_in_address(tensor_slots_.size());
  place(frame_.slots[slot], {.data = stand_in, .type = type, .shape = shape, .strides = dense_strides(shape)});
  tensor_slots_.push_back(slot);
  results_.push_back({type, std::move(shape)});
}

void StagedCall::run(std::span<void* const> addresses, void* stream) const {
  TW_CHECK(addresses.size() >= tensor_slots_.size());
  Frame frame = frame_;
  for (size_t i = 0; i < tensor_slots_.size(); ++i) {
    Slot& slot = frame.slots[tensor_slots_[i]];
    const auto address = reinterpret_cast<uintptr_t>(addresses[i]);
    slot = {static_cast<int64_t>(address), true, address, address + (slot.end - slot.begin)};
  }
  if (!executable_->plan().breaches(frame).empty()) {
    throw CallError(format("kernel {} was given arrays that overlap, or do not start on 16 bytes",
                           executable_->plan().function().name));
  }
  executable_->run(frame, stream);
}

}  // namespace tw::runtime
