#include "arith/sum.h"

#include <algorithm>
#include <limits>

namespace tw {
namespace {

/// Well inside 64 bits, so that negating or rounding a factor cannot overflow.
int64_t multiply_add(int64_t a, int64_t b, int64_t c) {
  constexpr int64_t kLimit = int64_t{1} << 61;
  int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result) || result > kLimit ||
      result < -kLimit) {
    throw Sum::Overflow();
  }
  return result;
}

}  // namespace

int64_t Sum::factor_of(const Expr& atom) const {
  for (const Term& term : terms_) {
    if (equal(term.atom, atom)) return term.factor;
  }
  return 0;
}

Sum& Sum::add(const Term& term) {
  const auto place =
      std::find_if(terms_.begin(), terms_.end(), [&](const Term& t) { return compare(t.atom, term.atom) >= 0; });
  if (place == terms_.end() || !equal(place->atom, term.atom)) {
    if (term.factor != 0) terms_.insert(place, term);
    return *this;
  }
  place->factor = multiply_add(term.factor, 1, place->factor);
  if (place->factor == 0) terms_.erase(place);
  return *this;
}

Sum& Sum::add(const Sum& other, int64_t factor) {
  constant_ = multiply_add(other.constant_, factor, constant_);
  for (const Term& term : other.terms_) add(Term{term.atom, multiply_add(term.factor, factor, 0)});
  return *this;
}

Expr Sum::to_expr(Type type) const {
  // Constants that were gathered, or multiplied out, need not fit where the value does.
  const auto is_long = [](int64_t number) { return std::abs(number) > std::numeric_limits<int32_t>::max(); };
  if (type == kInt32 && !terms_.empty() &&
      (is_long(constant_) ||
       std::any_of(terms_.begin(), terms_.end(), [&](const Term& t) { return is_long(t.factor); })))
    return cast(type, to_expr(kInt64));
  std::vector<Term> terms = terms_;
  std::stable_sort(terms.begin(), terms.end(), [](const Term& a, const Term& b) { return a.factor > b.factor; });
  const bool constant_leads = terms.empty() || (terms.front().factor < 0 && constant_ != 0);
  Expr result = make_int(constant_leads ? constant_ : 0, type);
  const auto append = [&](const Expr& magnitude, bool negative) {
    result = !negative ? result + magnitude : is_int(result, 0) ? call(Op::Neg, {magnitude}) : result - magnitude;
  };
  for (const Term& term : terms) append(cast(type, term.atom) * make_int(std::abs(term.factor), type), term.factor < 0);
  if (!constant_leads && constant_ != 0) append(make_int(std::abs(constant_), type), constant_ < 0);
  return result;
}

}  // namespace tw
