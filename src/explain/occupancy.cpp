#include "explain/occupancy.h"

#include <algorithm>

#include "ir/number.h"
#include "ir/table.h"

namespace tw {
namespace {

/// An SM's registers lie in four files, each of which deals them to whole warps, eight a thread at a time.
constexpr int kRegisterFiles = 4, kRegisterStep = 8, kMostRegisters = 255;
constexpr int kRegistersPerLane = kRegistersPerSm / kRegisterFiles / kWarpSize;
constexpr int kSharedStep = 128;

bool is_for_data_centres(const Target& target) { return target.sm == 80 || (target.sm >= 90 && target.sm < 110); }

}  // namespace

Occupancy occupancy(const Target& target, int threads, int registers, int64_t shared_bytes) {
  const int most_warps = is_for_data_centres(target) ? 64 : 48;
  const int most_blocks = is_for_data_centres(target) ? 32 : target.sm < 89 ? 16 : 24;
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
  return std::min(kRegistersPerLane / warps_per_file / kRegisterStep * kRegisterStep, kMostRegisters);
}

}  // namespace tw
