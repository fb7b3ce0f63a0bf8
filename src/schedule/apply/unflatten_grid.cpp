// A flat grid hides which blocks are neighbours, and both retiling and rasterization need to know.

#include <algorithm>

#include "schedule/analysis/kernel_facts.h"
#include "schedule/analysis/thread_count.h"
#include "schedule/apply/passes.h"
#include "schedule/apply/retile.h"
#include "target/grid.h"

namespace tw {
namespace {

/// `outer * inner` blocks.
struct Plane {
  Expr outer;
  Expr inner;
};

/// Splits one axis of a kernel's grid in two.
class Unflattener {
 public:
  Unflattener(const Kernel& kernel, const Context& context, int axis)
      : kernel_(kernel),
        context_(context),
        axis_(axis),
        flat_(kernel.block[axis]),
        facts_(context.scope(kernel).facts) {
    kernel_.body = rewrite_own_exprs(
        inline_functions_of(flat_, kernel.body), context.scope(kernel),
        [&](const Expr& e, const Scope& scope) { return uses(e, flat_) ? scope.facts.expand(e) : e; });
    const auto is_size = [&](const Expr& e) { return is_timeless(e) && !uses(e, flat_); };
    walk_exprs(kernel_.body, [&](const Expr& e) {
      if (e->args.size() != 2 || !uses(e, flat_)) return;
      if ((e->op == Op::FloorDiv || e->op == Op::FloorMod) && is_size(e->args[1])) divisors_.push_back(e->args[1]);
      for (const Expr& bound : e->op == Op::Min ? e->args : Exprs()) {
        if (as_int(bound).value_or(0) > 1) groups_.insert(bound->integer);
      }
    });
  }

  std::optional<Kernel> run() const {
    for (const Expr& divisor : divisors_) {
      for (const int64_t group : groups_) {
        const std::optional<Plane> plane = plane_of(divisor / group);
        if (std::optional<Kernel> kernel = plane ? from_groups(*plane, group) : std::nullopt) return kernel;
      }
    }
    for (const Expr& divisor : divisors_) {
      const std::optional<Plane> plane = plane_of(divisor);
      if (std::optional<Kernel> kernel = plane ? from_rows(*plane) : std::nullopt) return kernel;
    }
    return std::nullopt;
  }

 private:
  bool same(const Expr& a, const Expr& b) const { return is_int(facts_.simplify(a - b), 0); }

  std::optional<Plane> plane_of(const Expr& inner) const {
    const Expr& blocks = kernel_.grid[axis_];
    Exprs outers = blocks->op == Op::Mul ? blocks->args : Exprs();
    if (const std::optional<int64_t> size = facts_.constant(inner); size > 0) outers.push_back(blocks / *size);
    for (const Expr& outer : outers) {
      const Plane plane{facts_.simplify(cast(flat_->type, outer)), facts_.simplify(cast(flat_->type, inner))};
      const VarSet allowed = vars_of(blocks), needed = vars_of(plane.inner);
      if (same(plane.outer * plane.inner, blocks) && !is_int(plane.inner, 1) && !is_int(plane.outer, 1) &&
          std::includes(allowed.begin(), allowed.end(), needed.begin(), needed.end(), ByAge()))
        return plane;
    }
    return std::nullopt;
  }

  /// With new indices, and the body as it was. Empty if no launch could be sure to hold the grid.
  std::optional<Kernel> with_axes(const Plane& plane, const Expr& outer, const Expr& inner) const {
    const auto is_short = [&](const Expr& extent) {
      return as_int(extent).value_or(0) > 0 && extent->integer <= kMaxGrid[1];
    };
    // The author's order stays, unless rasterization is about to choose one anyway.
    const bool swaps = !is_short(plane.outer);
    if (swaps && (!is_short(plane.inner) || axis_ != 0 || gemms_in(kernel_.body).size() > 1)) return std::nullopt;
    Kernel split = kernel_;
    split.grid[2] = split.grid[1], split.block[2] = split.block[1];
    split.grid[axis_] = swaps ? plane.outer : plane.inner, split.block[axis_] = swaps ? outer : inner;
    split.grid[axis_ + 1] = swaps ? plane.inner : plane.outer, split.block[axis_ + 1] = swaps ? inner : outer;
    return split;
  }

