#include "ir/math_functions.h"

#include <array>
#include <cfenv>
#include <cmath>

namespace tw {
namespace {

constexpr auto kFunctions = std::to_array<MathFunction>({
    {"exp", 1, [](double x, double) { return std::exp(x); }},
    {"exp2", 1, [](double x, double) { return std::exp2(x); }},
    {"expm1", 1, [](double x, double) { return std::expm1(x); }},
    {"log", 1, [](double x, double) { return std::log(x); }},
    {"log2", 1, [](double x, double) { return std::log2(x); }},
    {"log10", 1, [](double x, double) { return std::log10(x); }},
    {"log1p", 1, [](double x, double) { return std::log1p(x); }},
    {"sqrt", 1, [](double x, double) { return std::sqrt(x); }},
    {"sin", 1, [](double x, double) { return std::sin(x); }},
    {"cos", 1, [](double x, double) { return std::cos(x); }},
    {"tan", 1, [](double x, double) { return std::tan(x); }},
    {"asin", 1, [](double x, double) { return std::asin(x); }},
    {"acos", 1, [](double x, double) { return std::acos(x); }},
    {"atan", 1, [](double x, double) { return std::atan(x); }},
    {"sinh", 1, [](double x, double) { return std::sinh(x); }},
    {"cosh", 1, [](double x, double) { return std::cosh(x); }},
    {"tanh", 1, [](double x, double) { return std::tanh(x); }},
    {"asinh", 1, [](double x, double) { return std::asinh(x); }},
    {"acosh", 1, [](double x, double) { return std::acosh(x); }},
    {"atanh", 1, [](double x, double) { return std::atanh(x); }},
    {"erf", 1, [](double x, double) { return std::erf(x); }},
    {"floor", 1, [](double x, double) { return std::floor(x); }},
    {"ceil", 1, [](double x, double) { return std::ceil(x); }},
    {"trunc", 1, [](double x, double) { return std::trunc(x); }},
    {"round", 1, [](double x, double) { return std::round(x); }},
    {"nearbyint", 1, [](double x, double) { return std::nearbyint(x); }},
    {"exp10", 1, [](double x, double) { return std::pow(10.0, x); }},
    {"rsqrt", 1, [](double x, double) { return 1 / std::sqrt(x); }},
    {"pow", 2, [](double x, double y) { return std::pow(x, y); }},
    {"fmod", 2, [](double x, double y) { return std::fmod(x, y); }},
    {"ldexp", 2, [](double x, double y) { return std::ldexp(x, static_cast<int>(y)); }},
    {"copysign", 2, [](double x, double y) { return std::copysign(x, y); }},
    {"atan2", 2, [](double x, double y) { return std::atan2(x, y); }},
    // IEEE 754's, which keep a NaN.
    {"minimum", 2, [](double x, double y) { return std::isnan(y) || y < x || (y == x && std::signbit(y)) ? y : x; }},
    {"maximum", 2, [](double x, double y) { return std::isnan(y) || y > x || (y == x && std::signbit(x)) ? y : x; }},
    // Rounded to nearest, each on its own: never fused, nor approximated under fast math.
    {"add_rn", 2, [](double x, double y) { return x + y; }},
    {"mul_rn", 2, [](double x, double y) { return x * y; }},
    {"div_rn", 2, [](double x, double y) { return x / y; }},
    {"sqrt_rn", 1, [](double x, double) { return std::sqrt(x); }},
    {"rsqrt_rn", 1, [](double x, double) { return 1 / std::sqrt(x); }},
    {"add_rz", 2},
    {"add_ru", 2},
    {"add_rd", 2},
    {"mul_rz", 2},
    {"mul_ru", 2},
    {"mul_rd", 2},
    {"div_rz", 2},
    {"div_ru", 2},
    {"div_rd", 2},
    {"sqrt_rz", 1},
    {"sqrt_ru", 1},
    {"sqrt_rd", 1},
    {"fma_rz", 3},
    {"fma_ru", 3},
    {"fma_rd", 3},
    {"hypot", 2, [](double x, double y) { return std::hypot(x, y); }},
    {"fast_exp", 1, [](double x, double) { return std::exp(x); }, true},
    {"fast_log", 1, [](double x, double) { return std::log(x); }, true},
    {"fast_log2", 1, [](double x, double) { return std::log2(x); }, true},
    {"fast_log10", 1, [](double x, double) { return std::log10(x); }, true},
    {"fast_sin", 1, [](double x, double) { return std::sin(x); }, true},
    {"fast_cos", 1, [](double x, double) { return std::cos(x); }, true},
    {"fast_tan", 1, [](double x, double) { return std::tan(x); }, true},
    {"fast_exp10", 1, [](double x, double) { return std::pow(10.0, x); }, true},
    {"fast_rcp", 1, [](double x, double) { return 1 / x; }, true},
});

}  // namespace

std::span<const MathFunction> math_functions() { return kFunctions; }

const MathFunction* find_math_function(std::string_view name) {
  for (const MathFunction& function : kFunctions) {
    if (function.name == name) return &function;
  }
  return nullptr;
}

template <class Real>
Real evaluate_directed(const MathFunction& function, Real x, Real y, Real z) {
  const std::string_view name = function.name;
  // Volatile values keep the arithmetic between the two changes of mode.
  const volatile Real a = x, b = y, c = z;
  const int usual = std::fegetround();
  std::fesetround(name.back() == 'z' ? FE_TOWARDZERO : name.back() == 'u' ? FE_UPWARD : FE_DOWNWARD);
  const volatile Real result = name.starts_with("add")   ? a + b
                               : name.starts_with("mul") ? a * b
                               : name.starts_with("div") ? a / b
                               : name.starts_with("fma") ? std::fma(a, b, c)
                                                         : std::sqrt(a);
  std::fesetround(usual);
  return result;
}

template float evaluate_directed(const MathFunction&, float, float, float);
template double evaluate_directed(const MathFunction&, double, double, double);

}  // namespace tw
