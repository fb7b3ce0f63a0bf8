// The operations of ops.def, as an enumeration and a table.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace tw {

enum class Op : uint8_t {
#define TW_OP(op, ...) op,
#include "ir/ops.def"
#undef TW_OP
};

/// How `call` checks and converts the operands, and finds the result's type.
enum class Typing : uint8_t {
  Special,     ///< The operation has a constructor of its own.
  Promoted,    ///< Operands and result have their promoted type,
  Floats,      ///< which must be a float,
  Integers,    ///< an integer,
  Bits,        ///< or an integer or bool.
  Comparison,  ///< Promoted operands, a bool result.
  Logical,     ///< Bool operands and result.
  First,       ///< The first operand's type.
  Atomic,      ///< The addressed element's type, to which the value is converted.
  Void,
  Bool,
  Int32,
  UInt32,
  UInt64,
};

enum class Purity : uint8_t {
  Pure,       ///< May be dropped or repeated. A Load is pure only while its buffer is unwritten.
  Ordered,    ///< Changes nothing, but depends on which threads reach it.
  Effectful,  ///< Happens exactly once, in order.
};

struct OpInfo {
  std::string_view name;
  int operands;  ///< -1: any number.
  Typing typing;
  Purity purity;
};

const OpInfo& info(Op op);
std::optional<Op> find_op(std::string_view name);

inline bool is_atomic(Op op) { return info(op).typing == Typing::Atomic; }
/// Does the first operand decide which of the others are evaluated?
inline bool is_lazy(Op op) { return op == Op::Select || op == Op::And || op == Op::Or; }

enum class MemoryOrder : uint8_t { Relaxed, Acquire, Release, AcquireRelease, Sequential };

}  // namespace tw
