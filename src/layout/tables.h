// Making tables, and reading their properties off them.
#pragma once

#include "ir/evaluate.h"
#include "ir/table.h"

namespace tw {

/// The narrowest team that holds both.
Team hull(const Team& a, const Team& b);

TableRef share(Table table);
/// `cell` gives each cell from its row and column.
Table tabulate(Team team, int columns, Callback<int64_t(int, int)> cell);

/// Every thread holds all `elements`, in order.
Table replicated(Team team, int64_t elements);
bool is_replicated_in_order(const Table& table, int64_t elements);

/// One copy of an element.
struct Holder {
  int thread;  ///< In the block.
  int slot;
};

/// The table turned inside out: for each element, in row-major order, its copies by thread and then by slot.
std::vector<std::vector<Holder>> holders_of(const Table& table, int64_t elements);

/// How many threads of `team` hold each of the `elements`.
std::vector<int> count_holders(const Table& table, int64_t elements, Team team);
bool covers(const Table& table, int64_t elements);
/// For each cell, how many earlier cells repeat it; kAnyValue at a hole.
Column replica_ranks(const Table& table);
bool has_replicas(const Table& table);
/// Each value stays only in its first cell.
Table without_replicas(Table table);

/// Without the columns, and the leading and trailing warps, that hold nothing.
Table compacted(const Table& table);
/// The columns sorted by their first elements, so that neighbours in a row lie in neighbouring registers.
Table in_row_major_order(const Table& table);
/// The columns of `table` and then those of `more`, with repeats merged; empty if over `most_columns` remain.
std::optional<Table> merge_columns(const Table& table, const Table& more, int most_columns);

/// Deals a tile to a team in vectors of up to `vector` elements along `fast_axis`. Each axis is padded rather than
/// wrapped, so that every reduction of the tile is regular.
Table deal(Team team, const std::vector<int64_t>& shape, size_t fast_axis, int vector);

}  // namespace tw
