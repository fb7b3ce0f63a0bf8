// Looking at a kernel between passes, as the environment asks.
#pragma once

#include "schedule/schedule.h"
#include "target/context.h"

namespace tw {

/// TILEWRIGHT_PRINT_AFTER names passes, or is `all`. After each, the kernel goes to stderr as a function of its own,
/// which `run_passes` can take up. `schedule` is null before one is tried.
void print_if_asked(std::string_view pass, const Kernel& kernel, const Context& context, const Schedule* schedule);

/// With TILEWRIGHT_VERIFY=1, throws InternalError unless the kernel is legal tile IR, and its text parses back to it.
void verify_if_asked(std::string_view pass, const Kernel& kernel, const Context& context);

}  // namespace tw
