// The checks that every call passes before anything is launched.
#pragma once

#include "runtime/plan.h"

namespace tw::runtime {

/// Checks the inputs against their declarations and solves for the symbols. Outputs and scratch are left unbound.
/// Throws a CallError that names the argument at fault. Nothing is converted or copied.
Frame bind_inputs(const Plan& plan, std::span<const Argument> inputs);

/// Are two of its elements surely at one address, as in a broadcast or a sliding window?
bool overlaps_itself(const Tensor& tensor);

}  // namespace tw::runtime
