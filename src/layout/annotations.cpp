#include "layout/annotations.h"

#include <algorithm>

#include "arith/facts.h"
#include "layout/indices.h"

namespace tw {
namespace {

constexpr int64_t kMostEnumerated = int64_t{1} << 22;

Column values_of(const Expr& e, const Points& points, int64_t count) {
  std::optional<Column> values = evaluate(e, points, count);
  if (!values) throw KernelError({}, format("a layout must depend on nothing but its indices, and `{}` does", e));
  if (std::any_of(values->begin(), values->end(), [](int64_t value) { return value < 0; })) {
    throw KernelError({}, format("a layout's `{}` is negative for some elements", e));
  }
  return std::move(*values);
}

int64_t extent_of(const Column& values) { return *std::max_element(values.begin(), values.end()) + 1; }

/// One more than the largest value of `result`.
Expr extent_of(const Expr& result, const Exprs& vars, const Exprs& shape) {
  Exprs used;
  std::vector<int64_t> extents;
  bool is_static = true;
  Facts facts;
  Bindings last;
  for (size_t d = 0; d < vars.size(); ++d) {
    facts.bind_range(vars[d], 0, shape[d]);
    if (!uses(result, vars[d])) continue;
    is_static &= as_int(shape[d]).has_value();
    used.push_back(vars[d]);
    extents.push_back(as_int(shape[d]).value_or(1));
    last[vars[d]] = shape[d] - 1;
  }
  if (is_static && product(extents) <= kMostEnumerated) {
    return extent_of(values_of(result, all_points(used, extents), product(extents)));
  }
  // With a run-time shape: each term is either confined, or largest at the last element.
  const Sum sum = facts.sum(result);
  Expr largest = sum.constant();
  for (const Term& term : sum.terms()) {
    const bool grows = term.atom->op == Op::Var || term.atom->op == Op::FloorDiv;
    const Range range = facts.range(term.atom * term.factor);
    largest = largest + (grows && term.factor > 0 ? substitute(term.atom, last) * term.factor : Expr(range.max));
  }
  return facts.simplify(largest + 1);
}

}  // namespace

TableRef tabulate_fragment(const Exprs& vars, const std::vector<int64_t>& shape, const Expr& thread, const Expr& slot,
                           const Expr& replica, int replicas) {
  Exprs all_vars = vars;
  std::vector<int64_t> all_extents = shape;
  all_vars.push_back(replica ? replica : make_var("replica"));
  all_extents.push_back(replicas);
  const int64_t count = product(all_extents);
  if (count < 1 || count > kMostEnumerated)
    throw KernelError({}, format("a fragment layout cannot have {} entries", count));
  const Points points = all_points(all_vars, all_extents);
  const Column threads = values_of(thread, points, count);
  if (extent_of(threads) > kMaxThreadsPerBlock) {
    throw KernelError({}, format("the layout names thread {}, but a block has at most {}", extent_of(threads) - 1,
                                 kMaxThreadsPerBlock));
  }
  Column slots(count), filled(extent_of(threads));
  if (slot) {
    slots = values_of(slot, points, count);
  } else {
    for (int64_t point = 0; point < count; ++point) slots[point] = filled[threads[point]]++;
  }
  if (extent_of(slots) > kMostEnumerated / extent_of(threads)) throw KernelError({}, "the layout has too many slots");

  Table table{{0, static_cast<int>(extent_of(threads))}, static_cast<int>(extent_of(slots))};
  table.cells.assign(static_cast<size_t>(table.team.count) * table.columns, Table::kHole);
  for (int64_t point = 0; point < count; ++point) {
    int32_t& cell = table.at(static_cast<int>(threads[point]), static_cast<int>(slots[point]));
    if (cell != Table::kHole && cell != point / replicas) {
      throw KernelError({},
                        format("the layout puts two elements in slot {} of thread {}", slots[point], threads[point]),
                        "give each element a thread and index of its own");
    }
    cell = static_cast<int32_t>(point / replicas);
  }
  return std::make_shared<const Table>(std::move(table));
}

IndexMap make_index_map(const Exprs& vars, const Exprs& shape, const Exprs& results) {
  Exprs extents;
  for (const Expr& result : results) extents.push_back(extent_of(result, vars, shape));
  const Expr size = product(extents);
  Exprs indices = results;
  if (!as_int(size) || size->type == kInt64) {
    for (Expr& index : indices) index = cast(kInt64, index);
  }
  return {vars, shape, linearize(indices, extents), size};
}

}  // namespace tw
