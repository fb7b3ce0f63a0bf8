#include "layout/reduction.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "ir/number.h"
#include "layout/fit.h"
#include "layout/indices.h"
#include "layout/tables.h"

namespace tw {
namespace {

bool same_row(const Table& table, int a, int b) {
  for (int column = 0; column < table.columns; ++column) {
    if (table.at(a, column) != table.at(b, column)) return false;
  }
  return true;
}

/// Drops the repeated columns of `lines`, and notes where each went.
void keep_distinct_columns(const Table& lines, ReductionPlan& plan) {
  std::vector<int> kept;
  for (int column = 0; column < lines.columns; ++column) {
    const auto twin = std::find_if(kept.begin(), kept.end(), [&](int other) {
      int row = 0;
      while (row < lines.team.count && lines.at(row, other) == lines.at(row, column)) ++row;
      return row == lines.team.count;
    });
    plan.result_column.push_back(twin - kept.begin());
    if (twin == kept.end()) kept.push_back(column);
  }
  plan.result = tabulate(lines.team, static_cast<int>(kept.size()),
                         [&](int row, int column) { return lines.at(row, kept[column]); });
}

/// Each element must belong to one part, and each butterfly hold all that its part has of a line, once.
bool counts_each_term_once(const ReductionPlan& plan, const Table& source, int64_t elements, int64_t lines) {
  int butterfly = 0;
  for (const int flip : plan.flips) butterfly |= flip;
  std::vector<int64_t> part_of(elements, -1);
  std::vector<int> terms_in_part(lines * plan.parts), seen_by(elements, -1), present(lines * plan.parts);
  Table terms_held{source.team, plan.result.columns, std::vector<int32_t>(plan.result.cells.size())};
  for (int leader = 0; leader < source.team.count; ++leader) {
    if ((leader & butterfly) != 0) continue;
    for (int row = leader; row <= (leader | butterfly); ++row) {
      for (int column = 0; (row & ~butterfly) == leader && column < source.columns; ++column) {
        const int32_t element = source.at(row, column);
        if (element == Table::kHole) continue;
        const auto result = static_cast<int>(plan.result_column[column]);
        if (std::exchange(seen_by[element], leader) == leader) return false;
        if (part_of[element] < 0) ++terms_in_part[int64_t{plan.result.at(row, result)} * plan.parts + plan.part[row]];
        if (part_of[element] >= 0 && part_of[element] != plan.part[row]) return false;
        part_of[element] = plan.part[row];
        ++terms_held.at(leader, result);
      }
    }
  }
  for (int row = 0; row < source.team.count; ++row) {
    for (int column = 0; column < plan.result.columns; ++column) {
      const int64_t line = plan.result.at(row, column), slot = line * plan.parts + plan.part[row];
      if (line == Table::kHole) continue;
      if (terms_held.at(row & ~butterfly, column) != terms_in_part[slot]) return false;
      present[slot] = 1;
    }
  }
  return std::count(part_of.begin(), part_of.end(), -1) == 0 && std::count(present.begin(), present.end(), 0) == 0;
}

}  // namespace

std::optional<ReductionPlan> plan_reduction(const Table& source, const std::vector<int64_t>& shape, int axis) {
  // The formula carries on through the padding, so a lane with only holes still has a line, and joins the butterfly.
  const Expr row = make_var("row"), column = make_var("column");
  Exprs kept = fit_table(source, shape, row, column).indices;
  const Expr position = std::exchange(kept[axis], 0);
  std::vector<int64_t> kept_shape = shape;
  kept_shape[axis] = 1;
  Expr inside = make_bool(true);
  for (size_t d = 0; d < kept.size(); ++d) inside = inside && le(0, kept[d]) && lt(kept[d], kept_shape[d]);
  const int threads = source.team.count;
  const std::optional<Column> lines =
      evaluate(select(inside, linearize(kept, as_exprs(kept_shape)), Table::kHole),
               all_points({row, column}, {threads, source.columns}), source.cells.size());
  std::optional<Column> first_term = evaluate(position, all_points({row, column}, {threads, 1}), threads);
  if (!lines || !first_term) return std::nullopt;

  ReductionPlan plan;
  keep_distinct_columns({source.team, source.columns, {lines->begin(), lines->end()}}, plan);
  const bool whole_warps = source.team.first % kWarpSize == 0 && (threads % kWarpSize == 0 || threads < kWarpSize);
  for (int flip = 1; whole_warps && flip < kWarpSize && threads % (2 * flip) == 0; flip *= 2) {
    int t = 0;
    while (t < threads && (*first_term)[t] != (*first_term)[t ^ flip] && same_row(plan.result, t, t ^ flip)) ++t;
    if (t < threads) continue;
    plan.flips.push_back(flip);
    for (t = 0; t < threads; ++t) (*first_term)[t] = std::min((*first_term)[t], (*first_term)[t ^ flip]);
  }
  Column distinct = *first_term;
  std::sort(distinct.begin(), distinct.end());
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  for (const int64_t term : *first_term)
    plan.part.push_back(std::lower_bound(distinct.begin(), distinct.end(), term) - distinct.begin());
  plan.parts = static_cast<int>(distinct.size());
  if (!counts_each_term_once(plan, source, product(shape), product(kept_shape))) return std::nullopt;
  return plan;
}

Table line_by_line(Team team, const std::vector<int64_t>& shape, int axis) {
  const int64_t length = shape[axis], lines = product(shape) / length;
  const int64_t stride = product(std::vector(shape.begin() + axis + 1, shape.end()));
  const int64_t lanes = std::gcd(length, std::gcd(team.count, kWarpSize));
  const int64_t groups = team.count / lanes, terms = length / lanes;
  return tabulate(team, static_cast<int>(ceil_div(lines, groups) * terms), [&](int row, int column) {
    const int64_t line = (column / terms * groups + row / lanes) % lines, term = column % terms * lanes + row % lanes;
    return (line / stride * length + term) * stride + line % stride;
  });
}

}  // namespace tw
