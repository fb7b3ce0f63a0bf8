// Are two programs the same function? Both are run on the same inputs, as their plain reading, in exact arithmetic.
#pragma once

#include <functional>

#include "ir/function.h"

namespace tw::equivalence {

/// A tensor in host memory, with elements of its parameter's type.
struct Tensor {
  const void* data = nullptr;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  ///< In elements.
};

/// A traced program, and what is given of its arguments. Any other tensor of floats or narrow integers is drawn at
/// random, alike for the same position among the inputs.
struct Call {
  Function function;
  std::vector<int> outputs;               ///< The parameters that a call allocates.
  std::map<std::string, Tensor> tensors;  ///< By name.
  std::map<std::string, double> scalars;  ///< Parameters and symbols, by name.
};

struct Verdict {
  enum class Kind : uint8_t { Same, Different, CannotTell };
  Kind kind = Kind::Same;
  std::string reason;
  SourceLoc loc;
};

/// Compares all that the two write, but for what one kernel only hands to the next. Throws KernelError if their
/// parameters do not match, or if an argument is missing or wrong. `poll` is called now and then, and may throw.
Verdict compare(const Call& a, const Call& b, uint64_t seed, const std::function<void()>& poll);

}  // namespace tw::equivalence
