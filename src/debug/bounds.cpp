#include <algorithm>

#include "debug/probes.h"
#include "ir/tile_ops.h"
#include "ir/visit.h"
#include "sim/simulator.h"

namespace tw::debug {
namespace {

bool is_pure(const Expr& e) { return e->purity == Purity::Pure; }

/// Records the first element outside the tensor of the box from `start`, if `guard` holds.
Stmt probe(SourceLoc loc, const Buffer& tensor, const Exprs& start, const Exprs& extents, const Expr& guard) {
  if (tensor->space != Space::Global || !is_pure(guard) || !std::all_of(start.begin(), start.end(), is_pure))
    return nothing();
  Expr is_empty_box = make_bool(false), is_outside = make_bool(false);
  Exprs operands = {make_string(std::string(sim::kOutsideRecord)), make_string(tensor->name)};
  for (size_t axis = 0; axis < start.size(); ++axis) {
    const Expr first = cast(kInt64, start[axis]), size = cast(kInt64, tensor->shape[axis]);
    const Expr overhangs = lt(size, first + extents[axis]);
    is_empty_box = is_empty_box || le(extents[axis], 0);
    operands.push_back(select(overhangs && le(0, first) && negation(is_outside), maximum(first, size), first));
    is_outside = is_outside || lt(first, 0) || overhangs;
  }
  operands.insert(operands.end(), tensor->shape.begin(), tensor->shape.end());
  return when(loc, guard && negation(is_empty_box) && is_outside, eval(loc, Op::Record, std::move(operands)));
}

/// `guard` says whether `e` is evaluated at all.
void probe_loads(SourceLoc loc, const Expr& e, const Expr& guard, Stmts& probes) {
  if (!e->touches_memory) return;
  for (size_t i = 0; i < e->args.size(); ++i) {
    const bool is_arm = is_lazy(e->op) && i > 0 && e->args[0]->type.lanes == 1;
    const bool if_true = (i == 1) != (e->op == Op::Or);
    probe_loads(loc, e->args[i], is_arm ? guard && (if_true ? e->args[0] : negation(e->args[0])) : guard, probes);
  }
  if (e->op != Op::Load) return;
  Exprs extents(e->args.size(), 1);
  if (!extents.empty()) extents.back() = e->type.lanes / e->buffer->type.lanes;
  probes.push_back(probe(loc, e->buffer, e->args, extents, guard));
}

}  // namespace

Function with_bounds_probes(const Function& traced) {
  Function probed = traced;
  for (Kernel& kernel : probed.kernels) {
    kernel.body = rewrite(kernel.body, [](const Stmt& s) {
      Stmts probes;
      for_own_exprs(s, [&](const Expr& e) { probe_loads(s->loc, e, make_bool(true), probes); });
      const std::vector<const Region*> regions = regions_of(s);
      for (size_t i = 0; i + 1 < regions.size(); ++i)
        probes.push_back(
            probe(s->loc, regions[i]->buffer(), regions[i]->start(), regions[i]->extents, make_bool(true)));
      const Stmt all = seq(std::move(probes));
      if (is_empty(all)) return s;
      const While* loop = as<While>(s);
      return seq({all, loop != nullptr ? make_stmt(s->loc, While{loop->condition, seq({loop->body, all})}) : s});
    });
  }
  return probed;
}

}  // namespace tw::debug
