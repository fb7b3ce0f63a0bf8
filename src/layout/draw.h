// A fragment's layout, for people: as formulas, and as a picture.
#pragma once

#include <string>
#include <string_view>

#include "ir/table.h"

namespace tw {

/// The lines that TL_LAYOUT_VISUALIZATION_ENABLE prints: thread and slot as formulas in the indices and the replica.
std::string describe_layout(std::string_view name, const std::vector<int64_t>& shape, const Table& table);

/// An SVG document with a cell for each element. The last dimension runs across, and all the others down.
std::string draw_layout(std::string_view name, const std::vector<int64_t>& shape, const Table& table);

/// Likewise for a tile in memory, whose elements lie at `offsets`.
std::string draw_offsets(std::string_view name, const std::vector<int64_t>& shape, const std::vector<int64_t>& offsets);

}  // namespace tw
