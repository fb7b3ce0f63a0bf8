// Laying out shared tiles.
#pragma once

#include "ir/function.h"

namespace tw {

/// Gives `buffer`'s storage the standard swizzle of `width` bytes in `buffer`'s shape, unless it has a layout.
void swizzle_if_free(Kernel& kernel, const Buffer& buffer, int width);

}  // namespace tw
