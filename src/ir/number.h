// The bit patterns of every number format.
#pragma once

#include <cstdint>

#include "ir/type.h"

namespace tw {

/// The bits of `value` in a float format, as the language converts: to nearest even, saturating for the 8- and 4-bit
/// formats, upwards for e8m0, and with ties away from zero for tfloat32.
uint64_t encode_float(Scalar format, double value);
/// Likewise of a literal, which is no conversion: an infinity stays one in every format that has it.
uint64_t encode_literal(Scalar format, double value);
double decode_float(Scalar format, uint64_t bits);
inline double round_to(Scalar format, double value) { return decode_float(format, encode_float(format, value)); }
double largest_finite(Scalar format);

/// `value` cut to the width of an integer type, then extended by its signedness. A uint64 keeps its bits.
int64_t wrap_integer(Scalar format, int64_t value);

inline int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }
inline int64_t floor_mod(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }
inline int64_t ceil_div(int64_t a, int64_t b) { return floor_div(a + b - 1, b); }
inline int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace tw
