// Layouts as authors write them: functions of the indices.
#pragma once

#include "ir/function.h"

namespace tw {

/// T.Fragment. `thread` and `slot` are over `vars` and `replica`, which runs up to `replicas`. Without a `slot`, each
/// thread holds its elements in row-major order. Throws KernelError if two elements meet in one register.
TableRef tabulate_fragment(const Exprs& vars, const std::vector<int64_t>& shape, const Expr& thread, const Expr& slot,
                           const Expr& replica, int replicas);

/// T.Layout. `results` index a row-major array that is just large enough for them.
IndexMap make_index_map(const Exprs& vars, const Exprs& shape, const Exprs& results);

}  // namespace tw
