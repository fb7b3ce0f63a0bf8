// The device compiler moves no load past a branch. A serial loop around parallel ones that are too small for their team
// has a branch in each step, and so would wait for memory in each.
#include <algorithm>

#include "arith/speculation.h"
#include "ir/effects.h"
#include "lower/lower.h"
#include "lower/simplify.h"

namespace tw {
namespace {

/// The one condition on the thread, under which the body does all that it does; null if there is none.
Expr common_guard(const Stmts& body, const Expr& thread) {
  Expr guard;
  BufferSet declared;
  for (const Stmt& s : body) {
    if (as<Comment>(s) || (as<Let>(s) && as<Let>(s)->value->purity == Purity::Pure)) continue;
    const If* branch = as<If>(s);
    if (branch == nullptr || !is_empty(branch->else_body) || (guard && !equal(guard, branch->condition))) return {};
    guard = branch->condition;
    for (const Stmt& member : statements_of(branch->then_body)) {
      if (as<Alloc>(member) && !declared.insert(as<Alloc>(member)->buffer).second) return {};
    }
  }
  return guard && is_speculable(guard) && vars_of(guard) == VarSet{thread} ? guard : Expr();
}

}  // namespace

void hoist_guards(Kernel& kernel, const Context& context) {
  const auto hoist = [&](const Stmt& s, For loop) {
    Stmts body = statements_of(loop.body);
    const Expr guard = common_guard(body, kernel.thread);
    if (!guard || loop.start->purity != Purity::Pure || loop.stop->purity != Purity::Pure) return s;
    for (Stmt& member : body) {
      if (const If* branch = as<If>(member)) member = Stmt(branch->then_body);
    }
    loop.body = seq(std::move(body));
    return when(s->loc, guard, make_stmt(s->loc, loop));
  };
  kernel.body = rewrite(kernel.body, context.scope(kernel), [&](const Stmt& s, const Scope& scope) -> Stmt {
    const auto is_branch = [](const Stmt& member) { return as<If>(member) != nullptr; };
    if (!as<For>(s) || contains_trait(s, Trait::Syncs)) return {};
    // Simplifying removes the loops of one trip that stand around the guards.
    return any_stmt(s, is_branch) ? rewrite_each<For>(simplified(s, scope), hoist) : s;
  });
}

}  // namespace tw
