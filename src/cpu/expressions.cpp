#include "cpu/expressions.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>

#include "cpu/prelude.h"
#include "ir/math_functions.h"
#include "ir/number.h"

namespace tw::cpu {
namespace {

/// How loosely a piece of C binds. `Loose` covers all that compilers like to see in parentheses.
enum class Binding : uint8_t { Postfix, Prefix, Product, Sum, Comparison, And, Or, Loose };

struct Code {
  std::string text;
  Binding binding = Binding::Postfix;

  std::string within(Binding loosest) const { return binding <= loosest ? text : "(" + text + ")"; }
};

/// For `format` and `join`.
std::string to_string(const Code& code) { return code.text; }

using Codes = std::vector<Code>;

/// Held as bits, and computed in float.
bool is_narrow_float(Type type) { return type.is_float() && type.bits() < 32; }
bool is_nibble(Type type) { return type.bits() == 4; }
Type computed_in(Type type) { return type.is_float() && type != kFloat64 ? kFloat32 : type; }

Code invoke(std::string_view function, const Codes& args) { return {format("{}({})", function, join(args))}; }
Code prefixed(std::string_view prefix, const Code& x) {
  return {format("{}{}", prefix, x.within(prefix == "-" ? Binding::Postfix : Binding::Prefix)), Binding::Prefix};
}
Code converted(Type type, const Code& x) { return prefixed(format("({})", c_type(type)), x); }

/// `__builtin_sqrtf` or `__builtin_sqrt`, which need no header and clash with none of the author's names.
Code builtin(std::string_view function, Type type, const Codes& args) {
  return invoke(format("__builtin_{}{}", function, type == kFloat64 ? "" : "f"), args);
}

Code infix(const Code& a, std::string_view symbol, const Code& b, Binding binding) {
  Binding left = Binding::Prefix;
  Binding right = Binding::Prefix;
  if (binding == Binding::Product) left = Binding::Product;
  if (binding == Binding::Sum) left = Binding::Sum, right = Binding::Product;
  if (binding == Binding::Comparison) left = right = Binding::Sum;
  if (binding == Binding::And || binding == Binding::Or) left = right = Binding::Comparison;
  const bool chains = a.binding == binding && (binding == Binding::And || binding == Binding::Or);
  return {format("{} {} {}", chains ? a.text : a.within(left), symbol, b.within(right)), binding};
}

Code signed_text(const std::string& text) { return {text, text[0] == '-' ? Binding::Prefix : Binding::Postfix}; }

Code float_literal(double value, Type type) {
  if (!std::isfinite(value)) {
    const Code magnitude = std::isnan(value) ? builtin("nan", type, {{"\"\""}}) : builtin("inf", type, {});
    return std::signbit(value) ? prefixed("-", magnitude) : magnitude;
  }
  std::array<char, 32> buffer{};
  char* const end = type == kFloat64 ? std::to_chars(buffer.begin(), buffer.end(), value).ptr
                                     : std::to_chars(buffer.begin(), buffer.end(), static_cast<float>(value)).ptr;
  const std::string digits(buffer.data(), end);
  return signed_text(digits + (digits.find_first_of(".e") == std::string::npos ? ".0" : "") +
                     (type == kFloat64 ? "" : "f"));
}

uint64_t bits_of(const Expr& literal) { return encode_literal(literal->type.scalar, literal->real); }

Code int_literal(int64_t value, Type type) {
  if (type == kBool) return {value != 0 ? "true" : "false"};
  if (type == kUInt64) return {format("{}UL", static_cast<uint64_t>(value))};
  if (type == kInt64 && value == INT64_MIN) return {"INT64_MIN"};
  if (type == kInt32 && value == INT32_MIN) return {"INT32_MIN"};
  return signed_text(format("{}{}", value, type == kInt64 ? "L" : type == kUInt32 ? "U" : ""));
}

/// The value of `type` that C's own arithmetic, in `computed_in(type)` or in int, gave as `x`.
Code narrowed(Type type, const Code& x) {
  if (is_narrow_float(type)) return invoke(helper_name("to", type), {x});
  if (is_nibble(type)) return invoke(helper_name("wrap", type), {x});
  return type.bits() < 32 ? converted(type, x) : x;
}

Code from_double(Type type, const Code& x) { return narrowed(type, invoke("tw_round_to_odd", {x})); }

/// The bits of an integer, with no sign above them.
Code unsigned_bits(Type type, const Code& x) {
  const Code wide = converted(kUInt64, x);
  if (type.bits() == 64) return wide;
  return infix(wide, "&", int_literal((int64_t{1} << type.bits()) - 1, kUInt64), Binding::Loose);
}

/// `x` is of `computed_in(from)`.
Code convert(Type to, Type from, const Code& x) {
  if (to == kBool) return infix(x, "!=", {"0"}, Binding::Comparison);
  if (to == kPointer || from == kPointer) return converted(to, converted(kInt64, x));
  if (to.scalar == Scalar::TFloat32) return invoke("tw_to_tf32", {convert(kFloat32, from, x)});
  if (to.is_float()) {
    const bool fits_float = computed_in(from) == kFloat32 || from.bits() < 32;
    if (is_narrow_float(to)) return fits_float ? narrowed(to, x) : from_double(to, converted(kFloat64, x));
    return computed_in(from) == computed_in(to) ? x : converted(to, x);
  }
  if (!from.is_float()) return to.bits() < 32 ? narrowed(to, x) : converted(to, x);
  const Type wide = to.bits() >= 32 ? to : to.is_signed() ? kInt32 : kUInt32;
  const std::string limit = format("{}INT{}", wide.is_signed() ? "" : "U", wide.bits());
  return narrowed(
      to, invoke(helper_name("saturate", wide), {x, {wide.is_signed() ? limit + "_MIN" : "0"}, {limit + "_MAX"}}));
}

Code reinterpret(Type to, Type from, const Code& x) {
  if (is_nibble(to)) return narrowed({to.is_signed() ? Scalar::Int4 : Scalar::UInt4}, x);
  const auto is_bits = [](Type type) { return type.is_integer() || is_narrow_float(type); };
  if (is_bits(to) && is_bits(from)) return converted(to, x);
  return invoke("tw_bitcast", {{c_type(to)}, {c_type(from)}, x});
}

Code extremum(Op op, Type type, const Code& a, const Code& b) {
  const std::string name = format("{}{}", type.is_float() ? "f" : "", op == Op::Min ? "min" : "max");
  return invoke(helper_name(name, computed_in(type)), {a, b});
}

/// `args` and the result are of `type`, which is float32 or float64.
Code math_function(std::string_view name, Type type, const Codes& args) {
  if (find_math_function(name)->is_directed()) {
    const char* const mode = name.back() == 'z' ? "FE_TOWARDZERO" : name.back() == 'u' ? "FE_UPWARD" : "FE_DOWNWARD";
    Codes operands = {{mode}, {format("'{}'", name.substr(0, 1))}};
    operands.insert(operands.end(), args.begin(), args.end());
    operands.resize(5, {"0"});
    return invoke(helper_name("directed", type), operands);
  }
  if (name == "minimum" || name == "maximum") return invoke(helper_name(name, type), args);
  if (name.starts_with("fast_")) name.remove_prefix(std::string_view("fast_").size());
  const Code one = float_literal(1, type);
  if (type == kFloat32 && (name == "exp" || name == "exp2")) return invoke(format("tw_{}", name), args);
  if (name.ends_with("_rn")) name.remove_suffix(std::string_view("_rn").size());
  if (name == "add") return infix(args[0], "+", args[1], Binding::Sum);
  if (name == "mul" || name == "div") return infix(args[0], name == "mul" ? "*" : "/", args[1], Binding::Product);
  if (name == "rcp") return infix(one, "/", args[0], Binding::Product);
  if (name == "rsqrt") return infix(one, "/", builtin("sqrt", type, args), Binding::Product);
  if (name == "exp10") return builtin("pow", type, {float_literal(10, type), args[0]});
  return builtin(name, type, args);
}

class Writer {
 public:
  explicit Writer(const Identifiers& names) : names_(names) {}

