#include "cuda/clamps.h"

#include <algorithm>

namespace tw::cuda {
namespace {

bool is_word(Type type) { return type.is_integer() && type.lanes == 1 && type.bits() <= 32; }
bool is_ordering(const Expr& e) { return e->op == Op::Lt || e->op == Op::Le; }

}  // namespace

Clamps::Clamps(const Stmt& body) : is_active_(true) {
  // Twice, for what a loop carries back to its start.
  for (int round = 0; round < 2; ++round) walk(body, [&](const Stmt& s) { learn(s); });
}

bool Clamps::may_be_clamped(const Expr& e) const {
  if (!e->type.is_integer()) return false;
  if (e->op == Op::Min || e->op == Op::Max) return true;
  if (e->op == Op::Var) return vars_.contains(e);
  if (e->op == Op::Load) return buffers_.contains(storage_of(e->buffer));
  if (e->op == Op::Select) {
    const Expr& test = e->args[0];
    const auto is_an_arm = [&](const Expr& side) {
      return !as_int(side) && (equal(side, e->args[1]) || equal(side, e->args[2]));
    };
    if (test->op == Op::Var || (is_ordering(test) && std::any_of(test->args.begin(), test->args.end(), is_an_arm)))
      return true;
  }
  const bool passes_on = e->op == Op::Select || e->op == Op::Cast || e->op == Op::Add || e->op == Op::Sub ||
                         e->op == Op::Pack || e->op == Op::Lane;
  return passes_on && std::any_of(e->args.begin(), e->args.end(), [&](const Expr& arg) { return may_be_clamped(arg); });
}

void Clamps::learn(const Stmt& s) {
  if (const Let* let = as<Let>(s); let != nullptr && may_be_clamped(let->value)) vars_.insert(let->var);
  if (const Store* write = as<Store>(s); write != nullptr && may_be_clamped(write->value))
    buffers_.insert(storage_of(write->target->buffer));
  // As in `if n < 0: n = 0`.
  if (const If* branch = as<If>(s); branch != nullptr && is_ordering(branch->condition)) {
    for (const Stmt& arm : {branch->then_body, branch->else_body}) {
      const Store* write = as<Store>(arm);
      if (write != nullptr && write->value->type.is_integer() && write->target->buffer->space == Space::Local)
        buffers_.insert(storage_of(write->target->buffer));
    }
  }
}

bool Clamps::is_tested_by(const Expr& e) const {
  return is_active_ && (e->op == Op::Eq || e->op == Op::Ne) && is_word(e->args[0]->type) &&
         (may_be_clamped(e->args[0]) || may_be_clamped(e->args[1]));
}

}  // namespace tw::cuda
