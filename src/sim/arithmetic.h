// Operations on registers alone.
#pragma once

#include "sim/lanes.h"
#include "sim/program.h"

namespace tw::sim {

/// Runs an instruction of Code::Compute in `lanes`. Lanes that divide an integer by zero get zero, and are returned.
Lanes compute(const Instruction& in, Values* registers, Lanes lanes);

/// The lanes in which `values` is not zero.
Lanes nonzero(const Values& values);
/// The lanes in which `values` is `wanted`.
Lanes matching(const Values& values, uint64_t wanted);

/// Reads a value of `type`, which starts `bit` bits into `words`, into consecutive registers.
void unpack(const Words* words, int bit, Type type, Values* registers, Lanes lanes);
/// Writes the operands of `in`, a value of its type, `bit` bits into `words`. Returns whether any bit changed.
bool pack(Words* words, int bit, const Instruction& in, const Values* registers, Lanes lanes);

/// What an atomic `op` leaves in an element of `type`.
uint64_t combine_atomically(Op op, Type type, uint64_t old, uint64_t operand);

}  // namespace tw::sim