  Code value(const Expr& e) const {
    const Type type = e->type;
    const Exprs& args = e->args;
    switch (e->op) {
      case Op::Int: return int_literal(e->integer, type);
      case Op::Float:
        if (!is_narrow_float(type)) return float_literal(e->real, computed_in(type));
        return {format("{} {}", bits_of(e), comment(to_string(e)))};
      case Op::String: return {string_literal(e->text)};
      case Op::Var: return {names_.of(e.get())};
      case Op::Load:
        // A caller's mask may hold any byte, and C takes a bool for 0 or 1.
        if (type == kBool && e->buffer->space == Space::Global)
          return infix(prefixed("*(const uint8_t*)", pointer(e)), "!=", {"0"}, Binding::Comparison);
        if (!is_packed(e->buffer)) return element(e);
        return reinterpret(type, type, invoke("tw_load_nibble", {base(e->buffer), value(args[0])}));
      case Op::Address: return converted(kPointer, pointer(e));
      case Op::Cast: return convert(type, args[0]->type, number(args[0]));
      case Op::Bitcast: return reinterpret(type, args[0]->type, value(args[0]));
      case Op::Extern: return invoke(e->text, each(args, &Writer::argument));
      case Op::Select:
        return {format("{} ? {} : {}", value(args[0]).within(Binding::Or), value(args[1]).within(Binding::Sum),
                       value(args[2]).within(Binding::Sum)),
                Binding::Loose};
      case Op::Lookup:
        return {format("((const int32_t[]){{}})[{}]", join(each({args.begin() + 1, args.end()}, &Writer::value)),
                       value(args[0]))};
      case Op::Eq:
      case Op::Ne:
      case Op::Lt:
      case Op::Le: return binary(e, info(e->op).name, Binding::Comparison);
      case Op::And: return binary(e, "&&", Binding::And);
      case Op::Or: return binary(e, "||", Binding::Or);
      case Op::Not: return {"!" + value(args[0]).within(Binding::Prefix), Binding::Comparison};
      case Op::Print: return invoke("tw_print", each(args, &Writer::printed));
      case Op::Fma:
        if (!is_narrow_float(type)) return builtin("fma", type, each(args, &Writer::number));
        return from_double(type, builtin("fma", kFloat64, each(args, &Writer::number)));
      default: return is_atomic(e->op) ? atomic(e) : narrowed(type, arithmetic(e));
    }
  }

