// Walking a kernel while keeping track of what is known, and of which threads are present.
#pragma once

#include "arith/facts.h"
#include "ir/function.h"

namespace tw {

struct Scope {
  Facts facts;
  Expr thread;                  ///< The kernel's flat thread index.
  Team team;                    ///< The narrowest range that the enclosing conditions on the thread index leave.
  bool gapped = false;          ///< Those conditions also leave out threads within the range.
  bool conditional = false;     ///< Some condition encloses this point.
  Expr path = make_bool(true);  ///< The enclosing conditions together, but for some that only a launch can decide.

  /// At the top of the kernel: block and thread indices in range, extents not negative, the function's conditions true.
  static Scope of(const Function& function, const Kernel& kernel);

  /// Learns what `s` means for the statements after it: a Let, an Assume, or an exit under a condition.
  void pass(const Stmt& s);
  /// Where `condition` holds.
  Scope given(const Expr& condition) const;
  /// In the body of a For or Parallel loop.
  Scope inside(const Stmt& loop) const;
};

using ScopedRewriter = Callback<Stmt(const Stmt&, const Scope&)>;

/// Rewrites the bodies directly inside `s`, each in its own scope.
Stmt map_bodies(const Stmt& s, const Scope& scope, ScopedRewriter rewriter);
/// Parents first: `rewriter` returns a statement's replacement, or null to go inside it.
Stmt rewrite(const Stmt& s, const Scope& scope, ScopedRewriter rewriter);
/// Rewrites each statement's own expressions, whole.
Stmt rewrite_own_exprs(const Stmt& s, const Scope& scope, Callback<Expr(const Expr&, const Scope&)> rewriter);
void walk(const Stmt& s, const Scope& scope, Callback<void(const Stmt&, const Scope&)> visitor);

}  // namespace tw
