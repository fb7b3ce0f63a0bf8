// Real numbers, held so that algebra cannot change them: as residues modulo two primes, beside a double.
//
// Sums, products and quotients of residues are exact, so their order is of no account. The primes are P = 2Q + 1, so
// that 2 has order Q modulo P, and `exp2` can be the power that it is: it takes a residue modulo Q to one modulo P, and
// `log2` takes it back. Each leaves a hash in the other place. Any other function hashes each residue by itself.
//
// Residues have no order, so the double decides comparisons, and stands for the infinities and NaN.
#pragma once

#include <cmath>
#include <cstdint>

#include "ir/math_functions.h"

namespace tw::equivalence {

inline constexpr uint64_t kQ = 2'147'483'543, kP = 2 * kQ + 1;

struct Exact {
  double real = 0;
  uint32_t p = 0;
  uint32_t q : 31 = 0;
  /// `exp2` of it is the negative of a power of 2. Only such powers are squares modulo P, and `log2` must take all.
  bool is_odd : 1 = false;

  bool is_finite() const { return std::isfinite(real); }
};

/// The very number that the double is.
Exact exactly(double real);
Exact from_integer(int64_t value);
/// What a literal of float32's precision most plausibly stands for, such as 1/3, or log2(e)/sqrt(96).
Exact from_literal(double real);
/// Is a literal so simple, as 3/4 or 1e-5 is, that `from_literal` is surely what the author meant?
bool is_plain(double real);

Exact operator-(const Exact& x);
Exact operator+(const Exact& a, const Exact& b);
inline Exact operator-(const Exact& a, const Exact& b) { return a + -b; }
Exact operator*(const Exact& a, const Exact& b);
Exact operator/(const Exact& a, const Exact& b);
/// The sum of `a[k] * b[k]`.
Exact dot(const Exact* a, const Exact* b, int64_t count);
Exact apply(const MathFunction& function, const Exact& x, const Exact& y, const Exact& z);

/// Wrong about once in a billion times.
bool is_same(const Exact& a, const Exact& b);
inline bool is_less(const Exact& a, const Exact& b) { return a.real < b.real && !is_same(a, b); }

}  // namespace tw::equivalence
