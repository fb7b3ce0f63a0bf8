// Operations on values of every type: vectors, and the floats that only PTX can compute with.
#pragma once

#include "cuda/library.h"
#include "ir/op.h"

namespace tw::cuda {

/// The bits of a scalar, or of a vector of at most 64, as the unsigned `word_of` that many.
Code bits_of(const Code& value);
/// The inline assembler's constraint for a register that holds a `type` of C++'s own.
std::string_view constraint_of(Type type);

class Numbers {
 public:
  explicit Numbers(Library& library) : library_(library) {}

  Library& library() { return library_; }

  /// Defines a vector type on first use. It has the layout of adjacent elements in memory.
  std::string type_name(Type type);
  /// The inverse of `bits_of`. Higher bits of `bits` are dropped.
  Code from_bits(Type type, const Code& bits);
  Code bitcast(Type type, const Code& value);
  Code lane(const Code& vector, int index);
  Code pack(Type type, const Codes& lanes);

  /// An arithmetic operation, comparison, Cast or Select; or the Math function `function`.
  Code apply(Op op, Type result, const Codes& operands, std::string_view function = {});

  /// Does one instruction convert two float32 values to `pair`?
  bool converts_pair(Type pair) const;
  Code convert_pair(Type pair, const Code& low, const Code& high);

  /// Variables `a`, `b`, ... of the types of `operands`: a helper function's parameters.
  static Codes parameters_like(const Codes& operands);
  std::string declare(const Codes& parameters);

 private:
  /// Two fp8 as two float16.
  Code widen_pair(const Code& pair);
  Code on_halves(Op op, std::string_view mnemonic, const Codes& operands);
  Code on_each_lane(Op op, Type result, const Codes& operands, std::string_view function);

  Library& library_;
};

}  // namespace tw::cuda
