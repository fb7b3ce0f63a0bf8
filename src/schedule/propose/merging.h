// How many blocks of a kernel with no gemm become one.
#pragma once

#include "target/context.h"

namespace tw {

/// 0 to leave them.
int blocks_to_merge(const Kernel& kernel, const Context& context);

}  // namespace tw
