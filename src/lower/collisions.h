// Which threads may meet at the same bytes in two accesses to shared memory.
#pragma once

#include "lower/shared_accesses.h"

namespace tw {

/// How far apart two different threads can be that touch one byte, at least one of them changing it.
enum class Collision : uint8_t { None, WithinWarps, AcrossWarps };

class Collisions {
 public:
  /// Shared memory must be planned.
  explicit Collisions(const Kernel& kernel) : kernel_(kernel) {}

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
  std::map<const SharedAccess*, Footprint> footprints_;
  std::map<std::pair<const SharedAccess*, const SharedAccess*>, Collision> known_;
};

}  // namespace tw
