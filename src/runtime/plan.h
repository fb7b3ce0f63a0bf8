// A lowered function's launch plan, indexed for quick calls. The GPU, the CPU and the simulator all bind through it.
#pragma once

#include <array>

#include "ir/assumptions.h"
#include "ir/visit.h"
#include "runtime/argument.h"
#include "runtime/frame.h"

namespace tw::runtime {

/// The assumptions that a call breaks, by their positions in `assumptions_of` the plan's function.
using Breaches = std::vector<int>;

/// A frame has a slot for each parameter, then each symbol, then each scratch buffer. So the first two parts are alike
/// in every variant of a program. The variables of host loops come after, and only within `for_each_launch`.
class Plan {
 public:
  struct Operand {
    Buffer buffer;  ///< Null for a scalar parameter.
    int slot = 0;
    Access access = Access::ReadWrite;
    Formulas shape;
    Formulas strides;
  };
  struct Map {
    int slot = 0;
    Formulas extents;
    Formulas byte_strides;
  };
  struct Launch {
    Formulas grid;
    std::vector<int> buffer_slots;
    std::vector<Map> maps;
    std::vector<int> scalar_slots;
    std::optional<Formula> used_shared_bytes;
  };
  /// The extents and strides of an output, in elements of `storage_type`.
  struct Storage {
    std::vector<int64_t> shape;
    std::vector<int64_t> strides;
  };

  /// `outputs` are the positions of the parameters that a call allocates instead of taking.
  Plan(Function lowered, std::vector<int> outputs);

  const Function& function() const { return function_; }
  const std::vector<Operand>& params() const { return params_; }
  const std::vector<Operand>& scratch() const { return scratch_; }
  const std::vector<Launch>& launches() const { return launches_; }
  const std::vector<int>& inputs() const { return inputs_; }
  const std::vector<int>& outputs() const { return outputs_; }
  const SlotNumbers& scalar_slots() const { return scalar_slots_; }
  size_t slot_count() const { return slot_count_; }

  Storage output_storage(int position, const Frame& frame) const;
  int64_t scratch_bytes(size_t index, const Frame& frame) const;
  /// Once the outputs are bound.
  Breaches breaches(const Frame& frame) const;
  /// Throws CallError for a call that breaks one of the author's own conditions.
  void check_requirements(const Frame& frame) const;
  /// Empty if there is nothing to run.
  std::optional<std::array<int64_t, 3>> grid(size_t kernel, const Frame& frame) const;
  /// What a launch takes. Throws CallError if its buffers of run-time size do not fit.
  int64_t shared_bytes(size_t kernel, const Frame& frame) const;
  /// Runs the host loops. `launch` is given each kernel's position, and the frame as it is then.
  void for_each_launch(const Frame& frame, Callback<void(size_t, const Frame&)> launch) const;

 private:
  bool overlaps_another(int position, const Frame& frame) const;

  Function function_;
  std::vector<int> inputs_, outputs_;
  SlotNumbers scalar_slots_;
  SlotNumbers launch_slots_;  ///< Those, and the host loops' variables.
  size_t slot_count_ = 0;
  std::vector<Operand> params_, scratch_;
  std::vector<Launch> launches_;
  Formulas requirements_;
  std::vector<Assumption> assumptions_;
  Formulas conditions_;  ///< Of the last of those.
};

/// The type in which a framework holds elements of `type`: vectors are spread out, and 4-bit values are paired.
Type storage_type(Type type);

/// Records where `tensor` lies.
void place(Slot& slot, const Tensor& tensor);

}  // namespace tw::runtime
