// The `c` target: C source, straight from traced tile IR. A block is one thread of the CPU, and a fragment an array.
#pragma once

#include "ir/function.h"
#include "target/options.h"

namespace tw::cpu {

/// Each kernel is an exported function of this type, whose symbol is its name in the plan: `<function>_kernel`, then
/// `<function>_kernel_1` and so on. It runs the blocks from `first` up to `last`, counted with x fastest, and may be
/// called from many threads at once for different blocks. If the plan calls it `cooperative`, its blocks may depend
/// on one another: they are then counted with z fastest, and must run in order.
///
/// `args` holds the base address of each of the kernel's `buffer_args`, then the address of each of its `scalar_args`,
/// stored in its own type. `workspace` is the calling thread's own: `shared_bytes` long, on 64 bytes, with any
/// contents. The result is null, or the message of an assertion that failed, which lasts as long as the library.
using Entry = const char* (*)(void* const* args, const int64_t* grid, int64_t first, int64_t last, void* workspace);
inline constexpr size_t kWorkspaceAlignment = 64;

/// What the source needs of GCC or Clang, besides linking with -lm. It also gains from -march=native.
/// The first names the language, and the rest steer the optimiser.
inline constexpr std::array<std::string_view, 7> kCompilerFlags = {
    "-std=gnu11",        "-O3", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno",
    "-fno-trapping-math"};

struct Program {
  Function plan;  ///< With each kernel's name, arguments and `shared_bytes`, and each parameter's access.
  std::string source;
};

/// Assumes nothing about alignment or overlap. Throws KernelError for a program that needs a GPU's threads.
Program emit(const Function& function, const Options& options = {});

}  // namespace tw::cpu
