// The threads that run the `c` target's blocks.
#pragma once

#include <cstdint>

#include "ir/visit.h"

namespace tw::runtime {

/// Those that this process may run on.
int usable_cores();

/// Calls `body(first, last)` on ranges that together cover 0 up to `count`, on every core that the process may use, and
/// returns when all are done. `body` must not throw. Safe from many threads at once, and in a forked child.
void parallel_ranges(int64_t count, Callback<void(int64_t first, int64_t last)> body);

}  // namespace tw::runtime
