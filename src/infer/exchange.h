// The one fallback of layout inference: a use that does not find its elements goes through a copy in shared memory.
#pragma once

#include "layout/access.h"
#include "target/context.h"

namespace tw {

/// Makes statements agree with the fragments' tables, which it never changes.
class Reconciler {
 public:
  Reconciler(Kernel& kernel, const Context& context) : kernel_(kernel), context_(context) {}

  /// A Parallel loop, given the table that inference would like it to have.
  Stmt loop(SourceLoc loc, Parallel loop, const Scope& scope);
  /// Thread-level code that a whole team reaches; with `own_exprs_only`, not the bodies inside it.
  Stmt thread_code(const Stmt& s, const Scope& scope, bool own_exprs_only);
  /// Scratch that barrier placement always protects.
  Buffer shared_scratch(std::string name, Type type, Exprs shape, SourceLoc loc);

  Stmts allocations;

 private:
  const Table& table_of(const FragmentAccess& access) const { return *kernel_.placement(access.storage).table; }
  bool is_served(const FragmentAccess& access, const Domain& domain, const Table& loop, Team team) const;
  BufferSet unserved(const std::vector<FragmentAccess>& accesses, const Domain& domain, const Table& loop,
                     Team team) const;
  Stmt exchange(const Stmt& s, const BufferSet& fragments, const Scope& scope, bool own_exprs_only);

  Kernel& kernel_;
  const Context& context_;
};

}  // namespace tw
