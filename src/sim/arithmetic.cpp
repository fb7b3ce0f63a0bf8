#include "sim/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "ir/number.h"
#include "sim/formats.h"

namespace tw::sim {
namespace {

/// Up to three operands, and a result that none of them overlaps.
struct Operands {
  const Values& a;
  const Values& b;
  const Values& c;
  Values& result;
  Lanes lanes;

  /// For cheap functions that any bits are safe in.
  template <class Function>
  void in_all(Function function) const {
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(a[lane], b[lane], c[lane]);
  }

  /// For costly ones. Neighbours often have the same operands.
  template <class Function>
  void in_active(Function function) const {
    int last = -1;
    for (const int lane : each(lanes)) {
      const bool same = last >= 0 && a[lane] == a[last] && b[lane] == b[last];
      result[lane] = same ? result[last] : function(a[lane], b[lane]);
      last = lane;
    }
  }
};

void blend(Values& to, const Values& from, Lanes lanes) {
  if (lanes == kAllLanes) {
    to = from;
    return;
  }
  for (uint64_t lane = 0; lane < kLanes; ++lane) {
    const uint64_t taken = -(uint64_t{lanes} >> lane & 1);
    to[lane] = (from[lane] & taken) | (to[lane] & ~taken);
  }
}

uint64_t divide(Op op, bool is_signed, uint64_t a, uint64_t b) {
  const bool quotient = op == Op::FloorDiv || op == Op::TruncDiv;
  if (b == 0) return 0;
  if (!is_signed) return quotient ? a / b : a % b;
  const auto x = static_cast<int64_t>(a);
  const auto y = static_cast<int64_t>(b);
  if (y == -1) return quotient ? -a : 0;  // The host traps on the most negative dividend.
  if (op == Op::FloorDiv) return floor_div(x, y);
  if (op == Op::FloorMod) return floor_mod(x, y);
  return quotient ? x / y : x % y;
}

void compute_integers(Op op, Type type, const Operands& x) {
  using U = uint64_t;
  const Width wrap(type);
  const U bits = type.element_bits();
  const bool is_signed = type.is_signed();
  const U bias = is_signed ? 0 : U{1} << 63;
  const auto less = [bias](U a, U b) { return static_cast<int64_t>(a ^ bias) < static_cast<int64_t>(b ^ bias); };
  const U stored = ~U{0} >> (64 - bits);
  switch (op) {
    case Op::Add: return x.in_all([=](U a, U b, U) { return wrap(a + b); });
    case Op::Sub: return x.in_all([=](U a, U b, U) { return wrap(a - b); });
    case Op::Mul: return x.in_all([=](U a, U b, U) { return wrap(a * b); });
    case Op::FloorDiv:
    case Op::FloorMod:
    case Op::TruncDiv:
    case Op::TruncMod: return x.in_active([=](U a, U b) { return wrap(divide(op, is_signed, a, b)); });
    case Op::Min: return x.in_all([=](U a, U b, U) { return less(a, b) ? a : b; });
    case Op::Max: return x.in_all([=](U a, U b, U) { return less(a, b) ? b : a; });
    case Op::Neg: return x.in_all([=](U a, U, U) { return wrap(-a); });
    case Op::Abs: return x.in_all([=](U a, U, U) { return wrap(less(a, 0) ? -a : a); });
    case Op::BitAnd: return x.in_all([](U a, U b, U) { return a & b; });
    case Op::BitOr: return x.in_all([](U a, U b, U) { return a | b; });
    case Op::BitXor: return x.in_all([](U a, U b, U) { return a ^ b; });
    case Op::Not:
    case Op::BitNot: return x.in_all([=](U a, U, U) { return wrap(~a); });
    // A GPU clamps the distance of a shift.
    case Op::Shl: return x.in_all([=](U a, U b, U) { return wrap(a << (b & 63)) & -U{b < 64}; });
    case Op::Shr:
      return x.in_all([=](U a, U b, U) {
        const U fill = -U{less(a, 0)};
        return ((a ^ fill) >> (b & 63) & -U{b < 64}) ^ fill;
      });
    case Op::Popcount: return x.in_active([=](U a, U) { return std::popcount(a & stored); });
    case Op::LeadingZeros: return x.in_active([=](U a, U) { return bits - std::bit_width(a & stored); });
    case Op::Eq: return x.in_all([](U a, U b, U) { return a == b; });
    case Op::Ne: return x.in_all([](U a, U b, U) { return a != b; });
    case Op::Lt: return x.in_all([=](U a, U b, U) { return less(a, b); });
    case Op::Le: return x.in_all([=](U a, U b, U) { return !less(b, a); });
    default: TW_UNREACHABLE();
  }
}

/// As a GPU orders floats: NaN loses, and -0 is below +0.
template <class F>
F lesser(F a, F b) {
  return std::isnan(b) || a < b || (a == b && std::signbit(a)) ? a : b;
}

template <class F>
void compute_floats(const Instruction& in, const Operands& x) {
  using Bits = decltype(bits_of(F{}));
  static constexpr Bits kSign = Bits{1} << (8 * sizeof(F) - 1);
  const auto decode = [](uint64_t bits) { return std::bit_cast<F>(static_cast<Bits>(bits)); };
  const auto calculate = [&](auto function) {
    x.in_all([=](uint64_t a, uint64_t b, uint64_t c) { return bits_of(function(decode(a), decode(b), decode(c))); });
  };
  const auto compare = [&](auto function) {
    x.in_all([=](uint64_t a, uint64_t b, uint64_t) { return function(decode(a), decode(b)); });
  };
  switch (in.op) {
    case Op::Add: return calculate([](F a, F b, F) { return a + b; });
    case Op::Sub: return calculate([](F a, F b, F) { return a - b; });
    case Op::Mul: return calculate([](F a, F b, F) { return a * b; });
    case Op::Div: return calculate([](F a, F b, F) { return a / b; });
    case Op::Fma: return calculate([](F a, F b, F c) { return std::fma(a, b, c); });
    case Op::Min: return calculate([](F a, F b, F) { return lesser(a, b); });
    case Op::Max: return calculate([](F a, F b, F) { return -lesser(-a, -b); });
    case Op::Neg: return x.in_all([](uint64_t a, uint64_t, uint64_t) { return a ^ kSign; });
    case Op::Abs: return x.in_all([](uint64_t a, uint64_t, uint64_t) { return a & (kSign - 1); });
    case Op::Eq: return compare([](F a, F b) { return a == b; });
    case Op::Ne: return compare([](F a, F b) { return a != b; });
    case Op::Lt: return compare([](F a, F b) { return a < b; });
    case Op::Le: return compare([](F a, F b) { return a <= b; });
    case Op::Math:
      if (in.math->is_directed()) return calculate([&](F a, F b, F c) { return evaluate_directed(*in.math, a, b, c); });
      return x.in_active(
          [&](uint64_t a, uint64_t b) { return bits_of(static_cast<F>(in.math->evaluate(decode(a), decode(b)))); });
    default: TW_UNREACHABLE();
  }
}

/// Towards zero, saturating. Narrower integers are cut from the 32-bit result.
uint64_t truncate(Type to, Type from, double value) {
  const int magnitude = std::max(to.element_bits(), 32) - (to.is_signed() ? 1 : 0);
  const double limit = std::ldexp(1.0, magnitude);
  const uint64_t largest = ~uint64_t{0} >> (64 - magnitude);
  if (std::isnan(value)) return to.bits() == 64 ? uint64_t{1} << 63 : from == kFloat64 ? uint64_t{1} << 31 : 0;
  if (value >= limit) return largest;
  if (!to.is_signed()) return value > 0 ? static_cast<uint64_t>(value) : 0;
  return value <= -limit ? ~largest : static_cast<int64_t>(value);
}

template <class Integer>
uint64_t integer_to_float(Type to, Integer value) {
  if (to == kFloat32) return bits_of(static_cast<float>(value));
  if (to == kFloat64) return bits_of(static_cast<double>(value));
  // Bits that a double might drop are kept as one, so that the value is still rounded only once.
  constexpr Integer kDropped = (1 << 11) - 1;
  const bool is_long = std::abs(static_cast<double>(value)) >= 0x1p53;
  if (is_long && (value & kDropped) != 0) value = (value & ~kDropped) | (kDropped + 1);
  return encode_float(to.scalar, static_cast<double>(value));
}

void convert(Type to, Type from, const Operands& x) {
  using U = uint64_t;
  const Width wrap(to);
  if (!from.is_float()) {
    if (to.is_bool()) return x.in_all([](U a, U, U) { return a != 0; });
    if (!to.is_float()) return x.in_all([=](U a, U, U) { return wrap(a); });
    if (from.is_signed()) return x.in_active([=](U a, U) { return integer_to_float(to, static_cast<int64_t>(a)); });
    return x.in_active([=](U a, U) { return integer_to_float(to, a); });
  }
  if (from == kFloat16) return x.in_all([](U a, U, U) { return bits_of(from_float16(static_cast<uint32_t>(a))); });
  if (from == kBFloat16) return x.in_all([](U a, U, U) { return static_cast<uint32_t>(a) << 16; });
  if (from.bits() <= 8) {
    return x.in_all([values = values_of(from.scalar)](U a, U, U) { return bits_of(values[a & 0xff]); });
  }
  if (from == kFloat32 && to == kFloat16) return x.in_all([](U a, U, U) { return to_float16(as_float(a)); });
  if (from == kFloat32 && to == kBFloat16) return x.in_all([](U a, U, U) { return to_bfloat16(as_float(a)); });
  x.in_active([=](U a, U) -> U {
    const double value = from == kFloat32 ? as_float(a) : as_double(a);
    if (to.is_bool()) return value != 0;
    return to.is_float() ? encode_float(to.scalar, value) : wrap(truncate(to, from, value));
  });
}

}  // namespace

const float* values_of(Scalar format) {
  constexpr int kFirst = static_cast<int>(Scalar::Float4E2M1);
  static const auto tables = [] {
    std::array<std::array<float, 256>, static_cast<int>(Scalar::Float16) - kFirst> made{};
    for (size_t table = 0; table < made.size(); ++table) {
      const Type type{static_cast<Scalar>(kFirst + table)};
      for (int bits = 0; bits < 1 << type.bits(); ++bits) {
        made[table][bits] = static_cast<float>(decode_float(type.scalar, bits));
      }
    }
    return made;
  }();
  return tables.at(static_cast<int>(format) - kFirst).data();
}

TW_WIDE Lanes nonzero(const Values& values) {
  uint64_t lanes = 0;
  for (uint64_t lane = 0; lane < kLanes; ++lane) lanes |= uint64_t{values[lane] != 0} << lane;
  return static_cast<Lanes>(lanes);
}

TW_WIDE Lanes matching(const Values& values, uint64_t wanted) {
  uint64_t lanes = 0;
  for (uint64_t lane = 0; lane < kLanes; ++lane) lanes |= uint64_t{values[lane] == wanted} << lane;
  return static_cast<Lanes>(lanes);
}

TW_WIDE Lanes compute(const Instruction& in, Values* registers, Lanes lanes) {
  const Reg* operands = in.operands.data();
  const size_t last = in.operands.size() - 1;
  Values result;
  const Operands x{registers[operands[0]], registers[operands[std::min<size_t>(1, last)]], registers[operands[last]],
                   result, lanes};
  Lanes undefined = 0;
  if (in.op == Op::Bitcast) {
    x.in_all([wrap = Width(in.type)](uint64_t a, uint64_t, uint64_t) { return wrap(a); });
  } else if (in.op == Op::Select) {
    x.in_all([](uint64_t a, uint64_t b, uint64_t c) { return a != 0 ? b : c; });
  } else if (in.op == Op::Cast) {
    convert(in.type, in.from, x);
  } else if (in.type == kFloat32) {
    compute_floats<float>(in, x);
  } else if (in.type == kFloat64) {
    compute_floats<double>(in, x);
  } else {
    compute_integers(in.op, in.type, x);
    if (in.op >= Op::FloorDiv && in.op <= Op::TruncMod) undefined = lanes & ~nonzero(x.b);
  }
  blend(registers[in.result], result, lanes);
  return undefined;
}

TW_WIDE void unpack(const Words* words, int bit, Type type, Values* registers, Lanes lanes) {
  const int bits = type.element_bits();
  const Width wrap(type);
  for (int element = 0; element < type.lanes; ++element, bit += bits) {
    const Words* word = words + bit / 32;
    const int shift = bit % 32;
    Values values;
    if (bits == 64) {
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = word[0][lane] | uint64_t{word[1][lane]} << 32;
    } else if (type.is_bool()) {
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = (word[0][lane] >> shift & 0xff) != 0;
    } else {
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = wrap(word[0][lane] >> shift);
    }
    blend(registers[element], values, lanes);
  }
}

TW_WIDE bool pack(Words* words, int bit, const Instruction& in, const Values* registers, Lanes lanes) {
  const int bits = in.type.element_bits();
  const int step = std::min(bits, 32);
  uint32_t changed = 0;
  for (const Reg operand : in.operands) {
    const Values& values = registers[operand];
    for (int done = 0; done < bits; done += step, bit += step) {
      Words& word = words[bit / 32];
      const int shift = bit % 32;
      const uint32_t field = ~uint32_t{0} >> (32 - step) << shift;
      for (uint32_t lane = 0; lane < kLanes; ++lane) {
        const uint32_t wanted = static_cast<uint32_t>(values[lane] >> done) << shift;
        const uint32_t flipped = (word[lane] ^ wanted) & field & -(lanes >> lane & 1);
        word[lane] ^= flipped;
        changed |= flipped;
      }
    }
  }
  return changed != 0;
}

uint64_t combine_atomically(Op op, Type type, uint64_t old, uint64_t operand) {
  if (op == Op::AtomicLoad) return old;
  if (op == Op::AtomicStore || op == Op::AtomicSwap || op == Op::AtomicSwapIf) return operand;
  if (op == Op::AtomicAnd) return old & operand;
  if (op == Op::AtomicXor) return old ^ operand;
  if (op == Op::AtomicOr) return old | operand;
  if (type.is_float()) {
    const double a = decode_float(type.scalar, old);
    const double b = decode_float(type.scalar, operand);
    return encode_float(type.scalar, op == Op::AtomicAdd   ? a + b
                                     : op == Op::AtomicMin ? lesser(a, b)
                                                           : -lesser(-a, -b));
  }
  if (op == Op::AtomicAdd) return Width(type)(old + operand);
  const bool below = type.is_signed() ? static_cast<int64_t>(operand) < static_cast<int64_t>(old) : operand < old;
  return below == (op == Op::AtomicMin) ? operand : old;
}

}  // namespace tw::sim
