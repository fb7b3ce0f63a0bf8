#include "equivalence/exact.h"

#include <array>
#include <bit>
#include <numbers>
#include <optional>
#include <utility>
#include <vector>

namespace tw::equivalence {
namespace {

template <uint64_t kModulus>
uint64_t power(uint64_t base, uint64_t exponent) {
  uint64_t result = 1;
  for (; exponent != 0; exponent /= 2, base = base * base % kModulus) {
    if (exponent % 2 != 0) result = result * base % kModulus;
  }
  return result;
}

/// A row is divided by one sum, and has one root, so the last answer is kept.
template <uint64_t kModulus, uint64_t kExponent>
uint32_t raised(uint32_t base) {
  thread_local std::array<uint32_t, 2> last = {};
  if (base != last[0]) last = {base, static_cast<uint32_t>(power<kModulus>(base, kExponent))};
  return last[1];
}

uint64_t mixed(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

uint64_t hashed(std::string_view name, uint64_t x, uint64_t y = 0) {
  return mixed(mixed(std::hash<std::string_view>()(name) + x) + y);
}

/// Outside the finite numbers there are no residues; and what cancels exactly is zero, whatever the double has left.
Exact made(double real, uint64_t p, uint64_t q, bool is_odd = false) {
  if (!std::isfinite(real)) return {real};
  Exact x{real, static_cast<uint32_t>(p % kP), static_cast<uint32_t>(q % kQ), is_odd};
  if (x.p == 0 && x.q == 0 && real != 0) x.real = 0;
  return x;
}

/// 2^x modulo P, by a table for each third of x.
uint64_t power_of_two(uint32_t x) {
  constexpr int kBits = 11, kSize = 1 << kBits;
  static const auto tables = [] {
    std::array<std::array<uint32_t, kSize>, 3> powers;
    uint64_t base = 2;
    for (auto& table : powers) {
      uint64_t value = 1;
      for (uint32_t& entry : table) entry = std::exchange(value, value * base % kP);
      base = value;
    }
    return powers;
  }();
  return uint64_t{tables[0][x % kSize]} * tables[1][x / kSize % kSize] % kP * tables[2][x / kSize / kSize] % kP;
}

/// The inverse, of a square, by baby steps and giant steps.
uint32_t logarithm(uint64_t square) {
  constexpr uint32_t kBabySteps = 1 << 19, kSlots = 2 * kBabySteps;
  using Entry = std::array<uint32_t, 2>;
  static const auto table = [] {
    std::vector<Entry> slots(kSlots);
    uint64_t value = 1;
    for (uint32_t step = 0; step < kBabySteps; ++step, value = value * 2 % kP) {
      uint64_t slot = mixed(value) % kSlots;
      while (slots[slot][0] != 0) slot = (slot + 1) % kSlots;
      slots[slot] = {static_cast<uint32_t>(value), step};
    }
    return slots;
  }();
  const uint64_t giant_step = power_of_two(kQ - kBabySteps);
  for (uint64_t taken = 0; taken < kQ; taken += kBabySteps, square = square * giant_step % kP) {
    for (uint64_t slot = mixed(square) % kSlots; table[slot][0] != 0; slot = (slot + 1) % kSlots) {
      if (table[slot][0] == square) return (taken + table[slot][1]) % kQ;
    }
  }
  return 0;
}

Exact exp2(const Exact& x) {
  const double real = std::exp2(x.real);
  if (real == 0) return {};  // So that a mask of -1e30 is as good as leaving the term out.
  const uint64_t p = x.is_odd ? kP - power_of_two(x.q) : power_of_two(x.q);
  const bool is_whole = x.real == std::round(x.real) && is_same(x, exactly(x.real));
  return is_whole ? exactly(real) : made(real, p, hashed("exp2", p));
}

Exact log2(const Exact& x) {
  const double real = std::log2(x.real);
  if (!std::isfinite(real) || (real == std::round(real) && is_same(x, exactly(x.real)))) return exactly(real);
  const bool is_odd = power<kP>(x.p, kQ) != 1;
  const uint32_t q = logarithm(is_odd ? kP - x.p : x.p);
  return made(real, hashed("log2", q), q, is_odd);
}

/// Both primes are 3 modulo 4, so this is a root of x or of -x, and the root of a product is the product of the roots.
Exact sqrt(const Exact& x) {
  return made(std::sqrt(x.real), raised<kP, (kP + 1) / 4>(x.p), raised<kQ, (kQ + 1) / 4>(x.q));
}

Exact symbol(std::string_view name, double real) { return made(real, hashed(name, 0), hashed(name, 1)); }
const Exact kOne{1, 1, 1}, kTwo{2, 2, 2};
const Exact kLog2E = symbol("log2(e)", std::numbers::log2e),
            kLog2Ten = symbol("log2(10)", std::numbers::ln10 / std::numbers::ln2);

Exact exp(const Exact& x) { return exp2(x * kLog2E); }

// Loose enough for two roundings, and strict enough that few numbers pass by chance.
constexpr double kTolerance = 0x1p-23, kMostPlain = 0x1p20, kMostOther = 0x1p14;

/// Is it a short binary fraction, which no rounding can have made?
bool is_round(double real) {
  int exponent = 0;
  const double leading = std::frexp(real, &exponent) * 0x1p12;
  return !std::isfinite(real) || leading == std::round(leading) ||
         (real == std::round(real) && std::abs(real) <= 0x1p24);
}

/// The fraction with the smallest terms that is within `tolerance` of `x`, relatively, if their product is at most
/// `most`.
std::optional<std::array<int64_t, 2>> as_fraction(double x, double tolerance, double most) {
  std::array<double, 2> fraction = {1, 0}, before = {0, 1};
  for (double rest = x;; rest = 1 / (rest - std::floor(rest))) {
    const double whole = std::floor(rest);
    before = std::exchange(fraction, {whole * fraction[0] + before[0], whole * fraction[1] + before[1]});
    const auto [numerator, denominator] = fraction;
    if (!(numerator * denominator <= most)) return std::nullopt;
    if (std::abs(numerator / denominator - x) <= tolerance * x)
      return std::array{static_cast<int64_t>(numerator), static_cast<int64_t>(denominator)};
  }
}

/// With its square factors taken out, so that rational multiples of one root agree in sign.
Exact root_of(int64_t number) {
  int64_t outside = 1;
  for (int64_t factor = 2; factor * factor <= number; ++factor) {
    for (; number % (factor * factor) == 0; number /= factor * factor) outside *= factor;
  }
  return from_integer(outside) * sqrt(from_integer(number));
}

/// Of the functions that can be written with the others.
std::optional<Exact> by_definition(std::string_view name, const Exact& x, const Exact& y, const Exact& z) {
  if (name == "add") return x + y;
  if (name == "mul") return x * y;
  if (name == "div") return x / y;
  if (name == "fma") return x * y + z;
  if (name == "rcp") return kOne / x;
  if (name == "sqrt") return sqrt(x);
  if (name == "rsqrt") return kOne / sqrt(x);
  if (name == "hypot") return sqrt(x * x + y * y);
  if (name == "exp2") return exp2(x);
  if (name == "exp") return exp(x);
  if (name == "exp10") return exp2(x * kLog2Ten);
  if (name == "expm1") return exp(x) - kOne;
  if (name == "log2") return log2(x);
  if (name == "log") return log2(x) / kLog2E;
  if (name == "log10") return log2(x) / kLog2Ten;
  if (name == "log1p") return log2(kOne + x) / kLog2E;
  if (name == "sinh") return (exp(x) - exp(-x)) / kTwo;
  if (name == "cosh") return (exp(x) + exp(-x)) / kTwo;
  if (name == "tanh") return kOne - kTwo / (exp(kTwo * x) + kOne);
  if (name == "copysign") return std::signbit(x.real) == std::signbit(y.real) ? x : -x;
  if (name == "minimum") return std::isnan(y.real) || is_less(y, x) ? y : x;
  if (name == "maximum") return std::isnan(y.real) || is_less(x, y) ? y : x;
  if (name == "ldexp") return x * exp2(y);
  if (name == "fmod") return x - exactly(std::trunc(x.real / y.real)) * y;
  constexpr double kMostFactors = 64;
  if (name != "pow" || y.real != std::round(y.real) || std::abs(y.real) > kMostFactors) return std::nullopt;
  Exact result = kOne;
  for (int factor = 0; factor < std::abs(y.real); ++factor) result = result * x;
  return y.real < 0 ? kOne / result : result;
}

}  // namespace

Exact from_integer(int64_t value) {
  const uint64_t magnitude = value < 0 ? -static_cast<uint64_t>(value) : value;
  const Exact x = made(static_cast<double>(magnitude), magnitude, magnitude);
  return value < 0 ? -x : x;
}

Exact exactly(double real) {
  if (!std::isfinite(real) || real == 0) return {real};
  constexpr int kDigits = 53, kLeast = -1074 - kDigits, kMost = 1024;
  static const auto scales = [] {
    std::vector<Exact> powers(kMost - kLeast + 1, kOne);
    const Exact half = kOne / kTwo;
    const auto times = [](const Exact& a, const Exact& b) { return made(1, uint64_t{a.p} * b.p, uint64_t{a.q} * b.q); };
    for (int i = -kLeast + 1; i < std::ssize(powers); ++i) powers[i] = times(powers[i - 1], kTwo);
    for (int i = -kLeast - 1; i >= 0; --i) powers[i] = times(powers[i + 1], half);
    return powers;
  }();
  int exponent = 0;
  const Exact digits = from_integer(static_cast<int64_t>(std::frexp(real, &exponent) * 0x1p53));
  const Exact& scale = scales[exponent - kDigits - kLeast];
  return made(real, uint64_t{digits.p} * scale.p, uint64_t{digits.q} * scale.q);
}

bool is_plain(double real) {
  if (is_round(real)) return true;
  const auto fraction = as_fraction(std::abs(real), kTolerance, kMostPlain);
  return fraction && ((*fraction)[0] == 1 || static_cast<double>((*fraction)[0] * (*fraction)[1]) <= kMostOther);
}

Exact from_literal(double real) {
  if (is_round(real)) return exactly(real);
  if (real < 0) return -from_literal(-real);
  if (const auto fraction = as_fraction(real, kTolerance, kMostPlain))
    return from_integer((*fraction)[0]) / from_integer((*fraction)[1]);
  for (const Exact& unit : {kLog2E, kOne / kLog2E, kOne}) {
    const double rest = real / unit.real;
    if (const auto fraction = as_fraction(rest, kTolerance, kMostOther))
      return unit * from_integer((*fraction)[0]) / from_integer((*fraction)[1]);
    if (const auto square = as_fraction(rest * rest, 2 * kTolerance, kMostOther))
      return unit * root_of((*square)[0] * (*square)[1]) / from_integer((*square)[1]);
  }
  return exactly(real);
}

Exact operator-(const Exact& x) { return made(-x.real, kP - x.p, kQ - x.q, x.is_odd); }

Exact operator+(const Exact& a, const Exact& b) {
  return made(a.real + b.real, uint64_t{a.p} + b.p, uint64_t{a.q} + b.q, a.is_odd != b.is_odd);
}

Exact operator*(const Exact& a, const Exact& b) {
  return made(a.real * b.real, uint64_t{a.p} * b.p, uint64_t{a.q} * b.q, a.is_odd != b.is_odd);
}

Exact operator/(const Exact& a, const Exact& b) {
  return made(a.real / b.real, uint64_t{a.p} * raised<kP, kP - 2>(b.p), uint64_t{a.q} * raised<kQ, kQ - 2>(b.q),
              a.is_odd != b.is_odd);
}

Exact dot(const Exact* a, const Exact* b, int64_t count) {
  double real = 0;
  __extension__ unsigned __int128 p = 0, q = 0;
  for (int64_t k = 0; k < count; ++k) {
    real += a[k].real * b[k].real;
    p += uint64_t{a[k].p} * b[k].p;
    q += uint64_t{a[k].q} * b[k].q;
  }
  return made(real, static_cast<uint64_t>(p % kP), static_cast<uint64_t>(q % kQ));
}

Exact apply(const MathFunction& function, const Exact& x, const Exact& y, const Exact& z) {
  // Neither a quick version nor a way of rounding is another function.
  std::string_view name = function.name.substr(function.name.starts_with("fast_") ? 5 : 0);
  name = name.substr(0, name.find('_'));
  if (const std::optional<Exact> defined = by_definition(name, x, y, z)) return *defined;
  const double real =
      function.is_directed() ? evaluate_directed(function, x.real, y.real, z.real) : function.evaluate(x.real, y.real);
  if (real == std::round(real)) return exactly(real);
  return made(real, hashed(name, x.p, y.p), hashed(name, x.q, y.q));
}

bool is_same(const Exact& a, const Exact& b) {
  return a.is_finite() && b.is_finite() ? a.p == b.p || a.q == b.q : a.real == b.real;
}

}  // namespace tw::equivalence
