// Which threads may meet at the same bytes in two accesses.
#pragma once

#include "lower/owners.h"

namespace tw {

class Collisions {
 public:
  Collisions(const Kernel& kernel, const Context& context, const Body& root)
      : kernel_(kernel), context_(context), owners_(kernel, root) {}

  /// Might two different buffers have bytes in common? Shared ones must be planned.
  bool overlap(const Buffer& a, const Buffer& b) const;

  /// Errs towards a collision. It allows for the two being made in different iterations of any loop.
  Collision between(const MemoryAccess& a, const MemoryAccess& b);
  /// Was that answer found by trying just the indices that the program uses?
  bool is_exact(const MemoryAccess& a, const MemoryAccess& b);

 private:
  /// The lowest and highest thread that may touch each element. Empty if that is unknown.
  struct Footprint {
    std::vector<std::pair<int16_t, int16_t>> threads;
    bool exact = false;
  };

  Collision find(const MemoryAccess& a, const MemoryAccess& b);
  const Footprint& footprint(const MemoryAccess& access);

  const Kernel& kernel_;
  const Context& context_;
  Owners owners_;
  std::map<const MemoryAccess*, Footprint> footprints_;
  std::map<std::pair<const MemoryAccess*, const MemoryAccess*>, Collision> known_;
};

}  // namespace tw
