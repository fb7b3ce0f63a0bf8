#include "target/target.h"

#include <charconv>

#include "ir/diagnostics.h"

namespace tw {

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

int64_t Target::shared_bytes_per_sm() const {
  constexpr int64_t kKiB = 1024;
  if (sm == 80 || sm == 87) return 164 * kKiB;
  return (sm >= 90 && sm < 120 ? 228 : 100) * kKiB;
}

int64_t Target::shared_bytes_per_block(int blocks) const {
  constexpr int64_t kReservedPerBlock = 1024;
  return shared_bytes_per_sm() / blocks - kReservedPerBlock;
}

}  // namespace tw
