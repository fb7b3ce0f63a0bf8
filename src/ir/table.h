// Which thread holds what.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace tw {

inline constexpr int kWarpSize = 32, kWarpGroupSize = 128, kMaxThreadsPerBlock = 1024;

/// The contiguous threads of a block that run a collective operation together.
struct Team {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
  bool contains(const Team& other) const { return first <= other.first && other.end() <= end(); }
  bool overlaps(const Team& other) const { return first < other.end() && other.first < end(); }
  bool is_made_of(int group_size) const { return first % group_size == 0 && count % group_size == 0; }
  bool operator==(const Team&) const = default;
};

/// A row per thread and a column per register. A cell holds a row-major index, or a hole: of an element if the table
/// lays out a fragment, of an iteration if it deals out a parallel loop. Repeats are replication; holes are padding.
///
/// A 2x3 tile with a row to each pair of threads:      thread 0: 0 2     thread 2: 3 5
///                                                     thread 1: 1 .     thread 3: 4 .
struct Table {
  static constexpr int32_t kHole = -1;

  Team team;
  int columns = 0;
  std::vector<int32_t> cells;

  /// `row` counts from the team's first thread.
  int32_t at(int row, int column) const { return cells[static_cast<size_t>(row) * columns + column]; }
  int32_t& at(int row, int column) { return cells[static_cast<size_t>(row) * columns + column]; }
  bool operator==(const Table&) const = default;
};
using TableRef = std::shared_ptr<const Table>;

}  // namespace tw
