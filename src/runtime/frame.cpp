#include "runtime/frame.h"

#include "ir/evaluate.h"
#include "runtime/argument.h"

namespace tw::runtime {
namespace {

bool is_linear_in(const Expr& e, const Expr& var) {
  if (e == var || !uses(e, var)) return true;
  switch (e->op) {
    case Op::Cast:
    case Op::Neg: return is_linear_in(e->args[0], var);
    case Op::Mul:
      if (uses(e->args[0], var) && uses(e->args[1], var)) return false;
      [[fallthrough]];
    case Op::Add:
    case Op::Sub: return is_linear_in(e->args[0], var) && is_linear_in(e->args[1], var);
    default: return false;
  }
}

}  // namespace

Formula::Formula(Expr expr, const SlotNumbers& numbers) : expr_(std::move(expr)), constant_(as_int(expr_)) {
  for (const Expr& var : vars_of(expr_)) {
    auto found = numbers.find(var);
    if (found == numbers.end()) continue;
    variables_.push_back({var, found->second, is_linear_in(expr_, var)});
    if (var == expr_) symbol_ = found->second;
  }
}

std::optional<int64_t> Formula::walk_tree(const Frame& frame) const {
  return evaluate(expr_, [&](const Expr& leaf) -> std::optional<int64_t> {
    if (leaf->op == Op::SmCount) return frame.sm_count;
    for (const Variable& variable : variables_) {
      const Slot& slot = frame.slots[variable.slot];
      if (variable.var == leaf && slot.bound && !leaf->type.is_float()) return slot.value;
    }
    return std::nullopt;
  });
}

int64_t Formula::value(const Frame& frame) const {
  if (auto known = try_value(frame)) return *known;
  throw CallError(
      format("`{}` has no value for these arguments: it divides by zero, or is not made of integers", expr_));
}

int Formula::solve(Frame& frame, int64_t wanted) const {
  const Variable* unknown = nullptr;
  for (const Variable& variable : variables_) {
    if (frame.slots[variable.slot].bound) continue;
    if (unknown != nullptr || !variable.linear) return -1;
    unknown = &variable;
  }
  if (unknown == nullptr) return -1;

  Slot& slot = frame.slots[unknown->slot];
  auto at = [&](int64_t value) {
    slot = {value, true};
    return try_value(frame);
  };
  const std::optional<int64_t> at_zero = at(0), at_one = at(1);
  if (!at_zero || !at_one || at_zero == at_one) {
    slot = {};
    return -1;
  }
  slot.value = (wanted - *at_zero) / (*at_one - *at_zero);
  return unknown->slot;
}

void Formula::zero_unbound(Frame& frame) const {
  for (const Variable& variable : variables_) frame.slots[variable.slot].bound = true;
}

Formulas make_formulas(const Exprs& exprs, const SlotNumbers& numbers) {
  Formulas formulas;
  for (const Expr& e : exprs) formulas.emplace_back(e, numbers);
  return formulas;
}

}  // namespace tw::runtime
