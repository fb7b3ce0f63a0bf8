// Tables decide; formulas print. A table of values becomes `digits(thread) + digits(column)`, in any radices, and
// failing that a lookup.
#pragma once

#include <limits>

#include "ir/evaluate.h"

namespace tw {

/// A value that a fit may choose freely.
inline constexpr int64_t kAnyValue = std::numeric_limits<int64_t>::min();

/// A variable that runs from 0 up to `extent`.
struct Axis {
  Expr var;
  int64_t extent;
};

/// An expression over `axes` that equals `values`, which lists every point in row-major order.
Expr fit(const Column& values, const std::vector<Axis>& axes);

/// A table as formulas.
struct TableFormula {
  Exprs indices;  ///< Of the cell, in the tile's shape. At a hole they may lie outside it.
  Expr valid;     ///< False at a hole.
};

/// `row` counts threads from the first of the table's team.
TableFormula fit_table(const Table& table, const std::vector<int64_t>& shape, const Expr& row, const Expr& column);
/// Do its formulas need no lookup of more than `longest` entries? The device compiler is very slow over long ones.
bool is_printable(const Table& table, const std::vector<int64_t>& shape, uint32_t longest);

}  // namespace tw
