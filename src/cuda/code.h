// Pieces of C++ that know their type and how tightly they bind, so that only the needed parentheses are printed.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/type.h"

namespace tw::cuda {

/// C++'s, loosest first.
enum class Binding : uint8_t { Choice, Or, And, Bitwise, Comparison, Shift, Sum, Product, Prefix, Atom };

/// An expression whose C++ type is exactly that of `type`, so that overloads and templates resolve as the IR says.
struct Code {
  std::string text;
  Type type;
  Binding binding = Binding::Atom;
  std::string_view symbol;  ///< Of the outermost binary operator.
};
using Codes = std::vector<Code>;

inline const std::string& to_string(const Code& code) { return code.text; }

/// The text of `code`, in parentheses if it binds more loosely than `least`.
std::string bound(const Code& code, Binding least);

Code invoke(Type result, std::string_view function, const Codes& operands);
Code prefix(Type result, std::string_view symbol, const Code& operand);
Code infix(Type result, const Code& left, std::string_view symbol, const Code& right);
Code choose(const Code& condition, const Code& if_true, const Code& if_false);
Code subscript(Type result, const Code& pointer, const Code& index);
/// `pointer`, as one to the C++ type `pointee`.
Code pointer_to(std::string_view pointee, const Code& pointer);

Code integer_literal(int64_t value, Type type = kInt32);
Code float_literal(double value, Type type);
std::string string_literal(std::string_view text);

/// Four-bit integers are held in a byte, extended by their signedness.
std::string scalar_name(Scalar scalar);
/// A float that C++ has no type for. It is held in a struct, and only helper functions compute with it.
inline bool is_narrow_float(Type type) { return type.is_float() && type.element_bits() < 32; }
inline bool is_nibble(Type type) { return type.element_bits() == 4; }
/// The unsigned integer of at least a byte that holds `bits`.
Type word_of(int bits);

}  // namespace tw::cuda
