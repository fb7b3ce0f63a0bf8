// Operations on the scalars that C++ itself has, and conversions between all scalars.
#pragma once

#include "cuda/code.h"
#include "ir/op.h"

namespace tw::cuda {

/// Cuts an `int` or wider value down to an integer or bool type.
Code wrap(Type type, const Code& value);
/// As the language converts.
Code convert(Type type, const Code& value);

/// An arithmetic operation or comparison, or the Math function `function`. Narrow floats are computed in float32.
Code on_scalars(Op op, Type result, const Codes& operands, std::string_view function = {});

/// PTX's name of a number type: "f16", "bf16x2", "s32", "e4m3".
std::string ptx_name(Type type);

}  // namespace tw::cuda
