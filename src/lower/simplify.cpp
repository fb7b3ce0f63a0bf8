#include "lower/simplify.h"

#include "ir/effects.h"

namespace tw {

Stmt simplified(const Stmt& s, const Scope& scope) {
  const Stmt own = map_own_exprs(s, [&](const Expr& e) { return scope.facts.simplify(e); });
  if (own->op.index() != s->op.index() || own->loc != s->loc) return simplified(own, scope);
  if (const For* loop = as<For>(own); loop != nullptr && is_timeless(loop->start) &&
                                      scope.facts.constant(loop->stop - loop->start) == 1 &&
                                      !effects_of(loop->body).jumps) {
    return simplified(with_fresh_vars(substitute(loop->body, {{loop->var, loop->start}})), scope);
  }
  return map_bodies(own, scope, [](const Stmt& body, const Scope& inner) { return simplified(body, inner); });
}

}  // namespace tw
