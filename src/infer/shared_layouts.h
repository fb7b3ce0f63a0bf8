// Laying out shared tiles.
#pragma once

#include "target/context.h"

namespace tw {

/// The standard swizzle of `width` bytes in `buffer`'s shape, as a layout of its storage.
IndexMap storage_swizzle(const Buffer& buffer, int width);

/// Gives `buffer`'s storage that layout, unless it has a layout.
void swizzle_if_free(Kernel& kernel, const Buffer& buffer, int width);

/// What a block could take beyond the shared buffers that it declares, were they all live at once.
int64_t spare_shared_bytes(const Kernel& kernel, const Context& context);

}  // namespace tw
