// Running several small blocks as one.
#pragma once

#include "target/context.h"

namespace tw {

/// Why blocks along the grid's first axis cannot be merged. Empty if they can.
std::string why_not_merged(const Kernel& kernel, const Context& context);

}  // namespace tw
