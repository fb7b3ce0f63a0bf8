// Kernels inside programs that XLA compiles, through its foreign function interface.
#pragma once

#include "runtime/staged.h"

namespace tw::runtime::xla {

/// Keeps one call, as staged for each device that may run it, for the life of the process: XLA does not say when a
/// program is gone. Returns the number that a custom call must have as its only attribute, an int64.
int64_t enrol(std::vector<StagedCall> on_each_device);

/// The XLA_FFI_Handler that runs enrolled calls on one kind of device. It never takes Python's lock.
void* handler(Device::Kind kind);

}  // namespace tw::runtime::xla
