// Walking and rebuilding trees. A subtree that a rewrite leaves alone comes back as the same node.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <utility>

#include "ir/stmt.h"

namespace tw {

/// A borrowed callable. Unlike std::function it never allocates, and costs little to compile.
template <class Signature>
class Callback;

template <class Result, class... Args>
class Callback<Result(Args...)> {
 public:
  template <class Callable>  // clang-format off
    requires std::is_invocable_r_v<Result, const Callable&, Args...>
  Callback(const Callable& callable)  // NOLINT(google-explicit-constructor): stands in for any lambda
      : callable_(std::addressof(callable)), invoke_([](const void* self, Args... args) -> Result {
          return (*static_cast<const Callable*>(self))(std::forward<Args>(args)...);
        }) {}  // clang-format on

  Result operator()(Args... args) const { return invoke_(callable_, std::forward<Args>(args)...); }

 private:
  const void* callable_;
  Result (*invoke_)(const void*, Args...);
};

using ExprRewriter = Callback<Expr(const Expr&)>;
using StmtRewriter = Callback<Stmt(const Stmt&)>;
using Bindings = std::map<Expr, Expr, ByAge>;
using VarSet = std::set<Expr, ByAge>;
using BufferSet = std::set<Buffer, ByAge>;

// One level.

Expr map_args(const Expr& e, ExprRewriter rewriter);
/// Rewrites the statement's own expressions, then the bodies directly inside it. Bound variables are not expressions.
Stmt map_parts(const Stmt& s, ExprRewriter on_expr, StmtRewriter on_body);
Stmt map_bodies(const Stmt& s, StmtRewriter on_body);
Stmt map_own_exprs(const Stmt& s, ExprRewriter on_expr);
void for_own_exprs(const Stmt& s, Callback<void(const Expr&)> visitor);
void for_bodies(const Stmt& s, Callback<void(const Stmt&)> visitor);

// Whole trees. Walks visit parents first; rewrites, children first.

void walk(const Expr& e, Callback<void(const Expr&)> visitor);
void walk(const Stmt& s, Callback<void(const Stmt&)> visitor);
/// Every node of every expression in `s`.
void walk_exprs(const Stmt& s, Callback<void(const Expr&)> visitor);
Expr rewrite(const Expr& e, ExprRewriter rewriter);
Stmt rewrite(const Stmt& s, StmtRewriter rewriter);
Stmt rewrite_exprs(const Stmt& s, ExprRewriter rewriter);

/// Replaces each statement of one kind by `rewriter(statement, fields)`.
template <class Kind, class Rewriter>
Stmt rewrite_each(const Stmt& s, const Rewriter& rewriter) {
  return rewrite(s, [&](const Stmt& node) -> Stmt {
    const Kind* fields = as<Kind>(node);
    return fields ? rewriter(node, *fields) : node;
  });
}

template <class Kind, class Visitor>
void walk_each(const Stmt& s, const Visitor& visitor) {
  walk(s, [&](const Stmt& node) {
    if (const Kind* fields = as<Kind>(node)) visitor(node, *fields);
  });
}

bool any_node(const Expr& e, Callback<bool(const Expr&)> predicate);
bool any_stmt(const Stmt& s, Callback<bool(const Stmt&)> predicate);
bool any_expr(const Stmt& s, Callback<bool(const Expr&)> predicate);
bool contains_op(const Stmt& s, std::initializer_list<Op> ops);
bool uses(const Expr& e, const Expr& var);
bool uses_any(const Expr& e, const VarSet& vars);
VarSet vars_of(const Expr& e);

/// Each value is converted to its variable's type.
Expr substitute(const Expr& e, const Bindings& bindings);
Stmt substitute(const Stmt& s, const Bindings& bindings);
/// A copy that binds new variables, so that it can stand beside the original.
Stmt with_fresh_vars(const Stmt& s);

}  // namespace tw