  Expr index(std::string_view suffix) const { return make_var(format("{}_{}", flat_->text, suffix), flat_->type); }

  /// Row by row. Empty unless that rids the program of all its divisions of the inner index.
  std::optional<Kernel> from_rows(const Plane& plane) const {
    const Expr outer = index("outer"), inner = index("inner");
    std::optional<Kernel> split = with_axes(plane, outer, inner);
    if (!split) return split;
    const Facts facts = context_.scope(*split).facts;
    split->body = replaced({{flat_ / plane.inner, outer}, {flat_ % plane.inner, inner}});
    split->body = rewrite_exprs(substitute(split->body, {{flat_, outer * plane.inner + inner}}), [&](const Expr& e) {
      return is_division(e) && uses(e, inner) && is_timeless(e) ? facts.simplify(e) : e;
    });
    const bool is_mixed = any_expr(split->body, [&](const Expr& e) { return is_division(e) && uses(e, inner); });
    return is_mixed ? std::nullopt : split;
  }

  /// Down `group` rows before each step along them, as Triton's programs do. Empty unless the program uses its index
  /// for nothing else.
  std::optional<Kernel> from_groups(const Plane& plane, int64_t group) const {
    const Expr outer = index("outer"), inner = index("inner");
    std::optional<Kernel> split = with_axes(plane, outer, inner);
    const Expr per_group = plane.inner * group, first = flat_ / per_group * group, within = flat_ % per_group;
    const Expr rows = minimum(plane.outer - first, group);
    // Either remainder visits each of a group's rows once in every `rows` blocks, but they differ in a short group.
    for (const Expr& turn : split ? Exprs{within, flat_} : Exprs()) {
      split->body = replaced({{first + turn % rows, outer}, {within / rows, inner}});
      if (!effects_of(split->body).uses.contains(flat_)) return split;
    }
    return std::nullopt;
  }

  /// The body, with each function of the index that equals a pair's first replaced by its second.
  Stmt replaced(const std::vector<std::pair<Expr, Expr>>& pairs) const {
    const auto visit = [&](const auto& self, const Expr& e) -> Expr {
      if (!uses(e, flat_)) return e;
      for (const auto& [value, name] : pairs) {
        if (e->type.is_signed() && e->type.bits() >= 32 && is_timeless(e) && same(e, cast(e->type, value)))
          return cast(e->type, name);
      }
      return map_args(e, [&](const Expr& arg) { return self(self, arg); });
    };
    return rewrite(kernel_.body,
                   [&](const Stmt& s) { return map_own_exprs(s, [&](const Expr& e) { return visit(visit, e); }); });
  }

  static bool is_division(const Expr& e) { return e->op == Op::FloorDiv || e->op == Op::FloorMod; }

  Kernel kernel_;
  const Context& context_;
  int axis_;
  Expr flat_;
  Facts facts_;
  Exprs divisors_;            ///< Of the index.
  std::set<int64_t> groups_;  ///< The constants that bound a function of it.
};

}  // namespace

void unflatten_grid(Kernel& kernel, const Context& context) {
  const auto has_spare_axis = [&] {
    return is_int(kernel.grid[2], 1) && !effects_of(kernel.body).uses.contains(kernel.block[2]);
  };
  const auto divides_index = [&](const Expr& e) {
    return (e->op == Op::FloorDiv || e->op == Op::FloorMod) && uses(e->args[0], kernel.block[0]);
  };
  if (context.options.keep_blocks || kernel.block_panel != 0 || !has_gemm(kernel.body) ||
      !any_expr(kernel.body, divides_index) || !has_spare_axis() || contains_op(kernel.body, {Op::GridSize}) ||
      !why_threads_show(kernel, context).empty() || !why_blocks_keep_order(KernelFacts::of(kernel, context)).empty())
    return;
  for (int axis = 0; axis < 2 && has_spare_axis() && !shapes_follow(kernel, axis); ++axis) {
    const Expr flat = kernel.block[axis];
    std::optional<Kernel> split = Unflattener(kernel, context, axis).run();
    if (!split) return;
    kernel = std::move(*split);
    context.report.chose(kernel.loc, "blocks",
                         format("`{}` counts through {} by {} blocks, which get an axis each", flat, kernel.grid[axis],
                                kernel.grid[axis + 1]));
  }
}

}  // namespace tw