  std::string store(const Expr& target, const Expr& stored) const {
    if (!is_packed(target->buffer)) return format("{} = {}", element(target), value(stored));
    return invoke("tw_store_nibble", {base(target->buffer), value(target->args[0]), value(stored)}).text;
  }

 private:
  static bool is_packed(const Buffer& buffer) { return is_nibble(buffer->type) && buffer->rank() > 0; }

  Codes each(const Exprs& exprs, Code (Writer::*write)(const Expr&) const) const {
    Codes codes;
    for (const Expr& e : exprs) codes.push_back((this->*write)(e));
    return codes;
  }

  /// In `computed_in(e->type)`.
  Code number(const Expr& e) const {
    if (!is_narrow_float(e->type)) return value(e);
    return e->op == Op::Float ? float_literal(e->real, kFloat32) : invoke(helper_name("from", e->type), {value(e)});
  }

  Code argument(const Expr& e) const { return e->op == Op::Address ? pointer(e) : value(e); }

  Code printed(const Expr& e) const {
    if (e->op == Op::String || e->type == kPointer) return value(e);
    return prefixed(e->type.is_float() ? "(double)" : "(long long)", number(e));
  }

  Code base(const Buffer& buffer) const {
    const Buffer& storage = storage_of(buffer);
    const Code name{names_.of(storage.get())};
    const Code start = storage->rank() == 0 ? prefixed("&", name) : name;
    return buffer->type == storage->type ? start : prefixed(format("({}*)", c_type(buffer->type)), start);
  }

  Code element(const Expr& access) const {
    if (access->args.empty() && !access->buffer->base) return {names_.of(access->buffer.get())};
    const Code index = access->args.empty() ? Code{"0"} : unwidened(access->args[0]);
    return {format("{}[{}]", base(access->buffer).within(Binding::Postfix), index)};
  }

  Code pointer(const Expr& access) const {
    if (!is_packed(access->buffer)) return prefixed("&", element(access));
    return infix(base(access->buffer), "+", value(access->args[0] / 2), Binding::Sum);
  }

  static bool widens(const Expr& e) { return e->op == Op::Cast && e->type == kInt64 && e->args[0]->type == kInt32; }

  /// For where C widens an int by itself.
  Code unwidened(const Expr& e) const {
    if (e->op == Op::Int && e->type == kInt64 && e->integer > INT32_MIN && e->integer <= INT32_MAX) {
      return int_literal(e->integer, kInt32);
    }
    return number(widens(e) ? e->args[0] : e);
  }

  Code binary(const Expr& e, std::string_view symbol, Binding binding) const {
    const Expr& a = e->args[0];
    const Expr& b = e->args[1];
    if (binding == Binding::Comparison) return infix(unwidened(a), symbol, unwidened(b), binding);
    if (widens(a) && !widens(b)) return infix(unwidened(a), symbol, number(b), binding);
    return infix(number(a), symbol, unwidened(b), binding);
  }

  Code sum(const Expr& e) const {
    const std::optional<int> side = fused_product(e);
    if (!side) return binary(e, info(e->op).name, Binding::Sum);
    Codes terms = each(e->args[*side]->args, &Writer::value);
    terms.push_back(value(e->args[1 - *side]));
    if (e->op == Op::Sub) terms[*side == 0 ? 2 : 0] = prefixed("-", terms[*side == 0 ? 2 : 0]);
    return builtin("fma", e->type, terms);
  }

