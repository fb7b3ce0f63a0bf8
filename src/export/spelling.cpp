#include "export/spelling.h"

namespace tw::exporting {
namespace {

constexpr size_t kLineWidth = 116;

/// With a `{}` for each operand. Empty for what is no integer operation.
std::string_view pattern_of(const Expr& e) {
  switch (e->op) {
    case Op::Add: return "({} + {})";
    case Op::Sub: return "({} - {})";
    case Op::Mul: return "({} * {})";
    case Op::FloorDiv: return "tw_div({}, {})";
    case Op::FloorMod: return "tw_mod({}, {})";
    case Op::TruncDiv: return "tw_trunc_div({}, {})";
    case Op::TruncMod: return "tw_trunc_mod({}, {})";
    case Op::Min: return "tw_min({}, {})";
    case Op::Max: return "tw_max({}, {})";
    case Op::Neg: return "(0 - {})";
    case Op::Abs: return "(int64_t)llabs({})";
    case Op::BitAnd: return "({} & {})";
    case Op::BitOr: return "({} | {})";
    case Op::BitXor: return "({} ^ {})";
    case Op::BitNot: return e->type.is_bool() ? "(!{})" : "(~{})";
    case Op::Shl: return "(int64_t)((uint64_t){} << {})";
    case Op::Shr: return "((int64_t){} >> {})";
    case Op::Eq: return "({} == {})";
    case Op::Ne: return "({} != {})";
    case Op::Lt: return "({} < {})";
    case Op::Le: return "({} <= {})";
    case Op::And: return "({} && {})";
    case Op::Or: return "({} || {})";
    case Op::Not: return "(!{})";
    case Op::Select: return "(int64_t)({} ? {} : {})";
    case Op::Cast: return "{}";
    default: return {};
  }
}

}  // namespace

std::string c_type(Type type) {
  if (type == kPointer) return "const void*";
  if (type.is_bool()) return "bool";
  if (type == kFloat64) return "double";
  if (type.is_float() && type.bits() == 32) return "float";
  return format("{}int{}_t", type.is_signed() ? "" : "u", 8 * type.bytes());
}

std::string c_value(const Expr& e, Callback<std::string(const Expr&)> name_of) {
  if (e->op == Op::Int) return e->integer == INT64_MIN ? "INT64_MIN" : std::to_string(e->integer);
  if (e->op == Op::SmCount) return "(int64_t)tw_here->sm_count";
  const bool is_integral = e->type.lanes == 1 && (e->type.is_integer() || e->type.is_bool());
  if (is_integral && e->op == Op::Var) return "(int64_t)" + name_of(e);
  const std::string_view pattern = pattern_of(e);
  if (!is_integral || pattern.empty()) {
    throw KernelError({}, format("`{}` is not made of integers, so a launch cannot compute it", e));
  }
  const auto operand = [&](size_t index) { return c_value(e->args[index], name_of); };
  const std::string text = e->args.size() == 1   ? format(pattern, operand(0))
                           : e->args.size() == 2 ? format(pattern, operand(0), operand(1))
                                                 : format(pattern, operand(0), operand(1), operand(2));
  const bool is_exact = e->type == kInt64 || (e->op != Op::Cast && (e->type == kInt32 || e->type.is_bool()));
  return is_exact ? text : format("(int64_t)({}){}", c_type(e->type), text);
}

std::string c_bytes(std::string_view bytes) {
  std::string text = "{\n";
  size_t line_start = text.size();
  for (const unsigned char byte : bytes) {
    if (text.size() - line_start > kLineWidth) line_start = text.append("\n").size();
    text.append(std::to_string(byte)).append(",");
  }
  return text + "\n}";
}

}  // namespace tw::exporting
