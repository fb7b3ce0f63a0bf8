// The two ways in which a few elements of a tensor are read ahead of the work that follows a gemm.
#pragma once

#include "schedule/analysis/kernel_facts.h"

namespace tw {

using TensorFilter = Callback<bool(const Buffer&)>;

/// A tile or a fragment that now stands for some reads of a tensor.
struct Prefetched {
  Buffer tensor;
  Buffer copy;
};

/// Of the tensors that are `wanted`: each read in or after a pipelined loop with a gemm, whose elements lie in a small
/// box that TMA can copy. Where the box starts may depend on the thread, so only a producer may be left to load it.
std::vector<Prefetched> prefetch_boxes(Kernel& kernel, const Context& context, const KernelFacts& facts,
                                       TensorFilter wanted);

/// Likewise each read after a wgmma in a pipelined loop, of which a thread needs only a few elements.
std::vector<Prefetched> prefetch_registers(Kernel& kernel, const Context& context, const KernelFacts& facts,
                                           TensorFilter wanted);

}  // namespace tw
