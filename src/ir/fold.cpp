#include "ir/fold.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ir/number.h"

namespace tw {
namespace {

bool is_pure(const Expr& e) { return e->purity == Purity::Pure; }

Expr fold_integers(Op op, Type type, const Exprs& args) {
  const int64_t a = args.front()->integer, b = args.back()->integer;
  // The top half of uint64 looks negative here, which only the wrapping operations forgive.
  const bool wraps = op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::BitAnd || op == Op::BitOr ||
                     op == Op::BitXor || op == Op::BitNot || op == Op::Shl || op == Op::Eq || op == Op::Ne;
  if (args[0]->type == kUInt64 && (a < 0 || b < 0) && !wraps) return {};
  if (op == Op::BitNot && type.is_bool()) return make_bool(a == 0);
  const std::optional<int64_t> value = apply_integer(op, a, b);
  if (!value) return {};
  // Arithmetic on extents means the number, not its low 32 bits.
  const bool grows = (op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::Neg) && type == kInt32;
  return grows ? Expr(*value) : make_int(*value, type);
}

Expr fold_floats(Op op, Type type, const Exprs& args) {
  const double a = args.front()->real, b = args.back()->real;
  switch (op) {
    case Op::Add: return make_float(a + b, type);
    case Op::Sub: return make_float(a - b, type);
    case Op::Mul: return make_float(a * b, type);
    case Op::Div: return make_float(a / b, type);
    case Op::Min: return make_float(std::fmin(a, b), type);
    case Op::Max: return make_float(std::fmax(a, b), type);
    case Op::Neg: return make_float(-a, type);
    case Op::Abs: return make_float(std::abs(a), type);
    case Op::Eq: return make_bool(a == b);
    case Op::Ne: return make_bool(a != b);
    case Op::Lt: return make_bool(a < b);
    case Op::Le: return make_bool(a <= b);
    default: return {};
  }
}

/// Identities such as x + 0. None holds for floats, which have NaN and a negative zero.
Expr fold_identity(Op op, const Expr& a, const Expr& b) {
  switch (op) {
    case Op::Add:
    case Op::BitOr:
    case Op::BitXor: return is_int(a, 0) ? b : is_int(b, 0) ? a : Expr();
    case Op::Sub: return is_int(b, 0) ? a : Expr();
    case Op::Shl:
    case Op::Shr:
      // C leaves a shift by the whole width undefined, and the device compiler takes its word.
      if (as_int(b).value_or(0) < a->type.bits()) return is_int(b, 0) ? a : Expr();
      if (op == Op::Shr && a->type.is_signed()) return call(op, {a, make_int(a->type.bits() - 1, a->type)});
      return call(Op::BitAnd, {a, make_int(0, a->type)});
    case Op::Mul:
      if (is_int(a, 1) || (is_int(b, 0) && is_pure(a))) return b;
      return is_int(b, 1) || (is_int(a, 0) && is_pure(b)) ? a : Expr();
    case Op::FloorDiv:
    case Op::TruncDiv: return is_int(b, 1) ? a : Expr();
    case Op::FloorMod:
    case Op::TruncMod: return is_int(b, 1) && is_pure(a) ? make_int(0, a->type) : Expr();
    case Op::And:
    case Op::Or: {
      const int neutral = op == Op::And ? 1 : 0;
      if (as_int(a)) return is_int(a, neutral) ? b : a;
      if (is_int(b, neutral)) return a;
      return as_int(b) && is_pure(a) ? b : Expr();
    }
    default: return {};
  }
}

Expr fold_not(const Expr& e) {
  if (e->op == Op::Not) return e->args[0];
  if (info(e->op).typing != Typing::Comparison) return {};
  const Expr &a = e->args[0], &b = e->args[1];
  if (e->op == Op::Eq || e->op == Op::Ne) return call(e->op == Op::Eq ? Op::Ne : Op::Eq, {a, b});
  if (a->type.is_float() || !is_pure(e)) return {};
  return e->op == Op::Lt ? le(b, a) : lt(b, a);
}

/// `e`, computed in the narrow integer `type`, if its leaves are of that type and no step looks at the bits above.
Expr computed_in(Type type, const Expr& e) {
  if (e->op == Op::Int) return make_int(e->integer, type);
  if (e->op == Op::Cast) return e->args[0]->type == type ? e->args[0] : Expr();
  const bool carries_only_upwards = e->op == Op::Add || e->op == Op::Sub || e->op == Op::Mul || e->op == Op::Neg ||
                                    (e->op >= Op::BitAnd && e->op <= Op::BitNot);
  if (!carries_only_upwards) return {};
  Exprs args;
  for (const Expr& arg : e->args) {
    args.push_back(computed_in(type, arg));
    if (!args.back()) return {};
  }
  return call(e->op, std::move(args));
}

/// A double that every narrower format rounds as it would the integer itself.
template <class Integer>
double rounded_to_odd(Integer value) {
  constexpr Integer kDropped = (1 << 11) - 1;
  const bool is_inexact = std::abs(static_cast<double>(value)) >= 0x1p53 && (value & kDropped) != 0;
  return static_cast<double>(is_inexact ? (value & ~kDropped) | (kDropped + 1) : value);
}

}  // namespace

std::optional<int64_t> apply_integer(Op op, int64_t a, int64_t b) {
  const auto bits_a = static_cast<uint64_t>(a), bits_b = static_cast<uint64_t>(b);
  const bool divisible = b != 0 && !(b == -1 && a == std::numeric_limits<int64_t>::min());
  const bool shiftable = b >= 0 && b < 64;
  switch (op) {
    case Op::Add: return bits_a + bits_b;
    case Op::Sub: return bits_a - bits_b;
    case Op::Mul: return bits_a * bits_b;
    case Op::FloorDiv: return divisible ? std::optional(floor_div(a, b)) : std::nullopt;
    case Op::FloorMod: return divisible ? std::optional(floor_mod(a, b)) : std::nullopt;
    case Op::TruncDiv: return divisible ? std::optional(a / b) : std::nullopt;
    case Op::TruncMod: return divisible ? std::optional(a % b) : std::nullopt;
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::Neg: return 0 - bits_a;
    case Op::Abs: return a < 0 ? 0 - bits_a : bits_a;
    case Op::And:
    case Op::BitAnd: return a & b;
    case Op::Or:
    case Op::BitOr: return a | b;
    case Op::BitXor: return a ^ b;
    case Op::BitNot: return ~a;
    case Op::Shl: return shiftable ? std::optional<int64_t>(bits_a << b) : std::nullopt;
    case Op::Shr: return shiftable ? std::optional(a >> b) : std::nullopt;
    case Op::Eq: return a == b;
    case Op::Ne: return a != b;
    case Op::Lt: return a < b;
    case Op::Le: return a <= b;
    case Op::Not: return a == 0;
    default: return std::nullopt;
  }
}

Expr fold_call(Op op, Type type, const Exprs& args) {
  if (info(op).purity != Purity::Pure || args.empty() || type.lanes != 1) return {};
  if (op == Op::Lookup) {
    const std::optional<int64_t> index = as_int(args[0]);
    return index && *index >= 0 && *index + 1 < std::ssize(args) ? args[*index + 1] : Expr();
  }
  if (args.size() > 2) return {};
  const auto all_are = [&](Op leaf) { return args.front()->op == leaf && args.back()->op == leaf; };
  if (all_are(Op::Int)) return fold_integers(op, type, args);
  if (all_are(Op::Float)) return fold_floats(op, type, args);
  if (op == Op::Not) return fold_not(args[0]);
  return args.size() == 2 ? fold_identity(op, args[0], args[1]) : Expr();
}

Expr fold_cast(Type type, const Expr& value) {
  if (type.lanes != 1 || type == kPointer) return {};
  if (value->op == Op::Int) {
    if (!type.is_float()) return make_int(value->integer, type);
    const auto as_float = [&](auto number) {
      return make_float(type == kFloat64 ? static_cast<double>(number) : rounded_to_odd(number), type);
    };
    return value->type == kUInt64 ? as_float(static_cast<uint64_t>(value->integer)) : as_float(value->integer);
  }
  if (value->type == kInt32 && type.is_integer() && type.bits() < 32) return computed_in(type, value);
  if (value->op != Op::Float) return {};
  if (type.is_float()) return make_float(value->real, type);
  if (type.is_bool()) return make_bool(value->real != 0);
  // Out of range, the device decides.
  if (!(std::abs(value->real) < 0x1p63)) return {};
  const auto whole = static_cast<int64_t>(value->real);
  return wrap_integer(type.scalar, whole) == whole ? make_int(whole, type) : Expr();
}

Expr fold_bitcast(Type type, const Expr& value) {
  if (type.lanes != 1 || !(type.is_float() || type.is_integer())) return {};
  uint64_t bits = 0;
  if (value->op == Op::Int) {
    bits = static_cast<uint64_t>(value->integer) & (~uint64_t{0} >> (64 - type.bits()));
  } else if (value->op == Op::Float && std::isfinite(value->real)) {
    bits = encode_float(value->type.scalar, value->real);
  } else {
    return {};
  }
  if (type.is_integer()) return make_int(static_cast<int64_t>(bits), type);
  // A literal keeps no NaN's payload, and saturates where the format has an infinity.
  const double real = decode_float(type.scalar, bits);
  return std::isfinite(real) ? make_float(real, type) : Expr();
}

}  // namespace tw
