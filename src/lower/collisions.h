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
  Collision between(const SharedAccess& a, const SharedAccess& b);
  /// Was that answer found by trying just the indices that the program uses?
  bool is_exact(const SharedAccess& a, const SharedAccess& b);

 private:
  /// The lowest and highest thread that may touch each element. Empty if that is unknown.
  struct Footprint {
    std::vector<std::pair<int16_t, int16_t>> threads;
    bool exact = false;
  };

  Collision find(const SharedAccess& a, const SharedAccess& b);
  const Footprint& footprint(const SharedAccess& access);

  const Kernel& kernel_;
  const Context& context_;
  Owners owners_;
  std::map<const SharedAccess*, Footprint> footprints_;
  std::map<std::pair<const SharedAccess*, const SharedAccess*>, Collision> known_;
};

}  // namespace tw
