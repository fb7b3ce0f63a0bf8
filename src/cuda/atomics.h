// Atomic operations on every type: one instruction where the target has it, else a loop of compare-and-swap.
#pragma once

#include "cuda/numbers.h"
#include "ir/expr.h"

namespace tw::cuda {

/// `operands` are those between the address and the order. Unless `yields`, the call is void, and need not wait for the
/// old value.
Code call_atomic(const Expr& call, const Code& pointer, const Codes& operands, bool yields, Numbers& numbers);

}  // namespace tw::cuda
