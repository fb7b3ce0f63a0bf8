// Passes that decide when things happen, by writing the tile IR that an expert would.
#pragma once

#include "target/context.h"

namespace tw {

/// Loads run ahead through rings, products are awaited at their first use, outputs leave by TMA, and blocks are
/// reordered or made persistent. Each step is skipped, and the report says why, where its conditions are not proved.
/// Fragment layouts never change. Afterwards no loop is Pipelined.
void schedule(Kernel& kernel, const Context& context);

}  // namespace tw
