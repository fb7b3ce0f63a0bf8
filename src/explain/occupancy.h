// How many blocks of a kernel an SM holds at once.
#pragma once

#include <vector>

#include "target/target.h"

namespace tw {

struct Occupancy {
  int blocks = 0;
  int warps = 0;
  int most_warps = 0;               ///< That the SM could hold.
  std::vector<std::string> limits;  ///< Each resource that leaves no room for another block.
};

Occupancy occupancy(const Target& target, int threads, int registers, int64_t shared_bytes);

/// The most registers that each thread can have, if an SM is to hold `blocks`.
int register_limit(int threads, int blocks);

}  // namespace tw
