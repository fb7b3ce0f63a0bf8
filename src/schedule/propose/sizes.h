// What a proposal takes a size to be that only a call will tell. No result depends on it.
#pragma once

#include "ir/evaluate.h"
#include "ir/function.h"

namespace tw {

/// Of a dynamic extent: thousands of tokens, which fill any GPU. A call with few is short whatever its schedule.
inline constexpr int64_t kTypicalSize = 8192;
/// Of a loop whose trips depend on data.
inline constexpr int64_t kTypicalTrips = 32;

/// With each variable that `known` leaves out at its typical size.
inline std::optional<int64_t> typical_value(const Expr& e, const std::map<Expr, int64_t, ByAge>& known = {}) {
  return evaluate(e, [&](const Expr& leaf) -> std::optional<int64_t> {
    return leaf->op == Op::Var && known.contains(leaf) ? known.at(leaf) : kTypicalSize;
  });
}

/// Along one axis, and at least 1.
inline int64_t typical_blocks(const Kernel& kernel, int axis) {
  constexpr int64_t kMany = 1 << 20;  // So that no product of three overflows.
  return std::clamp<int64_t>(typical_value(kernel.grid[axis]).value_or(kMany), 1, kMany);
}

inline int64_t typical_blocks(const Kernel& kernel) {
  return typical_blocks(kernel, 0) * typical_blocks(kernel, 1) * typical_blocks(kernel, 2);
}

}  // namespace tw
