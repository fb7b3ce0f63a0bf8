#include "layout/tables.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "ir/number.h"
#include "layout/fit.h"
#include "layout/indices.h"

namespace tw {
namespace {

/// A hole, for a thread outside the table's team.
int32_t held_by(const Table& table, int thread, int column) {
  const int row = thread - table.team.first;
  return row >= 0 && row < table.team.count ? table.at(row, column) : Table::kHole;
}

/// Do the columns agree in some thread, and disagree in none?
bool repeats(const std::vector<int32_t>& a, const std::vector<int32_t>& b) {
  bool agree = false;
  for (size_t row = 0; row < a.size(); ++row) {
    if (a[row] == Table::kHole || b[row] == Table::kHole) continue;
    if (a[row] != b[row]) return false;
    agree = true;
  }
  return agree;
}

struct ThreadGrid {
  std::vector<int64_t> threads;
  double cost;
};

/// How many threads to put along each of `extents`, which run fastest first, from `axis` on.
ThreadGrid best_grid(const std::vector<int64_t>& extents, size_t axis, int64_t threads) {
  if (axis + 1 == extents.size()) return {{threads}, static_cast<double>(ceil_div(extents[axis], threads))};
  ThreadGrid best{{}, std::numeric_limits<double>::infinity()};
  for (int64_t along = threads; along >= 1; --along) {
    if (threads % along != 0 || along >= 2 * extents[axis]) continue;
    ThreadGrid grid = best_grid(extents, axis + 1, threads / along);
    grid.threads.insert(grid.threads.begin(), along);
    grid.cost *= static_cast<double>(ceil_div(extents[axis], along));
    if (axis == 0) {
      // Registers matter most. Then: whole cache lines, rows that shuffles can reduce, and rows within one warp.
      constexpr int64_t kVectorsPerLine = 8;
      if (along < std::min(extents[0], kVectorsPerLine)) grid.cost *= 1 + 1.0 / static_cast<double>(along);
      if (!std::has_single_bit(static_cast<uint64_t>(along))) grid.cost *= 1.05;
      if (along > kWarpSize) grid.cost *= 1 + 1e-5 * static_cast<double>(along);
    }
    if (grid.cost < best.cost) best = std::move(grid);
  }
  return best;
}

}  // namespace

Team hull(const Team& a, const Team& b) {
  const int first = std::min(a.first, b.first);
  return {first, std::max(a.end(), b.end()) - first};
}

TableRef share(Table table) { return std::make_shared<const Table>(std::move(table)); }

Table tabulate(Team team, int columns, Callback<int64_t(int, int)> cell) {
  Table table{team, columns};
  table.cells.reserve(static_cast<size_t>(team.count) * columns);
  for (int row = 0; row < team.count; ++row) {
    for (int column = 0; column < columns; ++column) table.cells.push_back(static_cast<int32_t>(cell(row, column)));
  }
  return table;
}

Table replicated(Team team, int64_t elements) {
  return tabulate(team, static_cast<int>(elements), [](int, int column) { return column; });
}

bool is_replicated_in_order(const Table& table, int64_t elements) {
  return table.columns == elements && table == replicated(table.team, elements);
}

std::vector<std::vector<Holder>> holders_of(const Table& table, int64_t elements) {
  std::vector<std::vector<Holder>> holders(elements);
  for (int row = 0; row < table.team.count; ++row) {
    for (int column = 0; column < table.columns; ++column) {
      const int32_t element = table.at(row, column);
      if (element == Table::kHole) continue;
      TW_CHECK(element >= 0 && element < elements);
      holders[element].push_back({table.team.first + row, column});
    }
  }
  return holders;
}

std::vector<int> count_holders(const Table& table, int64_t elements, Team team) {
  std::vector<int> holders(elements);
  for (int thread = std::max(team.first, table.team.first); thread < std::min(team.end(), table.team.end()); ++thread) {
    for (int column = 0; column < table.columns; ++column) {
      const int32_t cell = table.at(thread - table.team.first, column);
      if (cell != Table::kHole) ++holders[cell];
    }
  }
  return holders;
}

bool covers(const Table& table, int64_t elements) {
  const std::vector<int> holders = count_holders(table, elements, table.team);
  return std::find(holders.begin(), holders.end(), 0) == holders.end();
}

Column replica_ranks(const Table& table) {
  std::vector<int> seen(*std::max_element(table.cells.begin(), table.cells.end()) + 1);
  Column ranks;
  ranks.reserve(table.cells.size());
  for (const int32_t cell : table.cells) ranks.push_back(cell == Table::kHole ? kAnyValue : seen[cell]++);
  return ranks;
}

bool has_replicas(const Table& table) {
  const Column ranks = replica_ranks(table);
  return std::find(ranks.begin(), ranks.end(), 1) != ranks.end();
}

Table without_replicas(Table table) {
  const Column ranks = replica_ranks(table);
  for (size_t cell = 0; cell < ranks.size(); ++cell) {
    if (ranks[cell] != 0) table.cells[cell] = Table::kHole;
  }
  return compacted(table);
}

Table compacted(const Table& table) {
  std::vector<bool> used(table.columns);
  int first = table.team.end(), last = table.team.first;
  for (int row = 0; row < table.team.count; ++row) {
    for (int column = 0; column < table.columns; ++column) {
      if (table.at(row, column) == Table::kHole) continue;
      used[column] = true;
      first = std::min(first, table.team.first + row);
      last = table.team.first + row;
    }
  }
  std::vector<int> kept;
  for (int column = 0; column < table.columns; ++column) {
    if (used[column]) kept.push_back(column);
  }
  if (kept.empty()) return {table.team};
  first = std::max(table.team.first, first / kWarpSize * kWarpSize);
  const int end = std::min(table.team.end(), (last / kWarpSize + 1) * kWarpSize);
  return tabulate({first, end - first}, static_cast<int>(kept.size()),
                  [&](int row, int column) { return held_by(table, first + row, kept[column]); });
}

Table in_row_major_order(const Table& table) {
  std::vector<std::pair<int32_t, int>> order;
  for (int column = 0; column < table.columns; ++column) {
    int row = 0;
    while (row + 1 < table.team.count && table.at(row, column) == Table::kHole) ++row;
    order.emplace_back(table.at(row, column), column);
  }
  std::sort(order.begin(), order.end());
  return tabulate(table.team, table.columns, [&](int row, int column) { return table.at(row, order[column].second); });
}

std::optional<Table> merge_columns(const Table& table, const Table& more, int most_columns) {
  const Team team = table.columns > 0 ? hull(table.team, more.team) : more.team;
  std::vector<std::vector<int32_t>> columns;
  std::vector<int32_t> column(team.count);
  for (const Table* source : {&table, &more}) {
    for (int index = 0; index < source->columns; ++index) {
      for (int row = 0; row < team.count; ++row) column[row] = held_by(*source, team.first + row, index);
      const auto twin =
          std::find_if(columns.begin(), columns.end(), [&](const auto& other) { return repeats(other, column); });
      // A thread that held one element in two registers would write only one of them.
      for (const std::vector<int32_t>& other : columns) {
        for (int row = 0; row < team.count; ++row) column[row] = column[row] == other[row] ? Table::kHole : column[row];
      }
      if (twin != columns.end()) {
        std::transform(twin->begin(), twin->end(), column.begin(), twin->begin(),
                       [](int32_t a, int32_t b) { return std::max(a, b); });
      } else if (*std::max_element(column.begin(), column.end()) != Table::kHole) {
        columns.push_back(column);
      }
      if (std::ssize(columns) > most_columns) return std::nullopt;
    }
  }
  return compacted(
      tabulate(team, static_cast<int>(columns.size()), [&](int row, int index) { return columns[index][row]; }));
}

Table deal(Team team, const std::vector<int64_t>& shape, size_t fast_axis, int vector) {
  const int64_t elements = product(shape);
  if (elements == 1) return replicated(team, 1);
  const bool one_row = shape[fast_axis] == elements;
  while (vector > 1 && (elements < int64_t{team.count} * vector || (!one_row && shape[fast_axis] % vector != 0)))
    vector /= 2;

  std::vector<size_t> axes = {fast_axis};
  for (size_t d = shape.size(); d-- > 0;) {
    if (d != fast_axis && shape[d] > 1) axes.push_back(d);
  }
  std::vector<int64_t> extents, strides(shape.size(), 1), repeats;
  for (const size_t axis : axes) extents.push_back(ceil_div(shape[axis], axis == fast_axis ? vector : 1));
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1}, std::multiplies<>());
  const std::vector<int64_t> threads = best_grid(extents, 0, team.count).threads;
  for (size_t i = 0; i < axes.size(); ++i) repeats.push_back(ceil_div(extents[i], threads[i]));

  return compacted(tabulate(team, static_cast<int>(product(repeats)) * vector, [&](int row, int column) -> int64_t {
    int64_t element = 0, thread = row, repeat = column / vector;
    for (size_t i = 0; i < axes.size(); thread /= threads[i], repeat /= repeats[i], ++i) {
      int64_t index = repeat % repeats[i] * threads[i] + thread % threads[i];
      if (i == 0) index = index * vector + column % vector;
      if (index >= shape[axes[i]]) return Table::kHole;
      element += index * strides[axes[i]];
    }
    return element;
  }));
}

}  // namespace tw
