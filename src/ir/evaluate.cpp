#include "ir/evaluate.h"

#include <algorithm>
#include <bit>

#include "ir/fold.h"
#include "ir/number.h"

namespace tw {
namespace {

bool is_integral(Type type) { return type.lanes == 1 && (type.is_integer() || type.is_bool()); }

/// Index arithmetic stays exact; everything else wraps as on the device.
bool wraps(const Expr& e) {
  if (info(e->op).typing == Typing::Comparison || info(e->op).typing == Typing::Logical) return false;
  return e->type != kInt64 && (e->op == Op::Cast || e->op == Op::Shl || e->type != kInt32);
}

/// The top half of uint64 is held as negative values, which these operations must not take for such.
std::optional<int64_t> apply_unsigned(Op op, uint64_t a, uint64_t b) {
  switch (op) {
    case Op::FloorDiv:
    case Op::TruncDiv: return b != 0 ? std::optional<int64_t>(a / b) : std::nullopt;
    case Op::FloorMod:
    case Op::TruncMod: return b != 0 ? std::optional<int64_t>(a % b) : std::nullopt;
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::Abs: return a;
    case Op::Shr: return b < 64 ? std::optional<int64_t>(a >> b) : std::nullopt;
    case Op::Lt: return a < b;
    case Op::Le: return a <= b;
    default: return apply_integer(op, static_cast<int64_t>(a), static_cast<int64_t>(b));
  }
}

/// `e`'s operation on the values of its operands.
template <class Operand>
std::optional<int64_t> apply(const Expr& e, const Operand& operand) {
  const std::optional<int64_t> first = operand(0);
  if (!first) return std::nullopt;
  std::optional<int64_t> result;
  if (e->op == Op::Cast) {
    result = first;
  } else if (e->op == Op::Select) {
    result = operand(*first != 0 ? 1 : 2);
  } else if (e->op == Op::Lookup) {
    if (*first >= 0 && *first + 1 < std::ssize(e->args)) result = e->args[*first + 1]->integer;
  } else if ((e->op == Op::And && *first == 0) || (e->op == Op::Or && *first != 0)) {
    result = first;
  } else if (e->op == Op::BitNot && e->type.is_bool()) {
    result = *first == 0;
  } else if (const std::optional<int64_t> last = e->args.size() == 1 ? first : operand(1)) {
    result = e->args[0]->type == kUInt64 ? apply_unsigned(e->op, *first, *last) : apply_integer(e->op, *first, *last);
  }
  return result && wraps(e) ? wrap_integer(e->type.scalar, *result) : result;
}

/// The operations that make up nearly every index, without the dispatch for each point.
bool apply_with_literal(Op op, int64_t literal, Column& values) {
  const bool power_of_two = literal > 0 && std::has_single_bit(static_cast<uint64_t>(literal));
  const auto each = [&](const auto& operation) {
    std::transform(values.begin(), values.end(), values.begin(), operation);
    return true;
  };
  const int shift = std::countr_zero(static_cast<uint64_t>(literal));
  if (op == Op::Add) return each([=](uint64_t x) { return x + literal; });
  if (op == Op::Mul) return each([=](uint64_t x) { return x * literal; });
  if (op == Op::Lt) return each([=](int64_t x) { return x < literal; });
  if (op == Op::Eq) return each([=](int64_t x) { return x == literal; });
  if (op == Op::FloorDiv && power_of_two) return each([=](int64_t x) { return x >> shift; });
  if (op == Op::FloorMod && power_of_two) return each([=](int64_t x) { return x & (literal - 1); });
  return false;
}

/// Likewise, leaving the result in the first operand.
bool apply_to_columns(Op op, std::vector<Column>& operands) {
  Column& first = operands.front();
  const auto each = [&](const auto& operation) {
    std::transform(first.begin(), first.end(), operands.back().begin(), first.begin(), operation);
    return true;
  };
  switch (op) {
    case Op::Add: return each(std::plus<uint64_t>());
    case Op::BitXor: return each(std::bit_xor<>());
    case Op::And: return each(std::bit_and<>());
    case Op::Le: return each(std::less_equal<>());
    case Op::Select:
      for (size_t point = 0; point < first.size(); ++point) first[point] = operands[first[point] != 0 ? 1 : 2][point];
      return true;
    default: return false;
  }
}

}  // namespace

std::optional<int64_t> evaluate(const Expr& e, Callback<std::optional<int64_t>(const Expr&)> leaf) {
  if (e->op == Op::Int) return e->integer;
  if (!is_integral(e->type) || e->buffer) return std::nullopt;
  if (e->args.empty()) return e->op == Op::Var || e->op == Op::SmCount ? leaf(e) : std::nullopt;
  return apply(e, [&](size_t index) { return evaluate(e->args[index], leaf); });
}

std::optional<Column> evaluate(const Expr& e, const Points& points, size_t count) {
  if (e->op == Op::Int) return Column(count, e->integer);
  if (e->op == Op::Var) {
    const auto found = points.find(e);
    return found == points.end() ? std::nullopt : std::optional(found->second);
  }
  if (!is_integral(e->type) || e->buffer || e->args.empty()) return std::nullopt;
  const bool is_plain = !wraps(e) && e->args[0]->type != kUInt64;
  std::vector<Column> operands;
  for (size_t index = 0; index < (e->op == Op::Lookup ? 1 : e->args.size()); ++index) {
    if (index == 1 && e->args[1]->op == Op::Int && is_plain &&
        apply_with_literal(e->op, e->args[1]->integer, operands[0])) {
      return std::move(operands[0]);
    }
    std::optional<Column> operand = evaluate(e->args[index], points, count);
    if (!operand) return std::nullopt;
    operands.push_back(std::move(*operand));
  }
  Column& result = operands[0];
  if (is_plain && apply_to_columns(e->op, operands)) return std::move(result);
  for (size_t point = 0; point < count; ++point) {
    const std::optional<int64_t> value = apply(e, [&](size_t index) { return std::optional(operands[index][point]); });
    if (!value) return std::nullopt;
    result[point] = *value;
  }
  return std::move(result);
}

}  // namespace tw
