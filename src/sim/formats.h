// Number formats in bulk. The 16-bit conversions have no branches, so that loops over them vectorise.
#pragma once

#include <bit>
#include <cstdint>

#include "ir/type.h"

namespace tw::sim {

inline float as_float(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }
inline double as_double(uint64_t bits) { return std::bit_cast<double>(bits); }
/// A GPU's float32 arithmetic has one NaN.
inline uint32_t bits_of(float value) { return value != value ? 0x7fffffff : std::bit_cast<uint32_t>(value); }
inline uint64_t bits_of(double value) { return std::bit_cast<uint64_t>(value); }

inline float from_bfloat16(uint32_t bits) { return as_float(bits << 16); }

inline uint32_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_float16(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
  const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  return as_float((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline uint32_t to_float16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  const uint32_t normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding a half leaves the subnormal's bits, rounded, at the bottom of the sum.
  const uint32_t subnormal = std::bit_cast<uint32_t>(as_float(magnitude) + 0.5F) - 0x3f000000;
  const uint32_t rounded = magnitude >= 0x47800000 ? 0x7c00 : magnitude < 0x38800000 ? subnormal : normal;
  return magnitude > 0x7f800000 ? 0x7fff : rounded | (bits >> 16 & 0x8000);
}

/// The value of each bit pattern of an 8- or 4-bit float format.
const float* values_of(Scalar format);

/// Cuts 64 bits down to a type's, and extends them as a register holds them.
class Width {
 public:
  explicit Width(Type type)
      : mask_(type.is_bool() ? 1 : ~uint64_t{0} >> (64 - type.element_bits())),
        sign_(type.is_signed() ? mask_ / 2 + 1 : 0) {}

  uint64_t operator()(uint64_t bits) const { return ((bits & mask_) ^ sign_) - sign_; }

 private:
  uint64_t mask_;
  uint64_t sign_;
};

}  // namespace tw::sim
