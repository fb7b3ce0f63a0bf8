// The normal form of an index: a constant plus multiples of atoms, over the mathematical integers.
#pragma once

#include "ir/expr.h"

namespace tw {

struct Term {
  Expr atom;  ///< Anything that is no sum: a variable, a load, a quotient, a product of atoms.
  int64_t factor;
};

class Sum {
 public:
  /// Thrown when a factor leaves 64 bits; whoever normalises then keeps the expression as it was.
  struct Overflow {};

  explicit Sum(int64_t constant = 0) : constant_(constant) {}
  explicit Sum(Expr atom) : terms_{{std::move(atom), 1}} {}

  /// Sorted by atom, with no zero factor.
  const std::vector<Term>& terms() const { return terms_; }
  int64_t constant() const { return constant_; }
  bool is_constant() const { return terms_.empty(); }
  int64_t factor_of(const Expr& atom) const;

  /// Adds `factor` times `other`.
  Sum& add(const Sum& other, int64_t factor = 1);
  Sum& add(const Term& term);
  friend Sum operator+(Sum a, const Sum& b) { return std::move(a.add(b)); }
  friend Sum operator-(Sum a, const Sum& b) { return std::move(a.add(b, -1)); }
  friend Sum operator*(const Sum& a, int64_t factor) { return std::move(Sum().add(a, factor)); }

  /// Computed in `type` throughout, largest factors first.
  Expr to_expr(Type type) const;

 private:
  std::vector<Term> terms_;
  int64_t constant_ = 0;
};

}  // namespace tw
