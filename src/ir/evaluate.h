// The value of an integer expression: for shapes at launch, and for layouts by enumeration.
#pragma once

#include "ir/visit.h"

namespace tw {

/// `leaf` supplies the variables and Op::SmCount. Arithmetic is exact in 64 bits, whatever the signed type. Empty if
/// the expression reads memory, involves floats or divides by zero, or if `leaf` comes back empty.
std::optional<int64_t> evaluate(const Expr& e, Callback<std::optional<int64_t>(const Expr&)> leaf);

/// A variable's value at each of many points.
using Column = std::vector<int64_t>;
using Points = std::map<Expr, Column, ByAge>;

/// `evaluate` at each of `count` points at once.
std::optional<Column> evaluate(const Expr& e, const Points& points, size_t count);

}  // namespace tw
