// The second half of place_barriers.
#pragma once

#include "target/context.h"

namespace tw {

/// A thread that has written shared memory which TMA or wgmma also uses runs a proxy fence before it next synchronises.
void place_proxy_fences(Kernel& kernel, const Context& context);

}  // namespace tw
