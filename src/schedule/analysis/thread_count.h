// When the number of a block's threads, and who does what, are the compiler's to choose.
#pragma once

#include "target/context.h"

namespace tw {

/// What shows how many threads a block has, or which of them does what. Empty if nothing does.
std::string why_threads_show(const Kernel& kernel, const Context& context);

}  // namespace tw
