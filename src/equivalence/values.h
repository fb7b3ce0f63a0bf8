// Values of every type, and the operations on them that need no memory.
#pragma once

#include <bit>
#include <limits>

#include "equivalence/exact.h"
#include "ir/expr.h"

namespace tw::equivalence {

/// An integer lies in the place of the double. All floats are alike: converting between them changes nothing.
struct Value : Exact {
  Value() = default;
  Value(const Exact& x) : Exact(x) {}  // NOLINT(google-explicit-constructor): a float is nothing more

  static Value of(int64_t integer) { return Exact{std::bit_cast<double>(integer)}; }
  static Value unset() { return Exact{std::numeric_limits<double>::quiet_NaN(), UINT32_MAX}; }
  int64_t integer() const { return std::bit_cast<int64_t>(real); }
  bool is_unset() const { return p == UINT32_MAX; }
};

/// The program does something that has no exact meaning here.
class CannotTell : public KernelError {
 public:
  using KernelError::KernelError;
};

// All types are those of one lane.

Value from_bits(Type type, uint64_t bits);
/// Of a float, this is the one place where it is rounded.
uint64_t to_bits(Type type, const Value& value);
Value convert(Type to, Type from, const Value& value);
/// An arithmetic operation or a comparison, on operands of `type`.
Value operate(Op op, Type type, const Value& a, const Value& b, const Value& c = {});

}  // namespace tw::equivalence
