// What a finished call has left unwritten.
#pragma once

#include "sim/global_memory.h"

namespace tw::sim {

/// Doubts each output that nothing wrote and, if the options ask, faults each that has an element left over.
void check_outputs(const Function& function, const Arguments& arguments, const Options& options,
                   const GlobalMemory& memory);

}  // namespace tw::sim
