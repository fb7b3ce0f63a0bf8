#include "ir/number.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "ir/diagnostics.h"

namespace tw {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity(), kNan = std::numeric_limits<double>::quiet_NaN();

/// A format of sign, exponent and mantissa, narrower than float32.
struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  uint64_t largest;  ///< The code of the largest finite value. Codes above it are infinity, if there is one, then NaN.
  bool has_infinity;
  bool saturates;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint64_t sign_bit() const { return uint64_t{1} << (exponent_bits + mantissa_bits); }
};

SmallFloat describe(Scalar format) {
  switch (format) {
    case Scalar::Float4E2M1: return {2, 1, 0x7, false, true};
    case Scalar::Float8E4M3: return {4, 3, 0x7e, false, true};
    case Scalar::Float8E5M2: return {5, 2, 0x7b, true, true};
    case Scalar::Float16: return {5, 10, 0x7bff, true, false};
    case Scalar::BFloat16: return {8, 7, 0x7f7f, true, false};
    default: TW_UNREACHABLE();
  }
}

uint64_t encode_small(const SmallFloat& format, double value) {
  if (std::isnan(value)) return format.sign_bit() - 1;
  const uint64_t sign = std::signbit(value) ? format.sign_bit() : 0;
  const uint64_t overflow = format.largest + (format.saturates ? 0 : 1);
  if (std::isinf(value)) return sign | overflow;
  // Subnormals share the least exponent, and a mantissa that rounds up carries into the exponent by itself.
  const int exponent = value == 0 ? 1 - format.bias() : std::max(std::ilogb(value), 1 - format.bias());
  const auto steps =
      static_cast<uint64_t>(std::nearbyint(std::ldexp(std::abs(value), format.mantissa_bits - exponent)));
  const uint64_t code = (static_cast<uint64_t>(exponent + format.bias() - 1) << format.mantissa_bits) + steps;
  return sign | std::min(code, overflow);
}

double decode_small(const SmallFloat& format, uint64_t bits) {
  const uint64_t code = bits & (format.sign_bit() - 1), unit = uint64_t{1} << format.mantissa_bits;
  const double sign = (bits & format.sign_bit()) != 0 ? -1 : 1;
  if (code > format.largest) return format.has_infinity && code == format.largest + 1 ? sign * kInfinity : kNan;
  const auto exponent = static_cast<int>(code >> format.mantissa_bits);
  const auto steps = static_cast<double>(code % unit + (exponent == 0 ? 0 : unit));
  return sign * std::ldexp(steps, std::max(exponent, 1) - format.bias() - format.mantissa_bits);
}

constexpr uint64_t kTf32Unit = 1 << 13;  ///< Its last place, among float32's bits.

constexpr int kE8M0Bias = 127, kE8M0Nan = 255;

uint64_t encode_e8m0(double value) {
  if (std::isnan(value)) return kE8M0Nan;
  if (std::isinf(value)) return kE8M0Nan - 1;
  if (value == 0) return 0;
  int exponent = 0;
  const double fraction = std::frexp(std::abs(value), &exponent);
  return std::clamp(exponent - (fraction == 0.5 ? 1 : 0) + kE8M0Bias, 0, kE8M0Nan - 1);
}

}  // namespace

uint64_t encode_float(Scalar format, double value) {
  switch (format) {
    case Scalar::Float64: return std::bit_cast<uint64_t>(value);
    case Scalar::Float32: return std::bit_cast<uint32_t>(static_cast<float>(value));
    case Scalar::TFloat32: {
      const uint64_t bits = encode_float(Scalar::Float32, value);
      return std::isnan(value) ? bits : (bits + kTf32Unit / 2) & -kTf32Unit;
    }
    case Scalar::Float8E8M0: return encode_e8m0(value);
    default: return encode_small(describe(format), value);
  }
}

uint64_t encode_literal(Scalar format, double value) {
  // Only e5m2 both saturates and has an infinity, whose code follows the largest finite one.
  return encode_float(format, value) + (format == Scalar::Float8E5M2 && std::isinf(value) ? 1 : 0);
}

double decode_float(Scalar format, uint64_t bits) {
  switch (format) {
    case Scalar::Float64: return std::bit_cast<double>(bits);
    case Scalar::Float32:
    case Scalar::TFloat32: return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case Scalar::Float8E8M0: return bits == kE8M0Nan ? kNan : std::ldexp(1.0, static_cast<int>(bits) - kE8M0Bias);
    default: return decode_small(describe(format), bits);
  }
}

double largest_finite(Scalar format) {
  switch (format) {
    case Scalar::Float64: return std::numeric_limits<double>::max();
    case Scalar::Float32: return std::numeric_limits<float>::max();
    case Scalar::TFloat32: return decode_float(format, 0x7f800000 - kTf32Unit);
    case Scalar::Float8E8M0: return decode_float(format, kE8M0Nan - 1);
    default: return decode_float(format, describe(format).largest);
  }
}

int64_t wrap_integer(Scalar format, int64_t value) {
  const Type type{format};
  if (type.is_bool()) return value != 0 ? 1 : 0;
  const int unused = 64 - type.bits();
  const uint64_t top = static_cast<uint64_t>(value) << unused;
  return type.is_signed() ? static_cast<int64_t>(top) >> unused : static_cast<int64_t>(top >> unused);
}

}  // namespace tw
