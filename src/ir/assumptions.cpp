#include "ir/assumptions.h"

namespace tw {

std::string Assumption::breach(const Function& function) const {
  switch (kind) {
    case Kind::Aligned: return function.params[param].name() + " unaligned";
    case Kind::Disjoint: return function.params[param].name() + " overlapping";
    case Kind::Holds: return format("not {}", condition);
  }
  TW_UNREACHABLE();
}

std::vector<Assumption> assumptions_of(const Function& lowered) {
  std::vector<Assumption> all;
  for (int position = 0; position < std::ssize(lowered.params); ++position) {
    const Param& param = lowered.params[position];
    if (!param.tensor || param.access == Access::None) continue;
    if (lowered.assumes_aligned && !param.unaligned) all.push_back({Assumption::Kind::Aligned, position});
    if (lowered.assumes_disjoint && !param.may_alias) all.push_back({Assumption::Kind::Disjoint, position});
  }
  for (const Expr& condition : lowered.assumptions) all.push_back({Assumption::Kind::Holds, -1, condition});
  return all;
}

}  // namespace tw
