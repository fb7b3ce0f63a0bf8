// A reduction, as far as a warp takes it: each thread's own terms, then a butterfly of shuffles.
#include "ir/tile_ops.h"
#include "layout/fit.h"
#include "layout/reduction.h"
#include "lower/operations.h"

namespace tw {
namespace {

/// What leaves any term as it is. For a sum of floats that is minus zero, which the device compiler then drops.
Expr neutral(Combiner combiner, Type type) {
  return combiner == Combiner::Sum && type.is_float() ? make_float(-0.0, type) : identity_of(combiner, type);
}

}  // namespace

Stmt lower_reduce(SourceLoc loc, const Reduce& reduce, const Scope& outer, Lowering& lowering) {
  const Table& table = *lowering.kernel.placement(reduce.from.buffer()).table;
  const std::vector<int64_t> shape = static_shape(reduce.from.buffer());
  const ReductionPlan plan = plan_reduction(table, shape, reduce.axis).value();
  const Buffer terms = lowering.memory.flat(reduce.from.buffer()), results = lowering.memory.flat(reduce.to.buffer());
  const Expr r = make_var("r"), line = fit(plan.result_column, {{r, table.columns}});
  const auto each = [&](int count, const Stmt& body) { return loop(loc, r, count, body, For::Kind::Unrolled); };
  const auto add_to = [&](const Expr& index, const Expr& term) {
    return store(loc, results, {index}, combine(reduce.combiner, load(results, {index}), term));
  };
  const auto mask = make_int((int64_t{1} << std::min(table.team.count, kWarpSize)) - 1, kUInt32);
  Stmts butterfly;
  for (const int flip : plan.flips) {
    const Expr other = make_var("other", results->type);
    butterfly.push_back(make_stmt(loc, Let{other, call(Op::ShuffleXor, {load(results, {r}), flip, kWarpSize, mask})}));
    butterfly.push_back(add_to(r, other));
  }
  return only_in(loc, table.team, outer, [&](const Scope& scope) {
    const Expr valid = fit_table(table, shape, scope.thread - table.team.first, r).valid;
    return seq(
        {each(plan.result.columns, store(loc, results, {r}, neutral(reduce.combiner, results->type))),
         each(table.columns, when(loc, valid, add_to(line, term_of(reduce.combiner, results->type, load(terms, {r}))))),
         each(plan.result.columns, seq(butterfly))});
  });
}

}  // namespace tw
