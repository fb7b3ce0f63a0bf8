// What cannot be proved about a call is assumed, and checked at each launch.
#pragma once

#include "ir/function.h"
#include "target/options.h"
#include "target/target.h"

namespace tw {

/// Narrows each parameter's access, and states the assumptions that the options allow and the kernels can use.
void make_assumptions(Function& function, const Target& target, const Options& options);

}  // namespace tw
