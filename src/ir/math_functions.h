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

  /// One operation, rounded towards zero, up or down, as in "add_rz", "fma_ru" or "sqrt_rd". It has no `evaluate`.
  bool is_directed() const { return evaluate == nullptr; }
};

std::span<const MathFunction> math_functions();
const MathFunction* find_math_function(std::string_view name);

/// The value of a directed function, in float or double.
template <class Real>
Real evaluate_directed(const MathFunction& function, Real x, Real y, Real z);

}  // namespace tw
