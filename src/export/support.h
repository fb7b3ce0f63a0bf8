#pragma once

#include <string_view>

namespace tw::exporting {

/// The C that every exported source starts with. All that it declares is static, and named `tw_...` or `TW_...`.
extern const std::string_view kSupport;

}  // namespace tw::exporting
