#include "equivalence/values.h"

#include <algorithm>

#include "ir/number.h"

namespace tw::equivalence {
namespace {

Value operate_on_floats(Op op, const Exact& a, const Exact& b, const Exact& c) {
  switch (op) {
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return a / b;
    case Op::Fma: return a * b + c;
    case Op::Neg: return -a;
    case Op::Abs: return a.real < 0 ? -a : a;
    case Op::Min: return std::isnan(a.real) || is_less(b, a) ? b : a;
    case Op::Max: return std::isnan(a.real) || is_less(a, b) ? b : a;
    case Op::Eq: return Value::of(is_same(a, b));
    case Op::Ne: return Value::of(!is_same(a, b));
    case Op::Lt: return Value::of(is_less(a, b));
    case Op::Le: return Value::of(a.real <= b.real || is_same(a, b));
    default: throw CannotTell({}, format("`{}` has no exact meaning", info(op).name));
  }
}

uint64_t divide(Op op, bool is_signed, int64_t a, int64_t b) {
  const bool quotient = op == Op::FloorDiv || op == Op::TruncDiv;
  const auto x = static_cast<uint64_t>(a), y = static_cast<uint64_t>(b);
  if (b == 0) return 0;
  if (!is_signed) return quotient ? x / y : x % y;
  if (b == -1) return quotient ? -x : 0;
  if (op == Op::FloorDiv || op == Op::FloorMod) return quotient ? floor_div(a, b) : floor_mod(a, b);
  return quotient ? a / b : a % b;
}

/// Before it is cut to its type.
uint64_t operate_on_integers(Op op, Type type, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a), y = static_cast<uint64_t>(b);
  const bool is_less = type.is_signed() ? a < b : x < y;
  switch (op) {
    case Op::Add: return x + y;
    case Op::Sub: return x - y;
    case Op::Mul: return x * y;
    case Op::FloorDiv:
    case Op::FloorMod:
    case Op::TruncDiv:
    case Op::TruncMod: return divide(op, type.is_signed(), a, b);
    case Op::Min: return is_less ? x : y;
    case Op::Max: return is_less ? y : x;
    case Op::Neg: return -x;
    case Op::Abs: return type.is_signed() && a < 0 ? -x : x;
    case Op::BitAnd: return x & y;
    case Op::BitOr: return x | y;
    case Op::BitXor: return x ^ y;
    case Op::Not:
    case Op::BitNot: return type.is_bool() ? x ^ 1 : ~x;
    case Op::Shl: return y < 64 ? x << y : 0;
    case Op::Shr: return type.is_signed() ? a >> std::min<uint64_t>(y, 63) : y < 64 ? x >> y : 0;
    case Op::Popcount: return std::popcount(to_bits(type, Value::of(a)));
    case Op::LeadingZeros: return type.bits() - std::bit_width(to_bits(type, Value::of(a)));
    case Op::Eq: return x == y;
    case Op::Ne: return x != y;
    case Op::Lt: return is_less;
    case Op::Le: return is_less || x == y;
    default: throw CannotTell({}, format("`{}` has no exact meaning", info(op).name));
  }
}

Value wrapped(Type type, uint64_t bits) {
  if (type == kInt32) return Value::of(static_cast<int32_t>(bits));
  return Value::of(wrap_integer(type.scalar, static_cast<int64_t>(bits)));
}

}  // namespace

Value from_bits(Type type, uint64_t bits) {
  if (!type.is_float()) return wrapped(type, bits);
  return exactly(decode_float(type.scalar, bits & ~uint64_t{0} >> (64 - type.bits())));
}

uint64_t to_bits(Type type, const Value& value) {
  return type.is_float() ? encode_literal(type.scalar, value.real)
                         : value.integer() & ~uint64_t{0} >> (64 - type.bits());
}

Value convert(Type to, Type from, const Value& value) {
  if (to.is_float()) {
    if (from.is_float()) return value;
    const bool is_huge = from == kUInt64 && value.integer() < 0;
    return is_huge ? from_integer(value.integer()) + exactly(0x1p64) : from_integer(value.integer());
  }
  if (to.is_bool()) return Value::of(from.is_float() ? value.real != 0 : value.integer() != 0);
  if (!from.is_float()) return wrapped(to, value.integer());
  // The double may lie just short of the whole number that the value is.
  const double nearest = std::round(value.real),
               whole = is_same(value, exactly(nearest)) ? nearest : std::trunc(value.real);
  const double limit = std::nextafter(std::ldexp(1.0, std::max(to.bits(), 32) - (to.is_signed() ? 1 : 0)), 0);
  if (std::isnan(whole)) return Value::of(0);
  return wrapped(to, to.is_signed() ? static_cast<int64_t>(std::clamp(whole, -std::ceil(limit), limit))
                                    : static_cast<uint64_t>(std::clamp(whole, 0.0, limit)));
}

Value operate(Op op, Type type, const Value& a, const Value& b, const Value& c) {
  if (type.is_float()) return operate_on_floats(op, a, b, c);
  const uint64_t bits = operate_on_integers(op, type, a.integer(), b.integer());
  return op >= Op::Eq && op <= Op::Le ? Value::of(static_cast<int64_t>(bits)) : wrapped(type, bits);
}

}  // namespace tw::equivalence
