#include "layout/fit.h"

#include <algorithm>
#include <bit>

#include "layout/indices.h"

namespace tw {
namespace {

/// `base` plus, for each digit of the argument from the lowest, the digit times its step.
struct Digits {
  struct Digit {
    int64_t radix;
    int64_t step;
  };
  int64_t base = 0;
  std::vector<Digit> digits;

  int64_t at(int64_t x) const {
    int64_t value = base;
    for (const Digit& digit : digits) {
      value += x % digit.radix * digit.step;
      x /= digit.radix;
    }
    return value;
  }

  Expr at(const Expr& x) const {
    Expr value = base;
    int64_t weight = 1;
    for (const Digit& digit : digits) {
      const Expr shifted = x / weight;
      value = value + (&digit == &digits.back() ? shifted : shifted % digit.radix) * digit.step;
      weight *= digit.radix;
    }
    return value;
  }
};

/// Each digit runs for as long as its step holds.
std::optional<Digits> fit_digits(const Column& values) {
  Digits fitted{values[0] == kAnyValue ? 0 : values[0]};
  const auto count = std::ssize(values);
  for (int64_t weight = 1; weight < count; weight *= fitted.digits.back().radix) {
    const int64_t step = values[weight] == kAnyValue ? 0 : values[weight] - fitted.base;
    const auto follows = [&](int64_t digit) {
      return values[digit * weight] == kAnyValue || values[digit * weight] == fitted.base + digit * step;
    };
    int64_t radix = 2;
    while (radix * weight < count && follows(radix)) ++radix;
    fitted.digits.push_back({radix, step});
  }
  for (int64_t x = 0; x < count; ++x) {
    if (values[x] != kAnyValue && values[x] != fitted.at(x)) return std::nullopt;
  }
  return fitted;
}

Expr lookup(const Column& values, const Expr& index) {
  Exprs args = {index};
  for (const int64_t value : values) args.emplace_back(value == kAnyValue ? 0 : value);
  return call(Op::Lookup, std::move(args));
}

/// `values` as a sum of one function of each axis, if it is one.
Expr fit_separably(const Column& values, const std::vector<Axis>& axes) {
  const auto anchor = std::find_if(values.begin(), values.end(), [](int64_t value) { return value != kAnyValue; });
  if (anchor == values.end()) return 0;
  Expr result = *anchor;
  Column predicted = {*anchor};
  int64_t stride = std::ssize(values);
  for (const Axis& axis : axes) {
    stride /= axis.extent;
    const int64_t origin = (anchor - values.begin()) / stride % axis.extent;
    Column line(axis.extent);
    for (int64_t x = 0; x < axis.extent; ++x) {
      const int64_t value = anchor[(x - origin) * stride];
      line[x] = value == kAnyValue ? value : value - *anchor;
    }
    const std::optional<Digits> digits = fit_digits(line);
    result = result + (digits ? digits->at(axis.var) : lookup(line, axis.var));
    for (int64_t x = 0; x < axis.extent; ++x) line[x] = digits ? digits->at(x) : line[x] == kAnyValue ? 0 : line[x];
    Column longer;
    longer.reserve(predicted.size() * line.size());
    for (const int64_t outer : predicted) {
      for (const int64_t inner : line) longer.push_back(outer + inner);
    }
    predicted = std::move(longer);
  }
  const auto agree = [](int64_t value, int64_t prediction) { return value == kAnyValue || value == prediction; };
  return std::equal(values.begin(), values.end(), predicted.begin(), agree) ? result : Expr();
}

/// False where `row` has a bit that no row with an element has, as is so of all but the first of a table's replicas.
Expr has_no_stray_bits(const Table& table, const Expr& row) {
  int used = 0;
  for (size_t cell = 0; cell < table.cells.size(); ++cell)
    used |= table.cells[cell] == Table::kHole ? 0 : static_cast<int>(cell / table.columns);
  const int stray = ~used & static_cast<int>(std::bit_ceil(static_cast<unsigned>(table.team.count)) - 1);
  return eq(call(Op::BitAnd, {row, stray}), 0);
}

}  // namespace

Expr fit(const Column& values, const std::vector<Axis>& axes) {
  if (Expr separable = fit_separably(values, axes)) return separable;
  Expr number = 0;
  for (const Axis& axis : axes) number = number * axis.extent + axis.var;
  const std::optional<Digits> digits = fit_digits(values);
  return digits ? digits->at(number) : lookup(values, number);
}

TableFormula fit_table(const Table& table, const std::vector<int64_t>& shape, const Expr& row, const Expr& column) {
  const Expr row_var = make_var("row"), column_var = make_var("column");
  const std::vector<Axis> axes = {{row_var, table.team.count}, {column_var, table.columns}};
  const Column cells(table.cells.begin(), table.cells.end());
  const auto free_at_holes = [&](Column values) {
    for (size_t cell = 0; cell < cells.size(); ++cell) values[cell] = cells[cell] < 0 ? kAnyValue : values[cell];
    return values;
  };

  Exprs vars, indices;
  for (size_t d = 0; d < shape.size(); ++d) vars.push_back(make_var("index"));
  Points points = points_of(vars, shape, cells);
  for (const Expr& var : vars) indices.push_back(fit_separably(free_at_holes(std::move(points[var])), axes));
  // Rows that wrap across threads separate only as a whole number.
  if (std::find(indices.begin(), indices.end(), Expr()) != indices.end()) {
    indices = delinearize(fit(free_at_holes(cells), axes), as_exprs(shape));
  }

  Expr valid = make_bool(true);
  if (std::find(cells.begin(), cells.end(), Table::kHole) != cells.end()) {
    Column present(cells.size());
    std::transform(cells.begin(), cells.end(), present.begin(), [](int64_t cell) { return cell >= 0; });
    const Points grid = all_points({row_var, column_var}, {table.team.count, table.columns});
    for (size_t d = 0; d < shape.size(); ++d) valid = valid && lt(indices[d], shape[d]);
    if (evaluate(valid, grid, cells.size()) != present) valid = valid && has_no_stray_bits(table, row_var);
    if (evaluate(valid, grid, cells.size()) != present) valid = eq(fit(present, axes), 1);
  }
  const Bindings at = {{row_var, row}, {column_var, column}};
  for (Expr& index : indices) index = substitute(index, at);
  return {indices, substitute(valid, at)};
}

bool is_printable(const Table& table, const std::vector<int64_t>& shape, uint32_t longest) {
  if (table.cells.size() <= longest) return true;
  if (table.cells.size() > kMaxExprSize / 8) return false;  // Its lookup could not even be made.
  const auto [indices, valid] = fit_table(table, shape, make_var("row"), make_var("column"));
  const auto is_short = [&](const Expr& formula) { return formula->size <= longest; };
  return is_short(valid) && std::all_of(indices.begin(), indices.end(), is_short);
}

}  // namespace tw
