// Whether two accesses, made by tile operations or at any indices in global memory, give an element to one thread.
#pragma once

#include "lower/accesses.h"

namespace tw {

/// Each index is split in two: what the iteration and the thread decide, and the rest. Where the rests of two accesses
/// cancel, the first parts are compared; where they differ by multiples of some number, their remainders are.
class Owners {
 public:
  Owners(const Kernel& kernel, const Body& root) : kernel_(kernel), root_(root) {}

  /// Of two accesses to one storage. Errs towards a collision, and allows for different iterations of any loop.
  Collision between(const MemoryAccess& a, const MemoryAccess& b);

 private:
  struct Pattern;
  class Comparison;

  /// By the indices of steps: where each variable is bound, and where each buffer is written.
  struct History {
    std::map<Expr, int, ByAge> bound_at;
    Bindings values;  ///< Of the Lets.
    std::map<Buffer, std::vector<int>, ByAge> written_at;
  };
  const History& history();

  const Kernel& kernel_;
  const Body& root_;
  std::optional<History> history_;
};

}  // namespace tw
