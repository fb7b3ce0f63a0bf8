// Atomic operations on every type: one instruction where the target has it, else a loop of compare-and-swap.
#pragma once

#include "cuda/numbers.h"
#include "ir/expr.h"

namespace tw::cuda {

/// `value` is ignored by an AtomicLoad. Unless `yields`, the call is void, and need not wait for the old value.
Code call_atomic(const Expr& call, const Code& pointer, const Code& value, bool yields, Numbers& numbers);

}  // namespace tw::cuda
