// How the terms of a reduction lie in registers, lanes and warps.
#pragma once

#include "ir/evaluate.h"
#include "ir/table.h"

namespace tw {

/// Each thread combines its own columns, then with the lanes of its butterfly. What is left is one value for each part.
struct ReductionPlan {
  Table result;            ///< Every thread that held a term of a line holds the line's result.
  Column result_column;    ///< For each column of the source.
  std::vector<int> flips;  ///< The lane bits of the butterfly.
  Column part;             ///< For each thread. Threads of one part and line have the same terms.
  int parts = 1;
};

/// Empty unless the steps count every term exactly once.
std::optional<ReductionPlan> plan_reduction(const Table& source, const std::vector<int64_t>& shape, int axis);

/// A layout for which there always is a plan: a few lanes to each line, and copies in place of holes.
Table line_by_line(Team team, const std::vector<int64_t>& shape, int axis);

}  // namespace tw
