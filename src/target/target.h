// What a program is compiled for: the CPU, or one of the machines.
#pragma once

#include "ir/expr.h"
#include "target/machine.h"

namespace tw {

class Target {
 public:
  enum class Kind : uint8_t { Cuda, C };

  static Target c();
  /// From "sm_80", "sm_90a", "sm_100f" and the like. From sm_90 on, a name with no suffix is taken to end in `a`.
  /// Throws KernelError for one that has no Machine.
  static Target cuda(std::string_view arch);

  Kind kind() const { return machine_->sm == 0 ? Kind::C : Kind::Cuda; }
  /// The CPU's has no features and no capacities.
  const Machine& machine() const { return *machine_; }
  int sm() const { return machine_->sm; }
  /// What NVRTC calls it.
  std::string arch() const;
  bool has(Feature feature) const { return machine_->has(feature); }
  /// Why the target cannot run `call` itself. Empty if it can.
  std::string lacks(const Expr& call) const;

  /// The most that each of `blocks` resident blocks can have.
  int64_t shared_bytes_per_block(int blocks = 1) const { return machine_->shared_bytes_per_block(blocks); }
  /// The most such blocks that an SM could hold, whatever registers they need; at least 1.
  int resident_blocks(int threads, int64_t shared_bytes) const;

  bool operator==(const Target&) const = default;

 private:
  Target(const Machine& machine, bool for_family) : machine_(&machine), for_family_(for_family) {}

  const Machine* machine_;
  bool for_family_;  ///< The code must also run on the later members of the machine's family.
};

}  // namespace tw
