#include "sim/warp.h"

#include <algorithm>

namespace tw::sim {

Warp::Warp(const Program& program, int position)
    : index(position),
      local(program.local_bytes / 4),
      local_unset(program.local_bytes),
      local_unwritten(program.local_bytes),
      product_uses(program.uses(Op::Wgmma) ? local.size() : 0),
      constants_(std::ssize(program.constants)),
      values_(constants_ + program.registers),
      marks_(values_.size()),
      local_origins_(new OriginId[program.local_bytes * kLanes]) {
  for (Reg reg = -1; reg >= -constants_; --reg) (*this)[reg].fill(program.constants[-1 - reg]);
  for (int lane = 0; lane < kLanes; ++lane) (*this)[kThreadIndex][lane] = thread(lane);
}

void Warp::start(const Program& program, const BlockIndex& block) {
  const Kernel& kernel = *program.kernel;
  live = kAllLanes >> (kLanes - std::min(kLanes, kernel.thread_count() - thread(0)));
  strands.assign(1, {.lanes = live});
  for (int axis = 0; axis < 3; ++axis) (*this)[kBlockIndex + axis].fill(block[axis]);
  waiting = {};
  copies.clear();
  stores.clear();
  stores_written.clear();
  products.clear();
  std::fill(product_uses.begin(), product_uses.end(), ProductUse{});
  // A kernel that moves registers between warps starts with all that its launch bounds allow.
  const int share = kRegistersPerSm / (kernel.thread_count() * std::max(kernel.min_blocks_per_sm, 1));
  counters = {.register_budget = std::min(share / 8 * 8, 256)};
}

Lanes Warp::unset_in(int64_t byte, int bytes) const {
  Lanes lanes = 0;
  for (int i = 0; i < bytes; ++i) lanes |= local_unset[byte + i];
  return lanes;
}

void Warp::mark_byte(int64_t byte, int lane, OriginId origin) {
  if (origin == 0) return;
  local_unset[byte] |= only(lane);
  local_origin(byte, lane) = origin;
}

bool Warp::wake() {
  if (!std::exchange(waiting.passed, false)) return false;
  waiting.barrier = nullptr;
  return true;
}

}  // namespace tw::sim
