// The device's printf.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace tw::sim {

using Printed = std::variant<int64_t, double, std::string>;

/// Each value is printed by its own kind, so a pattern that does not match them cannot crash.
std::string print_formatted(std::string_view pattern, const std::vector<Printed>& values);

}  // namespace tw::sim
