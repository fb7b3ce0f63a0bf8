// What the author's own CUDA may see of the hardware.
#pragma once

#include "ir/function.h"

namespace tw {

/// Why an extern call in `kernel` may read a block's hardware indices, or meet other threads. Empty if none may.
std::string why_opaque(const Kernel& kernel);

}  // namespace tw
