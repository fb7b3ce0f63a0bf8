#include <algorithm>

#include "runtime/executable.h"

namespace tw::runtime {
namespace {

class SimulatedExecutable final : public Executable {
 public:
  SimulatedExecutable(Plan plan, const Target& target, sim::Options options)
      : Executable(std::move(plan), Device{}, options.sm_count), target_(target), options_(std::move(options)) {}

  void run(const Frame& frame, void* /*stream*/) const override {
    plan().for_each_launch(frame, [&](size_t index, const Frame& now) {
      if (plan().grid(index, now)) plan().shared_bytes(index, now);
    });
    sim::Arguments arguments;
    const std::vector<int>& outputs = plan().outputs();
    for (const auto* operands : {&plan().params(), &plan().scratch()}) {
      for (const Plan::Operand& operand : *operands) {
        const Slot& slot = frame.slots[operand.slot];
        const size_t bytes = slot.begin == slot.end ? 0 : slot.end - static_cast<uintptr_t>(slot.value);
        const bool is_pointer = operands == &plan().params() && plan().function().params[operand.slot].is_pointer;
        const bool is_new =
            operands == &plan().scratch() || std::count(outputs.begin(), outputs.end(), operand.slot) > 0;
        if (operand.buffer)
          arguments.tensors[operand.buffer] = {slot.pointer(), bytes, is_pointer && bytes == 0, is_new};
      }
    }
    for (const auto& [var, slot] : plan().scalar_slots()) arguments.scalars[var] = frame.slots[slot].value;
    sim::run(plan().function(), target_, arguments, options_);
  }

 private:
  Target target_;
  sim::Options options_;
};

}  // namespace

ExecutableRef load_in_simulator(Plan plan, const Target& target, sim::Options options) {
  return std::make_shared<SimulatedExecutable>(std::move(plan), target, std::move(options));
}

}  // namespace tw::runtime
