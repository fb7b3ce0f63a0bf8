#include "cuda/numbers.h"

#include <algorithm>
#include <bit>

#include "cuda/scalars.h"
#include "ir/diagnostics.h"
#include "ir/number.h"

namespace tw::cuda {
namespace {

struct OpWords {
  Op op;
  std::string_view name;       ///< For helper functions, where the IR's is a symbol.
  std::string_view on_halves;  ///< The instruction for 16-bit floats. Naming the rounding keeps ptxas from fusing two.
};

constexpr OpWords kOpWords[] = {
    {Op::Add, "add", "add.rn"},
    {Op::Sub, "sub", "sub.rn"},
    {Op::Mul, "mul", "mul.rn"},
    {Op::Fma, "fma", "fma.rn"},
    {Op::Min, "min", "min"},
    {Op::Max, "max", "max"},
    {Op::Neg, "neg", "neg"},
    {Op::Abs, "abs", "abs"},
    {Op::Div, "div"},
    {Op::FloorDiv, "floor_div"},
    {Op::FloorMod, "floor_mod"},
    {Op::BitAnd, "bit_and"},
    {Op::BitOr, "bit_or"},
    {Op::BitXor, "bit_xor"},
    {Op::Shl, "shift_left"},
    {Op::Shr, "shift_right"},
    {Op::Eq, "equal"},
    {Op::Ne, "not_equal"},
    {Op::Lt, "less"},
    {Op::Le, "less_equal"},
};

OpWords words_of(Op op) {
  const auto* found =
      std::find_if(std::begin(kOpWords), std::end(kOpWords), [&](const auto& row) { return row.op == op; });
  return found != std::end(kOpWords) ? *found : OpWords{op, info(op).name};
}

/// CUDA's own name for a vector, whose members are x, y, z and w; or nothing.
std::string builtin_vector(Type type) {
  if (type.element_bits() < 32 || (type.lanes != 2 && type.bits() != 128)) return {};
  const bool wide = type.element_bits() == 64;
  const std::string_view of_integers = wide ? "long" : "int";
  const std::string element =
      type.is_float() ? scalar_name(type.scalar) : format("{}{}", type.is_signed() ? "" : "u", of_integers);
  return format("{}{}", element, static_cast<int>(type.lanes));
}

/// Any other vector is an array of these words, with its lanes packed from the low bits up.
Type word_type(Type vector) { return word_of(std::max(vector.element_bits(), std::min(vector.bits(), 32))); }
int lanes_per_word(Type vector) { return word_type(vector).bits() / vector.element_bits(); }
int word_count(Type vector) { return static_cast<int>(ceil_div(vector.lanes, lanes_per_word(vector))); }

Code shifted(const Code& word, std::string_view symbol, int bits) {
  return bits == 0 ? word : infix(word.type, word, symbol, integer_literal(bits));
}

}  // namespace

Code bits_of(const Code& value) {
  const Type word = word_of(value.type.bits());
  if (value.type.lanes > 1 || value.type.is_float()) {
    return invoke(word, format("tw::bitcast<{}>", scalar_name(word.scalar)), {value});
  }
  return value.type.scalar == Scalar::Int4 ? invoke(word, "tw::wrap_uint4", {value}) : convert(word, value);
}

std::string_view constraint_of(Type type) {
  if (type.is_float()) return type.bits() == 64 ? "d" : "f";
  return type.bits() == 64 ? "l" : type.bits() == 32 ? "r" : "h";
}

std::string Numbers::type_name(Type type) {
  if (type.lanes == 1) return scalar_name(type.scalar);
  if (std::string builtin = builtin_vector(type); !builtin.empty()) return builtin;
  const Type word = word_type(type);
  const int alignment =
      std::min(kVectorBytes, word.bytes() << std::countr_zero(static_cast<unsigned>(word_count(type))));
  library_.define(format("struct __align__({}) {} { {} words[{}]; };", alignment, type, scalar_name(word.scalar),
                         word_count(type)));
  return "tw::" + to_string(type);
}

Code Numbers::from_bits(Type type, const Code& bits) {
  if (type.lanes == 1 && type.is_bool()) return convert(type, convert(kUInt8, bits));
  if (type.lanes == 1 && !type.is_float()) return convert(type, bits);
  return invoke(type, format("tw::bitcast<{}>", type_name(type)),
                {type.bits() == 4 ? infix(bits.type, bits, "&", integer_literal(15)) : bits});
}

Code Numbers::bitcast(Type type, const Code& value) {
  if (type.bits() == 4 || type == kBool) return from_bits(type, bits_of(value));
  return invoke(type, format("tw::bitcast<{}>", type_name(type)), {value});
}

Code Numbers::lane(const Code& vector, int index) {
  const Type type = vector.type;
  if (type.lanes == 1) return vector;
  const std::string whole = bound(vector, Binding::Atom);
  if (!builtin_vector(type).empty()) return {whole + "." + "xyzw"[index], type.element()};
  const Code word{format("{}.words[{}]", whole, index / lanes_per_word(type)), word_type(type)};
  return from_bits(type.element(), shifted(word, ">>", index % lanes_per_word(type) * type.element_bits()));
}

Code Numbers::pack(Type type, const Codes& lanes) {
  if (!builtin_vector(type).empty()) return {format("{}{{}}", type_name(type), join(lanes)), type};
  const Type word = word_type(type);
  const Codes parameters = parameters_like(lanes);
  Codes words;
  for (int i = 0; i < type.lanes; ++i) {
    const int place = i % lanes_per_word(type);
    const Code part = shifted(convert(word, bits_of(parameters[i])), "<<", place * type.element_bits());
    if (place == 0) {
      words.push_back(part);
    } else {
      words.back() = infix(word, words.back(), "|", part);
    }
  }
  if (word.bits() < 32) words.front() = wrap(word, words.front());
  const std::string result = type_name(type);
  return invoke(type,
                library_.function(result, "pack_" + to_string(type), declare(parameters),
                                  {format("return {{{}}};", join(words, ",\n           "))}),
                lanes);
}

Code Numbers::apply(Op op, Type result, const Codes& operands, std::string_view function) {
  const Code& first = operands.front();
  if (op == Op::Select) return choose(first, operands[1], operands[2]);
  const std::string_view instruction = words_of(op).on_halves;
  if (result.is_half() && result.lanes <= 2 && !instruction.empty()) return on_halves(op, instruction, operands);
  if (op == Op::Div && result == kFloat32.with_lanes(4)) return invoke(result, "tw::divide", operands);
  if (op == Op::Cast && result == kFloat16.with_lanes(2) && first.type.is_fp8() && converts_pair(first.type))
    return widen_pair(first);
  if (result.lanes > 1) return on_each_lane(op, result, operands, function);
  return op == Op::Cast ? convert(result, first) : on_scalars(op, result, operands, function);
}

bool Numbers::converts_pair(Type pair) const {
  return pair.lanes == 2 && (pair.is_half() || (pair.is_fp8() && library_.target().has(Feature::Fp8)));
}

Code Numbers::convert_pair(Type pair, const Code& low, const Code& high) {
  const std::string result = type_name(pair);
  const std::string name =
      library_.function(result, "floats_to_" + ptx_name(pair), "float low, float high",
                        {result + " pair;",
                         format(R"(asm("cvt.rn{}.{}.f32 %0, %1, %2;" : "={}"(pair.words[0]) : "f"(high), "f"(low));)",
                                pair.is_half() ? "" : ".satfinite", ptx_name(pair), constraint_of(word_type(pair))),
                         "return pair;"});
  return invoke(pair, name, {low, high});
}

Code Numbers::widen_pair(const Code& pair) {
  const Type type = kFloat16.with_lanes(2);
  const std::string result = type_name(type);
  const std::string name = library_.function(
      result, ptx_name(pair.type) + "_to_f16x2", type_name(pair.type) + " pair",
      {result + " wide;",
       format(R"(asm("cvt.rn.f16x2.{} %0, %1;" : "=r"(wide.words[0]) : "h"(pair.words[0]));)", ptx_name(pair.type)),
       "return wide;"});
  return invoke(type, name, {pair});
}

Codes Numbers::parameters_like(const Codes& operands) {
  constexpr size_t kLetters = 26;
  Codes parameters;
  for (size_t i = 0; i < operands.size(); ++i) {
    parameters.push_back({std::string(i / kLetters + 1, static_cast<char>('a' + i % kLetters)), operands[i].type});
  }
  return parameters;
}

std::string Numbers::declare(const Codes& parameters) {
  std::vector<std::string> declarations;
  for (const Code& parameter : parameters) declarations.push_back(type_name(parameter.type) + " " + parameter.text);
  return join(declarations);
}

Code Numbers::on_halves(Op op, std::string_view mnemonic, const Codes& operands) {
  const Type type = operands.front().type, word = word_of(type.bits());
  const Codes parameters = parameters_like(operands);
  Codes inputs;
  for (const Code& parameter : parameters) inputs.push_back(bits_of(parameter));

  const bool has_only_fma = type.scalar == Scalar::BFloat16 && !library_.target().has(Feature::Bf16Arithmetic);
  if (has_only_fma && (op == Op::Add || op == Op::Sub || op == Op::Mul)) {
    const auto constant = [&](double value) {
      const uint64_t bits = encode_float(type.scalar, value);
      return integer_literal(static_cast<int64_t>(type.lanes == 2 ? bits << 16 | bits : bits), word);
    };
    mnemonic = words_of(Op::Fma).on_halves;
    inputs = op == Op::Mul ? Codes{inputs[0], inputs[1], constant(-0.0)}
                           : Codes{inputs[1], constant(op == Op::Add ? 1 : -1), inputs[0]};
  }

  std::string registers, bindings;
  for (size_t i = 0; i < inputs.size(); ++i) {
    registers += format(", %{}", i + 1);
    bindings += format(R"({}"{}"({}))", i == 0 ? "" : ", ", constraint_of(word), inputs[i]);
  }
  const std::string result = type_name(type);
  const std::string name =
      library_.function(result, format("{}_{}", words_of(op).name, ptx_name(type)), declare(parameters),
                        {scalar_name(word.scalar) + " bits;",
                         format("asm(\"{}.{} %0{};\"\n      : \"={}\"(bits) : {});", mnemonic, ptx_name(type),
                                registers, constraint_of(word), bindings),
                         format("return {};", from_bits(type, {"bits", word}))});
  return invoke(type, name, operands);
}

Code Numbers::on_each_lane(Op op, Type result, const Codes& operands, std::string_view function) {
  const Codes parameters = parameters_like(operands);
  Code value;
  if (op == Op::Cast && operands.front().type.scalar == Scalar::Float32 && converts_pair(result)) {
    value = convert_pair(result, lane(parameters.front(), 0), lane(parameters.front(), 1));
  } else {
    Codes lanes;
    for (int i = 0; i < result.lanes; ++i) {
      Codes scalars;
      for (const Code& parameter : parameters) scalars.push_back(lane(parameter, i));
      lanes.push_back(apply(op, result.element(), scalars, function));
    }
    value = pack(result, lanes);
  }
  const Type from = operands.front().type;
  const std::string name = op == Op::Cast ? format("{}_to_{}", from, result)
                                          : format("{}_{}", op == Op::Math ? function : words_of(op).name, from);
  return invoke(result, library_.function(type_name(result), name, declare(parameters), {format("return {};", value)}),
                operands);
}

}  // namespace tw::cuda
