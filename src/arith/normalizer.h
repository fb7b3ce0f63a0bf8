// The reasoning behind Facts, shared by the files of this folder: normal forms, bounds and proofs call one another.
#pragma once

#include <array>

#include "arith/facts.h"

namespace tw {

/// A node of a persistent search tree, which branches on the bits of each atom's hash.
struct Facts::Known {
  Expr atom;
  Range range;
  int64_t multiple = 1;
  Expr definition;  ///< Expanded; null if there is none, or if it reads memory.
  std::array<std::shared_ptr<const Known>, 2> branches;

  /// `tree` with `entry` in it. `path` is what remains of the entry's hash.
  static std::shared_ptr<const Known> insert(const Known* tree, Known entry, uint64_t path);
};

struct Facts::Inequality {
  Sum nonnegative;  ///< Expanded.
  std::shared_ptr<const Inequality> older;
  int count = 1;  ///< With all the older ones.

  /// `list` with `nonnegative` in front. Proofs try every member, so a long list loses its middle: the oldest concern
  /// the whole kernel, and the newest the statement at hand.
  static std::shared_ptr<const Inequality> prepend(const Sum& nonnegative, std::shared_ptr<const Inequality> list);
};

inline bool is_index(Type type) { return type == kInt32 || type == kInt64; }
/// The divisor, if `e` is an index `op` a positive literal; else 0.
inline int64_t literal_divisor(const Expr& e, Op op) {
  return e->op == op && is_index(e->type) ? std::max<int64_t>(as_int(e->args[1]).value_or(0), 0) : 0;
}

/// Reads back an atom's operand, which is in normal form already. Normalising it again would start proofs within
/// proofs.
Sum as_sum(const Expr& e);

/// Takes variables as they stand: callers expand definitions first where they want them seen.
class Normalizer {
 public:
  explicit Normalizer(const Facts& facts) : facts_(facts) {}

  // normal_form.cpp. Operands are pure and of an index type.
  Sum sum(const Expr& e) const;
  Expr simplify(const Expr& e) const;

  // bounds.cpp
  Range range(const Sum& sum) const;
  Range range(const Expr& e) const;
  /// A number that divides every value; 0 for zero.
  int64_t multiple(const Sum& sum) const;
  /// Gives up after trying so many `steps`.
  bool is_nonnegative(const Sum& sum, int steps = 64) const;

 private:
  /// `whole * unit + rest`, where `rest` lies from 0 up to `unit`.
  struct Split {
    Sum whole;
    int64_t unit;
    Sum rest;
  };

  Sum raw_sum(const Expr& e) const;
  /// `operands` are the first ones, if known: normalising them again would double the time with each level of nesting.
  Sum opaque(const Expr& e, std::initializer_list<Sum> operands = {}) const;
  Sum multiply(const Sum& a, const Sum& b, Type type) const;
  Sum quotient(const Sum& n, int64_t divisor, Type type) const;
  Sum remainder(const Sum& n, int64_t divisor, Type type) const;
  std::optional<Split> split(const Sum& n, int64_t divisor) const;
  Sum recombine(Sum total) const;
  Expr operand(const Sum& sum, Type type) const;
  Expr simplify_comparison(const Expr& e) const;

  Range atom_range(const Expr& atom) const;
  Range range_by_operation(const Expr& e) const;
  int64_t atom_multiple(const Expr& atom) const;
  bool search(const Sum& goal, int depth, int& steps) const;

  const Facts& facts_;
};

}  // namespace tw
