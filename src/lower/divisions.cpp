// An exact division ends in a branch to its slow path, so the device compiler never overlaps one with the next. Four
// at a time share one branch.

#include <algorithm>
#include <cmath>

#include "ir/effects.h"
#include "lower/lower.h"

namespace tw {
namespace {

constexpr int kLanes = 4;

class Grouping {
 public:
  Grouping(const For& loop, const Scope& scope)
      : loop_(loop), members_(statements_of(loop.body)), facts_(scope.facts) {}

  /// Null if the loop has no division that differs in every iteration, and can be made ahead of them.
  Stmt grouped(SourceLoc loc) {
    if (!has_independent_iterations()) return {};
    Stmts bindings;
    for (const Stmt& member : members_) {
      const Let* let = as<Let>(member);
      if (const Expr division = find_division(let != nullptr ? let->value : as<Store>(member)->value))
        return split(loc, seq(bindings), division);
      if (let == nullptr) break;
      if (is_distinct(let->value)) distinct_.insert(let->var);
      bindings.push_back(member);
    }
    return {};
  }

 private:
  bool is_own_element(const Expr& e) const {
    if (!is_access(e) || e->args.size() != 1 || !is_timeless(e->args[0])) return false;
    const Sum index = facts_.sum(e->args[0]);
    return index.factor_of(loop_.var) != 0 &&
           std::none_of(index.terms().begin(), index.terms().end(),
                        [&](const Term& term) { return term.atom != loop_.var && uses_any(term.atom, inside_); });
  }

  bool is_distinct(const Expr& value) const {
    return any_node(value, [&](const Expr& e) { return distinct_.contains(e) || is_own_element(e); });
  }

  bool has_independent_iterations() {
    inside_ = effects_of(loop_.body).binds;
    inside_.insert(loop_.var);
    return std::all_of(members_.begin(), members_.end(), [&](const Stmt& s) {
      if (const Let* let = as<Let>(s)) return let->value->purity == Purity::Pure;
      const Store* write = as<Store>(s);
      if (write == nullptr || write->value->purity != Purity::Pure || write->value->type.lanes != 1) return false;
      const Expr& target = write->target;
      return target->buffer->space == Space::Local && is_own_element(target) &&
             !any_expr(loop_.body, [&](const Expr& e) {
               return is_access(e) && storage_of(e->buffer) == storage_of(target->buffer) &&
                      (e->buffer != target->buffer || e->type.lanes != 1 || !equal(e->args, target->args));
             });
    });
  }

  /// Among the parts of `e` that are always evaluated.
  Expr find_division(const Expr& e) const {
    if (is_lazy(e->op)) return {};
    if (e->op == Op::Div && e->type == kFloat32 && !is_power_of_two(e->args[1]) && is_distinct(e)) return e;
    for (const Expr& arg : e->args) {
      if (Expr found = find_division(arg)) return found;
    }
    return {};
  }

  static bool is_power_of_two(const Expr& e) {
    int exponent = 0;
    return e->op == Op::Float && std::abs(std::frexp(e->real, &exponent)) == 0.5;
  }

  Stmt split(SourceLoc loc, const Stmt& bindings, const Expr& division) const {
    const Buffer quotients = make_buffer("quotients", kFloat32, Space::Local, {kLanes}, loc);
    const Buffer divisors = make_buffer("divisors", kFloat32, Space::Local, {kLanes}, loc);
    const Expr group = make_var(loop_.var->text), lane = make_var("v");
    const auto in_lanes = [&](const Stmt& body) {
      const Stmt in_lane = substitute(body, {{loop_.var, group * kLanes + lane}});
      return with_fresh_vars(loop(loc, lane, kLanes, in_lane, For::Kind::Unrolled));
    };
    const Stmt operands = seq(
        {bindings, store(loc, quotients, {lane}, division->args[0]), store(loc, divisors, {lane}, division->args[1])});
    const Stmt divide =
        store(loc, quotients, {0}, call(Op::Div, {load(quotients, {0}, kLanes), load(divisors, {0}, kLanes)}));
    bool replaced = false;  // Once: the same expression may later read what has been stored since.
    const Stmt rest = rewrite_exprs(loop_.body, [&](const Expr& e) {
      return e == division && !std::exchange(replaced, true) ? load(quotients, {lane}) : e;
    });
    const Stmt body = seq({make_stmt(loc, Alloc{quotients}), make_stmt(loc, Alloc{divisors}), in_lanes(operands),
                           divide, in_lanes(rest)});
    return loop(loc, group, loop_.stop / kLanes, body, For::Kind::Unrolled);
  }

  const For& loop_;
  Stmts members_;
  Facts facts_;
  VarSet inside_;    ///< The loop's variable, and those that its body binds.
  VarSet distinct_;  ///< Those whose value comes from the iteration's own element of some buffer.
};

}  // namespace

void group_divisions(Kernel& kernel, const Context& context) {
  if (context.options.fast_math || !contains_op(kernel.body, {Op::Div})) return;
  kernel.body = rewrite(kernel.body, context.scope(kernel), [](const Stmt& s, const Scope& scope) -> Stmt {
    const For* loop = as<For>(s);
    if (loop == nullptr || loop->kind != For::Kind::Unrolled || loop->factor != 0 || !is_int(loop->start, 0) ||
        as_int(loop->stop).value_or(1) % kLanes != 0) {
      return {};
    }
    return Grouping(*loop, scope).grouped(s->loc);
  });
}

}  // namespace tw
