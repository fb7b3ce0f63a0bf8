// What a kernel's tiles take of an SM.
#pragma once

#include "ir/function.h"

namespace tw {

/// Registers that addresses, counters and temporaries need beside the tiles.
inline constexpr int kWorkingRegisters = 32;
/// A grid no larger than this may be resident all at once.
inline constexpr int kMostSms = 132;

/// The most registers that a thread's fragments and local arrays take at any one point of `body`. A fragment that has
/// no layout yet counts as spread evenly.
int live_registers(const Stmt& body, const Kernel& kernel);
/// The same for the kernel's body, were `replacement` to stand for `original` in it.
int live_registers_with(const Stmt& original, const Stmt& replacement, const Kernel& kernel);

/// Is `buffer` our own scratch, which found no room in shared memory and lies in global memory?
bool has_spilled(const Buffer& buffer, const Kernel& kernel);

/// The bytes that a shared buffer takes.
int64_t shared_bytes(const Buffer& buffer, const Kernel& kernel);

}  // namespace tw
