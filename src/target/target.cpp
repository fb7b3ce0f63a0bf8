#include "target/target.h"

#include <algorithm>

namespace tw {

Target Target::c() {
  static constexpr Machine kCpu{.name = "c"};
  return {kCpu, false};
}

Target Target::cuda(std::string_view arch) {
  std::vector<std::string_view> names;
  for (const Machine& machine : machines()) {
    const std::string bare = format("sm_{}", machine.sm);
    // Families began with Blackwell.
    const bool for_family = arch == bare + "f" && machine.name.ends_with('a') && !machine.has(Feature::Wgmma);
    if (arch == machine.name || arch == bare || for_family) return {machine, for_family};
    names.push_back(machine.name);
  }
  throw KernelError({}, format("`{}` is not a supported GPU architecture", arch), "name one of " + join(names));
}

std::string Target::arch() const { return for_family_ ? format("sm_{}f", sm()) : std::string(machine_->name); }

std::string Target::lacks(const Expr& call) const {
  const bool takes_fp8 = call->op == Op::Mma && call->args[1]->buffer->type.is_fp8();
  const Feature needed = takes_fp8 ? Feature::Fp8 : info(call->op).needs;
  if (has(needed)) return {};
  return format("{}{} needs {}, but the target is {}", info(call->op).name, takes_fp8 ? " of fp8" : "",
                first_with(needed).name, arch());
}

int Target::resident_blocks(int threads, int64_t shared_bytes) const {
  return std::max(occupancy(*machine_, threads, 0, shared_bytes).blocks, 1);
}

}  // namespace tw
