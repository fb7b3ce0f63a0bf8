// How a loop's accesses meet a fragment's table. Inference chooses layouts by these answers, and lowering asks again,
// so a wrong layout is never a wrong result.
#pragma once

#include "arith/scope.h"
#include "layout/fit.h"

namespace tw {

/// The iterations of a Parallel loop. Code outside any is one iteration that every thread runs.
struct Domain {
  Exprs vars;
  std::vector<int64_t> shape;
  Expr thread;
};

struct FragmentAccess {
  Buffer storage;
  Access access = Access::Read;
  Expr number;               ///< The element's row-major number, as the program computes it.
  Expr element;              ///< The same over the domain and `serial` alone; null if it depends on data.
  Expr reached;              ///< Likewise: false where the access is certainly not made.
  std::vector<Axis> serial;  ///< Whatever else the element depends on, which may take any of its values.
  Exprs serial_values;       ///< What each of those axes is in the program.
};

using AccessRewriter = Callback<Expr(const Expr&, const FragmentAccess&)>;
/// Offers each access to a fragment in `e`, but for those that only name the fragment as a whole.
Expr rewrite_fragment_accesses(const Expr& e, const Domain& domain, const Scope& scope, AccessRewriter rewriter);
/// Without repeats.
std::vector<FragmentAccess> fragment_accesses(const Stmt& body, const Domain& domain, const Scope& scope);

/// The elements that each thread touches when it runs `loop`: a column for each of the loop's and each serial value.
std::optional<Table> elements_touched(const FragmentAccess& access, const Domain& domain, const Table& loop);
/// The register that the access means, over `column` and the program's own variables; null if there is none.
Expr register_of(const FragmentAccess& access, const Domain& domain, const Table& loop, const Table& fragment,
                 const Expr& column);

/// A table that runs each iteration wherever `team` holds its element of `fragment`; null if some is held nowhere, or
/// if several iterations share an element and `allow_shared` is false. Those that do run in order.
TableRef follow(const FragmentAccess& access, const Domain& domain, const TableRef& fragment, Team team,
                bool allow_shared);

/// The axis along which the loop's accesses to memory are contiguous, global ones first, and a vector's length there.
struct FastAxis {
  size_t axis = 0;
  int vector = 1;
  int priority = 0;  ///< 2 if a global access chose it, 1 if a shared one did.
  /// The longest vector there that the literal pitches of the loop's tensors keep aligned in every row.
  int attainable = kVectorBits;
};
FastAxis find_fast_axis(const Parallel& loop, const Scope& inside);

}  // namespace tw
