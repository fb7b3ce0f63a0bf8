#include "target/target.h"

#include <algorithm>
#include <charconv>

#include "ir/diagnostics.h"
#include "ir/number.h"
#include "ir/table.h"

namespace tw {
namespace {

bool is_for_data_centres(int sm) { return sm == 80 || (sm >= 90 && sm < 110); }

}  // namespace

Target Target::cuda(std::string_view arch) {
  constexpr std::string_view kPrefix = "sm_";
  int sm = 0;
  if (arch.starts_with(kPrefix)) {
    const char* end = std::from_chars(arch.data() + kPrefix.size(), arch.data() + arch.size(), sm).ptr;
    const std::string_view suffix = arch.substr(end - arch.data());
    if (!suffix.empty() && suffix != "a" && suffix != "f") sm = 0;
  }
  if (sm < 80) {
    throw KernelError({}, format("`{}` is not a supported GPU architecture", arch),
                      "name sm_80 or later, such as sm_90a");
  }
  return {Kind::Cuda, sm};
}

std::string Target::arch() const { return format("sm_{}{}", sm, has_wgmma() ? "a" : ""); }

int Target::warps_per_sm() const { return is_for_data_centres(sm) ? 64 : 48; }

int Target::blocks_per_sm() const { return is_for_data_centres(sm) ? 32 : sm < 89 ? 16 : 24; }

int64_t Target::shared_bytes_per_sm() const {
  constexpr int64_t kKiB = 1024;
  if (sm == 80 || sm == 87) return 164 * kKiB;
  return (sm >= 90 && sm < 120 ? 228 : 100) * kKiB;
}

int64_t Target::shared_bytes_per_block(int blocks) const {
  constexpr int64_t kReservedPerBlock = 1024;
  return shared_bytes_per_sm() / blocks - kReservedPerBlock;
}

int Target::resident_blocks(int threads, int64_t shared_bytes) const {
  int blocks = std::clamp(warps_per_sm() / static_cast<int>(ceil_div(threads, kWarpSize)), 1, blocks_per_sm());
  while (blocks > 1 && shared_bytes_per_block(blocks) < shared_bytes) --blocks;
  return blocks;
}

}  // namespace tw
