// Constant folding, for the constructors of expressions.
#pragma once

#include "ir/expr.h"

namespace tw {

/// `op` on integers or bools that are taken as signed 64-bit values; empty if it is undefined or no integer operation.
std::optional<int64_t> apply_integer(Op op, int64_t a, int64_t b);

/// Something simpler than the call, whose operands are already converted; or null.
Expr fold_call(Op op, Type type, const Exprs& args);
Expr fold_cast(Type type, const Expr& value);
Expr fold_bitcast(Type type, const Expr& value);

}  // namespace tw
