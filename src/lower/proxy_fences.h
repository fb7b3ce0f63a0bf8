// The second half of place_barriers.
#pragma once

#include "lower/outline.h"

namespace tw {

/// A thread that has written shared memory which TMA or wgmma also uses runs a proxy fence before it next synchronises.
/// So does one that has read what TMA will overwrite: an mbarrier arrival can overtake a load that is still queued.
Stmt with_proxy_fences(const Kernel& kernel, const Body& root);

}  // namespace tw
