// The float functions behind Op::Math.
#pragma once

#include <span>
#include <string_view>

namespace tw {

struct MathFunction {
  std::string_view name;  ///< C's name for the double version, where C has one.
  int operands;
  double (*evaluate)(double, double);  ///< The exact value, as nearly as a double holds it.
  bool approximate = false;            ///< The hardware's quick version of `name` without its "fast_".
};

std::span<const MathFunction> math_functions();
const MathFunction* find_math_function(std::string_view name);

}  // namespace tw
