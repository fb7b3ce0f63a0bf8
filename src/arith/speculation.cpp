#include "arith/speculation.h"

namespace tw {
namespace {

bool has_variable_divisor(const Expr& e) {
  const bool divides = e->op == Op::FloorDiv || e->op == Op::FloorMod || e->op == Op::TruncDiv || e->op == Op::TruncMod;
  return divides && !as_int(e->args[1]);
}

bool has_unproved_divisor(const Expr& e, const Facts& facts) {
  return has_variable_divisor(e) && (e->type.lanes != 1 || !facts.proves(lt(0, e->args[1])));
}

}  // namespace

bool is_speculable(const Expr& e) {
  return is_timeless(e) && !any_node(e, [](const Expr& node) {
           return node->op == Op::Lookup || node->op == Op::Extern || has_variable_divisor(node);
         });
}

bool may_divide_by_zero(const Expr& e, const Facts& facts) {
  return any_node(e, [&](const Expr& node) { return has_unproved_divisor(node, facts); });
}

bool may_divide_by_zero(const Stmt& s, const Facts& facts) {
  return any_expr(s, [&](const Expr& node) { return has_unproved_divisor(node, facts); });
}

}  // namespace tw
