// The most blocks that a launch can have along each axis, on every GPU.
#pragma once

#include <array>
#include <cstdint>

namespace tw {

inline constexpr std::array<int64_t, 3> kMaxGrid = {INT32_MAX, 65535, 65535};

}  // namespace tw
