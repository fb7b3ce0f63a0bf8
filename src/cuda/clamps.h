// Which integers may be the result of a clamp.
//
// For sm_90, ptxas turns `max(0, min(a, b)) == a` into one VIMNMX.RELU with a predicate, and the predicate is wrong. It
// does so for `!=`, for `b`, for an inner `max`, and however the clamp is spelt, so the emitter hides such equalities.
#pragma once

#include "ir/visit.h"

namespace tw::cuda {

class Clamps {
 public:
  Clamps() = default;
  explicit Clamps(const Stmt& body);

  /// Is `e` an equality or inequality that ptxas might merge into a clamp?
  bool is_tested_by(const Expr& e) const;

 private:
  bool may_be_clamped(const Expr& e) const;
  void learn(const Stmt& s);

  bool is_active_ = false;
  VarSet vars_;
  BufferSet buffers_;
};

}  // namespace tw::cuda
