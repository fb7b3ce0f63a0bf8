// Which statements can run ahead of the rest, and the part of a program that they need.
#pragma once

#include "ir/visit.h"

namespace tw {

/// Everything that depends on some variables and buffers, through values or through control. So does anything that
/// depends on which threads run it, or that has an effect.
class Dependence {
 public:
  Dependence(const Stmt& body, VarSet vars, BufferSet buffers);

  /// Does it decide whether `s`, a statement of the body, runs, or any of its own operands?
  bool reaches(const Stmt& s) const { return exit_ || reached_.contains(s.get()); }
  bool reaches(const Expr& e) const;

 private:
  void spread(const Stmt& s, bool controlled, const StmtNode* loop);

  VarSet vars_;
  BufferSet buffers_;
  std::set<const StmtNode*> reached_;
  bool exit_ = false;  ///< It decides whether a thread leaves the kernel.
};

/// The variables of the bindings and serial loops in `s`.
VarSet bound_in(const Stmt& s);

/// What replaces a statement that a slice is taken for; null for any other statement.
using SliceTarget = Callback<Stmt(const Stmt&)>;

/// The targets in `body`, with only the control flow, bindings and stores to local buffers that they need.
Stmt slice(const Stmt& body, SliceTarget target);

}  // namespace tw
