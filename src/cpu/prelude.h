// The C functions that generated kernels call. Every name here starts with `tw_`.
#pragma once

#include <string>

#include "ir/type.h"

namespace tw::cpu {

/// How a scalar is held. Floats narrower than 32 bits are held as their bits, and 4-bit values in a byte each.
std::string c_type(Type type);

/// The version of `function` for `type`, such as `tw_floor_div_i32`.
std::string helper_name(std::string_view function, Type type);

/// The definitions that `source` needs and no others, each after those that it needs itself.
std::string prelude_for(std::string_view source);

}  // namespace tw::cpu
