// Thread IR as CUDA C++. The emitter decides nothing: it prints what lowering made.
#pragma once

#include <string>

#include "ir/function.h"
#include "target/options.h"
#include "target/target.h"

namespace tw::cuda {

/// One translation unit for NVRTC or nvcc, with an `extern "C"` entry point for each kernel, called `Kernel::name`.
/// Each of those names must be a distinct C identifier.
std::string emit(const Function& lowered, const Target& target, const Options& options = {});

}  // namespace tw::cuda
