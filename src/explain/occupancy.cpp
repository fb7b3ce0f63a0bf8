#include "explain/occupancy.h"

#include <algorithm>

#include "ir/number.h"
#include "ir/table.h"

namespace tw {
namespace {

/// An SM's registers lie in four files, each of which deals them to whole warps.
constexpr int kRegisterFiles = 4;
constexpr int kRegistersPerLane = kRegistersPerSm / kRegisterFiles / kWarpSize;
constexpr int kSharedStep = 128;

}  // namespace

Occupancy occupancy(const Target& target, int threads, int registers, int64_t shared_bytes) {
  const int most_warps = target.warps_per_sm(), most_blocks = target.blocks_per_sm();
  const int64_t warps = ceil_div(threads, kWarpSize);
  const int64_t reserved = target.shared_bytes_per_sm() - target.shared_bytes_per_block();
  const std::pair<std::string_view, int64_t> allowed[] = {
      {"registers", kRegistersPerLane / round_up(std::max(registers, 1), kRegisterStep) * kRegisterFiles / warps},
      {"shared memory", target.shared_bytes_per_sm() / round_up(shared_bytes + reserved, kSharedStep)},
      {"threads", most_warps / warps},
      {"the number of blocks", most_blocks},
  };
  int64_t blocks = most_blocks;
  for (const auto& [resource, count] : allowed) blocks = std::min(blocks, count);
  Occupancy result{static_cast<int>(blocks), static_cast<int>(blocks * warps), most_warps};
  for (const auto& [resource, count] : allowed) {
    if (count == blocks) result.limits.emplace_back(resource);
  }
  return result;
}

int register_limit(int threads, int blocks) {
  const auto warps_per_file = static_cast<int>(ceil_div(ceil_div(threads, kWarpSize) * blocks, kRegisterFiles));
  return std::min(kRegistersPerLane / warps_per_file / kRegisterStep * kRegisterStep, kMostRegistersPerThread);
}

}  // namespace tw
