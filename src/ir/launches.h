// The order in which a function's kernels are launched.
#pragma once

#include "ir/function.h"
#include "ir/visit.h"

namespace tw {

/// Goes through the kernels once, as they are written. `on_loop` is given each host loop, and a way to go through its
/// body, which it may take any number of times.
void walk_launches(const Function& function, Callback<void(const HostLoop&, Callback<void()>)> on_loop,
                   Callback<void(size_t)> on_kernel);

/// Runs the host loops: `bind` gives a loop's variable its next value, and `launch` is given each kernel's position.
void run_launches(const Function& function, Callback<int64_t(const Expr&)> value_of,
                  Callback<void(const Expr&, int64_t)> bind, Callback<void(size_t)> launch);

}  // namespace tw
