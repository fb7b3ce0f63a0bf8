// What is known of the integers at one point of a program, and what follows from it. "Unknown" is always an answer.
//
// As in C, signed index arithmetic is taken not to overflow. Unsigned and narrow arithmetic may wrap, so it is opaque.
#pragma once

#include <limits>

#include "arith/sum.h"
#include "ir/visit.h"

namespace tw {

/// Both ends belong to it. The extreme values stand for "unbounded".
struct Range {
  static constexpr int64_t kLowest = std::numeric_limits<int64_t>::min(),
                           kHighest = std::numeric_limits<int64_t>::max();
  int64_t min = kLowest;
  int64_t max = kHighest;

  bool inside(int64_t low, int64_t high) const { return low <= min && max <= high; }
  bool bounded() const { return min != kLowest && max != kHighest; }
};

/// A value, cheap to copy: a scope extends its own copy.
class Facts {
 public:
  /// `var` lies from `start` up to `stop`.
  void bind_range(const Expr& var, const Expr& start, const Expr& stop);
  /// `var` holds what `value` was when it was bound.
  void define(const Expr& var, const Expr& value);
  /// Parts of `condition` that read memory are ignored, as memory changes.
  void assume(const Expr& condition);

  /// An equal expression, with its integer and boolean parts in normal form. Defined variables keep their names.
  Expr simplify(const Expr& e) const;
  /// `e` with defined variables replaced by their values, where those read no memory.
  Expr expand(const Expr& e) const;

  // These see through definitions.
  bool proves(const Expr& condition) const;
  Range range(const Expr& e) const;
  bool divides(int64_t divisor, const Expr& e) const;
  std::optional<int64_t> constant(const Expr& e) const;
  Sum sum(const Expr& e) const;

 private:
  friend class Normalizer;
  struct Known;
  struct Inequality;

  const Known* find(const Expr& atom) const;
  void learn(Known known);
  void assume_nonnegative(const Sum& sum);

  // Persistent, so a copy shares all that was known before it.
  std::shared_ptr<const Known> known_;
  std::shared_ptr<const Inequality> inequalities_;
};

}  // namespace tw
