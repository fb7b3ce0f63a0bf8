// The one fallback of layout inference: a use that does not find its elements goes through a copy in shared memory.
#pragma once

#include "target/context.h"

namespace tw {

/// Makes the kernel's statements agree with the fragments' tables, which it never changes. Each Parallel loop that
/// touches a fragment comes with the table that inference would like it to have.
void exchange_where_needed(Kernel& kernel, const Context& context);

/// Scratch that barrier placement always protects. The caller declares it.
Buffer shared_scratch(Kernel& kernel, std::string name, Type type, Exprs shape, SourceLoc loc);

}  // namespace tw
