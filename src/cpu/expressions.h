// Scalar expressions over flat buffers, as C.
#pragma once

#include "cpu/spelling.h"
#include "ir/expr.h"

namespace tw::cpu {

/// A buffer of rank 0 is a variable, and any other a pointer or an array.
std::string c_expr(const Expr& e, const Identifiers& names);

/// What writes `value` at the Address `target`, without its semicolon.
std::string c_store(const Expr& target, const Expr& value, const Identifiers& names);

}  // namespace tw::cpu