  Code quotient(const Expr& e) const {
    const bool is_remainder = e->op == Op::FloorMod || e->op == Op::TruncMod;
    const bool floors = e->type.is_signed() && (e->op == Op::FloorDiv || e->op == Op::FloorMod);
    const int64_t divisor = as_int(e->args[1]).value_or(0);
    if (divisor > 0 && !floors) return binary(e, is_remainder ? "%" : "/", Binding::Product);
    if (divisor > 0 && std::has_single_bit(static_cast<uint64_t>(divisor))) {
      const int64_t operand = is_remainder ? divisor - 1 : std::countr_zero(static_cast<uint64_t>(divisor));
      return infix(value(e->args[0]), is_remainder ? "&" : ">>", {std::to_string(operand)}, Binding::Loose);
    }
    const std::string name = format("{}_{}", floors ? "floor" : "trunc", is_remainder ? "mod" : "div");
    return invoke(helper_name(name, e->type), each(e->args, &Writer::value));
  }

  Code shift(const Expr& e) const {
    const int64_t distance = as_int(e->args[1]).value_or(-1);
    if (distance < 0 || distance >= e->type.bits()) {
      return invoke(helper_name(e->op == Op::Shl ? "shl" : "shr", e->type), each(e->args, &Writer::value));
    }
    return infix(value(e->args[0]), info(e->op).name, {std::to_string(distance)}, Binding::Loose);
  }

  /// The result has yet to be narrowed.
  Code arithmetic(const Expr& e) const {
    const Type type = computed_in(e->type);
    const auto first = [&] { return number(e->args[0]); };
    switch (e->op) {
      case Op::Add:
      case Op::Sub: return sum(e);
      case Op::Mul:
      case Op::Div: return binary(e, type == kBool ? "&" : info(e->op).name, Binding::Product);
      case Op::FloorDiv:
      case Op::FloorMod:
      case Op::TruncDiv:
      case Op::TruncMod: return quotient(e);
      case Op::BitAnd:
      case Op::BitOr:
      case Op::BitXor: return binary(e, info(e->op).name, Binding::Loose);
      case Op::BitNot: return prefixed(type == kBool ? "!" : "~", first());
      case Op::Shl:
      case Op::Shr: return shift(e);
      case Op::Neg: return prefixed("-", first());
      case Op::Abs:
        if (type.is_float()) return builtin("fabs", type, {first()});
        return type.is_signed() ? invoke(helper_name("abs", type), {first()}) : first();
      case Op::Min:
      case Op::Max: return extremum(e->op, type, first(), number(e->args[1]));
      case Op::Popcount: return converted(type, invoke("__builtin_popcountll", {unsigned_bits(type, first())}));
      case Op::LeadingZeros:
        return converted(type,
                         invoke("tw_leading_zeros", {unsigned_bits(type, first()), {std::to_string(type.bits())}}));
      case Op::Math: return math_function(e->text, type, each(e->args, &Writer::number));
      default: TW_UNREACHABLE();
    }
  }

  Code atomic(const Expr& e) const {
    const Type type = e->type;
    const Code at = pointer(e->args[0]);
    if (e->op == Op::AtomicLoad) return invoke(helper_name("atomic_load", type), {at});
    const auto operand = [&](const Code& x) {
      return is_narrow_float(type) ? invoke(helper_name("from", type), {x}) : x;
    };
    const Code old = operand({"tw_old"});
    const Code given = operand({"tw_value"});
    Code result{"tw_value"};
    if (e->op == Op::AtomicAdd) result = narrowed(type, infix(old, "+", given, Binding::Sum));
    if (e->op == Op::AtomicOr) result = infix(old, "|", given, Binding::Loose);
    if (e->op == Op::AtomicAnd) result = infix(old, "&", given, Binding::Loose);
    if (e->op == Op::AtomicXor) result = infix(old, "^", given, Binding::Loose);
    if (e->op == Op::AtomicSwapIf)
      result = {format("tw_old == {} ? tw_value : tw_old", value(e->args[2]).within(Binding::Prefix)), Binding::Loose};
    if (e->op == Op::AtomicMin) result = narrowed(type, extremum(Op::Min, type, old, given));
    if (e->op == Op::AtomicMax) result = narrowed(type, extremum(Op::Max, type, old, given));
    const bool is_relaxed = is_int(e->args.back(), static_cast<int>(MemoryOrder::Relaxed));
    return invoke("tw_atomic", {at,
                                {value(e->args[1]).within(Binding::Prefix)},
                                {is_relaxed ? "__ATOMIC_RELAXED" : "__ATOMIC_SEQ_CST"},
                                result});
  }

  const Identifiers& names_;
};

}  // namespace

std::string c_expr(const Expr& e, const Identifiers& names) { return Writer(names).value(e).text; }

std::string c_store(const Expr& target, const Expr& value, const Identifiers& names) {
  return Writer(names).store(target, value);
}

}  // namespace tw::cpu
