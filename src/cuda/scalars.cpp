#include "cuda/scalars.h"

#include "ir/diagnostics.h"
#include "ir/math_functions.h"

namespace tw::cuda {
namespace {

/// How C++ spells an operation: as an operator, or as a function of integers, of floats and of doubles.
struct Spelling {
  Op op;
  std::string_view symbol;
  std::string_view of_integers;
  std::string_view of_floats;
  std::string_view of_doubles;
};

constexpr Spelling kSpellings[] = {
    {Op::Add, "+"},
    {Op::Sub, "-"},
    {Op::Mul, "*"},
    {Op::Div, "/"},
    {Op::TruncDiv, "/"},
    {Op::TruncMod, "%"},
    {Op::Neg, "-"},
    {Op::BitAnd, "&"},
    {Op::BitOr, "|"},
    {Op::BitXor, "^"},
    {Op::BitNot, "~"},
    {Op::Shl, "<<"},
    {Op::Shr, ">>"},
    {Op::Eq, "=="},
    {Op::Ne, "!="},
    {Op::Lt, "<"},
    {Op::Le, "<="},
    {Op::And, "&&"},
    {Op::Or, "||"},
    {Op::Not, "!"},
    {Op::FloorDiv, "", "tw::floor_div"},
    {Op::FloorMod, "", "tw::floor_mod"},
    {Op::Min, "", "min", "fminf", "fmin"},
    {Op::Max, "", "max", "fmaxf", "fmax"},
    {Op::Abs, "", "abs", "fabsf", "fabs"},
    {Op::Fma, "", "", "fmaf", "fma"},
};

const Spelling& spelling_of(Op op) {
  for (const Spelling& spelling : kSpellings) {
    if (spelling.op == op) return spelling;
  }
  TW_UNREACHABLE();
}

Code as_type(Type type, const Code& value) { return invoke(type, scalar_name(type.scalar), {value}); }

/// Does C++ compute with it as an `int`?
bool is_promoted(Type type) { return type.is_bool() || (type.is_integer() && type.bits() < 32); }

Code count_bits(Op op, Type result, const Code& value) {
  const int bits = value.type.bits();
  const Code word =
      value.type.is_signed() && bits < 32 ? infix(kInt32, value, "&", integer_literal((1 << bits) - 1)) : value;
  Code count = invoke(kInt32, format("__{}{}", op == Op::Popcount ? "popc" : "clz", bits == 64 ? "ll" : ""), {word});
  if (op == Op::LeadingZeros && bits < 32) count = infix(kInt32, count, "-", integer_literal(32 - bits));
  return convert(result, count);
}

Code math_function(std::string_view name, Type result, const Codes& operands) {
  const bool is_double = result == kFloat64;
  const MathFunction* function = find_math_function(name);
  TW_CHECK(function != nullptr);
  if (name == "minimum" || name == "maximum")
    return invoke(result, format("tw::{}{}", name, is_double ? "" : "f"), operands);
  if (name == "ldexp")
    return invoke(result, is_double ? "ldexp" : "ldexpf", {operands[0], as_type(kInt32, operands[1])});
  if (name.starts_with("fma_"))
    return invoke(result, format("__fma{}{}", is_double ? "" : "f", name.substr(name.find('_'))), operands);
  if (name.ends_with("_rn") || function->is_directed())
    return invoke(result, format("__{}{}", is_double ? "d" : "f", name), operands);
  if (function->approximate) {
    name.remove_prefix(std::string_view("fast_").size());
    if (name == "rcp") {
      const Code one = float_literal(1, result);
      return is_double ? infix(result, one, "/", operands[0]) : invoke(result, "tw::fast_rcp", operands);
    }
    if (!is_double) return invoke(result, format("__{}f", name), operands);
  }
  return invoke(result, format("{}{}", name, is_double ? "" : "f"), operands);
}

Code in_float32(Op op, Type result, Codes operands, std::string_view function) {
  for (Code& operand : operands) operand = convert(kFloat32, operand);
  return convert(result, on_scalars(op, result.is_float() ? kFloat32 : result, operands, function));
}

}  // namespace

Code wrap(Type type, const Code& value) {
  return is_nibble(type) || type.scalar == Scalar::Int16 ? invoke(type, "tw::wrap_" + to_string(type), {value})
                                                         : as_type(type, value);
}

Code convert(Type type, const Code& value) {
  const Type from = value.type;
  if (from == type) return value;
  if (is_narrow_float(from)) return convert(type, invoke(kFloat32, format("tw::{}_to_float", ptx_name(from)), {value}));
  if (type.scalar == Scalar::TFloat32) return invoke(type, "tw::float_to_tf32", {convert(kFloat32, value)});
  if (is_narrow_float(type)) {
    // An integer that float32 cannot hold lies beyond all but these two formats anyway.
    const bool has_wide_range = type.scalar == Scalar::BFloat16 || type.scalar == Scalar::Float8E8M0;
    const bool would_round_twice = from == kFloat64 || (has_wide_range && from.is_integer() && from.bits() >= 32);
    return invoke(type, "tw::float_to_" + ptx_name(type),
                  {would_round_twice ? invoke(kFloat32, "tw::round_to_odd", {value}) : convert(kFloat32, value)});
  }
  if (type == kPointer) return pointer_to("void", convert(kUInt64, value));
  if (from == kPointer) return convert(type, as_type(kUInt64, value));
  if (type.is_float() && from.is_float() && type.bits() == from.bits()) {
    return {value.text, type, value.binding, value.symbol};
  }
  const bool narrows_float = from.is_float() && type.is_integer() && type.bits() < 32;
  return wrap(type, narrows_float ? as_type(type.is_signed() ? kInt32 : kUInt32, value) : value);
}

Code on_scalars(Op op, Type result, const Codes& operands, std::string_view function) {
  const Code& first = operands.front();
  const Type type = first.type;
  if (is_narrow_float(type)) return in_float32(op, result, operands, function);
  if (op == Op::Math) return math_function(function, result, operands);
  if (op == Op::Popcount || op == Op::LeadingZeros) return count_bits(op, result, first);
  if (!type.is_signed() && !type.is_float()) {
    if (op == Op::Abs) return first;
    if (op == Op::FloorDiv) op = Op::TruncDiv;
    if (op == Op::FloorMod) op = Op::TruncMod;
    if (op == Op::BitNot && type.is_bool()) op = Op::Not;
    // The product of two uint16 values can overflow the int in which C++ would compute it.
    if (op == Op::Mul && type.bits() == 16)
      return wrap(result, infix(kUInt32, as_type(kUInt32, first), "*", operands[1]));
  }

  const Spelling& spelling = spelling_of(op);
  Code value;
  if (spelling.symbol.empty()) {
    value = invoke(result,
                   type == kFloat64  ? spelling.of_doubles
                   : type.is_float() ? spelling.of_floats
                                     : spelling.of_integers,
                   operands);
  } else {
    value = operands.size() == 1 ? prefix(result, spelling.symbol, first)
                                 : infix(result, first, spelling.symbol, operands[1]);
  }
  const bool yields_bool = info(op).typing == Typing::Comparison || info(op).typing == Typing::Logical;
  return is_promoted(result) && !yields_bool ? wrap(result, value) : value;
}

std::string ptx_name(Type type) {
  if (type.lanes > 1) return format("{}x{}", ptx_name(type.element()), static_cast<int>(type.lanes));
  switch (type.scalar) {
    case Scalar::Float4E2M1: return "e2m1";
    case Scalar::Float8E4M3: return "e4m3";
    case Scalar::Float8E5M2: return "e5m2";
    case Scalar::Float8E8M0: return "e8m0";
    case Scalar::BFloat16: return "bf16";
    default: return format("{}{}", type.is_float() ? "f" : type.is_signed() ? "s" : "u", type.bits());
  }
}

}  // namespace tw::cuda
