// When the number of a block's threads is the compiler's to choose, and what it chooses.
#pragma once

#include "target/context.h"

namespace tw {

/// The kernel's products, if wgmma can make them all and nothing shows how many threads a block has, or which of them
/// does what. Otherwise none.
std::vector<Gemm> products_with_hidden_threads(const Kernel& kernel, const Context& context);

/// Two warpgroups if each product has rows for both, so that one's other work hides behind the other's products.
int threads_for(const std::vector<Gemm>& products, const Kernel& kernel);

}  // namespace tw
