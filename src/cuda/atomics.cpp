#include "cuda/atomics.h"

#include <algorithm>
#include <array>

#include "cuda/scalars.h"

namespace tw::cuda {
namespace {

using Statements = std::vector<std::string>;

constexpr std::array<std::string_view, 5> kOrderNames = {"relaxed", "acquire", "release", "acq_rel", "seq_cst"};

/// Writes the helper function for one operation, type, memory space and order.
class Atomic {
 public:
  Atomic(Op op, Type type, bool is_shared, MemoryOrder order, bool yields, Numbers& numbers)
      : op_(op), type_(type), is_shared_(is_shared), order_(order), yields_(yields), numbers_(numbers) {}

  /// `operands` follow the pointer: the value, and what a compare-and-swap expects.
  Code call(const Code& pointer, Codes operands) {
    Statements body;
    if (order_ == MemoryOrder::Sequential)
      body.push_back(format(R"(asm volatile("fence.sc.{};" : : : "memory");)", scope()));
    const Statements rest = statements();
    body.insert(body.end(), rest.begin(), rest.end());

    std::string name = format("{}_{}", info(op_).name, type_);
    if (is_shared_) name += "_shared";
    if (order_ != MemoryOrder::Relaxed) name += format("_{}", kOrderNames.at(static_cast<size_t>(order_)));
    if (yields_ && !is_load()) name += "_fetch";
    const Type result = yields_ ? type_ : kVoid;
    const Codes declared = op_ == Op::AtomicSwapIf ? Codes{operand(), expected()} : Codes{operand()};
    const std::string parameters = is_load() ? "void* element" : "void* element, " + numbers_.declare(declared);
    name = numbers_.library().function(numbers_.type_name(result), name, parameters, body);
    operands.insert(operands.begin(), pointer);
    return invoke(result, name, operands);
  }

 private:
  bool is_load() const { return op_ == Op::AtomicLoad; }
  Code operand() const { return {"value", type_}; }
  Code expected() const { return {"expected", type_}; }
  bool swaps() const { return op_ == Op::AtomicStore || op_ == Op::AtomicSwap || op_ == Op::AtomicSwapIf; }
  std::string_view scope() const { return is_shared_ ? "cta" : "gpu"; }

  /// The qualifiers of an instruction that can acquire, release, or both.
  std::string qualifiers(bool can_acquire, bool can_release) const {
    const bool acquires = can_acquire && order_ != MemoryOrder::Relaxed && order_ != MemoryOrder::Release;
    const bool releases = can_release && order_ != MemoryOrder::Relaxed && order_ != MemoryOrder::Acquire;
    return format("{}.{}.{}", kOrderNames.at((acquires ? 1 : 0) + (releases ? 2 : 0)), scope(),
                  is_shared_ ? "shared" : "global");
  }

  std::string address(std::string_view pointer) const {
    return format(is_shared_ ? R"("r"(tw::shared_address({})))" : R"("l"(__cvta_generic_to_global({})))", pointer);
  }

  /// The operation and type of the `atom` instruction that does this, if there is one.
  std::string native_form() const {
    const bool is_hopper = numbers_.library().target().has(Feature::WideAtomics);
    if (op_ == Op::AtomicAdd && type_.is_half()) {
      return type_.lanes <= 2 && (type_.scalar == Scalar::Float16 || is_hopper) ? "add.noftz." + ptx_name(type_) : "";
    }
    if (type_.lanes > 1 || type_.bits() < 32) return {};
    switch (op_) {
      case Op::AtomicAdd: return "add." + ptx_name(type_.is_float() ? type_ : word_of(type_.bits()));
      case Op::AtomicMax: return type_.is_integer() ? "max." + ptx_name(type_) : "";
      case Op::AtomicMin: return type_.is_integer() ? "min." + ptx_name(type_) : "";
      case Op::AtomicOr: return format("or.b{}", type_.bits());
      case Op::AtomicAnd: return format("and.b{}", type_.bits());
      case Op::AtomicXor: return format("xor.b{}", type_.bits());
      case Op::AtomicSwapIf: return format("cas.b{}", type_.bits());
      default: return format("exch.b{}", type_.bits());
    }
  }

  Statements statements() {
    const bool is_one_word = type_.bits() <= (type_.lanes > 1 ? 32 : 64);
    if (is_one_word && (is_load() || (op_ == Op::AtomicStore && !yields_))) return load_or_store();
    if (const std::string form = native_form(); !form.empty()) return update(form);
    if (is_one_word) return compare_and_swap();
    const bool adds_vectors = numbers_.library().target().has(Feature::WideAtomics) && op_ == Op::AtomicAdd &&
                              !is_shared_ && type_.bits() <= 128 &&
                              (type_.is_half() || type_.scalar == Scalar::Float32);
    return adds_vectors && is_reduction() ? add_vector() : by_pieces();
  }

  /// Can `red` stand for `atom`?
  bool is_reduction() const {
    return !yields_ && !swaps() && (order_ == MemoryOrder::Relaxed || order_ == MemoryOrder::Release);
  }

  /// The narrowest register has 16 bits.
  Type register_type() const { return word_of(std::max(type_.bits(), 16)); }
  std::string input(const Code& value) const {
    return format(R"("{}"({}))", constraint_of(register_type()), convert(register_type(), bits_of(value)));
  }
  std::string input() const { return input(operand()); }

  Statements fetching(std::string_view ptx, std::string_view inputs) {
    const Type word = register_type();
    Statements body = {scalar_name(word.scalar) + " old;",
                       format("asm volatile(\"{};\"\n               : \"={}\"(old) : {} : \"memory\");", ptx,
                              constraint_of(word), inputs)};
    if (yields_) body.push_back(format("return {};", numbers_.from_bits(type_, {"old", word})));
    return body;
  }

  Statements sending(std::string_view ptx, std::string_view inputs) const {
    return {format("asm volatile(\"{};\"\n               : : {}, {} : \"memory\");", ptx, address("element"), inputs)};
  }

  Statements load_or_store() {
    if (is_load())
      return fetching(format("ld.{}.b{} %0, [%1]", qualifiers(true, false), type_.bits()), address("element"));
    return sending(format("st.{}.b{} [%0], %1", qualifiers(false, true), type_.bits()), input());
  }

  Statements update(std::string_view form) {
    if (op_ == Op::AtomicSwapIf) {
      return fetching(format("atom.{}.{} %0, [%1], %2, %3", qualifiers(true, true), form),
                      format("{}, {}, {}", address("element"), input(expected()), input()));
    }
    if (is_reduction()) return sending(format("red.{}.{} [%0], %1", qualifiers(false, true), form), input());
    return fetching(format("atom.{}.{} %0, [%1], %2", qualifiers(true, true), form),
                    address("element") + ", " + input());
  }

  Statements add_vector() {
    const Type piece = piece_type();
    const int count = type_.lanes / piece.lanes;
    std::vector<std::string> places, inputs;
    for (int i = 0; i < count; ++i) {
      places.push_back(format("%{}", i + 1));
      inputs.push_back(format(R"("r"({}))", bits_of(piece_of(operand(), i))));
    }
    return sending(format("red.{}.add{}.v{}.{} [%0], {{}}", qualifiers(false, true), type_.is_half() ? ".noftz" : "",
                          count, ptx_name(piece), join(places)),
                   join(inputs));
  }

  /// Swaps the aligned word that holds the element.
  Statements compare_and_swap() {
    const Type word = word_of(std::max(type_.bits(), 32));
    const std::string word_name = scalar_name(word.scalar);
    const bool is_partial = type_.bits() < 32;
    const Code old{"old", type_};
    const Op combine = op_ == Op::AtomicAdd   ? Op::Add
                       : op_ == Op::AtomicMax ? Op::Max
                       : op_ == Op::AtomicMin ? Op::Min
                       : op_ == Op::AtomicAnd ? Op::BitAnd
                       : op_ == Op::AtomicXor ? Op::BitXor
                                              : Op::BitOr;
    const Code fresh = op_ == Op::AtomicSwapIf ? Code{"(old == expected ? value : old)", type_}
                       : swaps()               ? operand()
                                               : numbers_.apply(combine, type_, {old, operand()});
    const Code field = is_partial ? Code{"seen >> shift", word, Binding::Shift} : Code{"seen", word};
    const std::string change = convert(word, bits_of(fresh)).text, constraint(constraint_of(word));

    Statements body;
    if (is_partial) body.emplace_back("const int offset = (uint64_t)element % 4, shift = offset * 8;");
    body.insert(
        body.end(),
        {format("{}* word = ({}*){};", word_name, word_name, is_partial ? "((char*)element - offset)" : "element"),
         format("for ({} seen = *(volatile {}*)word, found;; seen = found) {", word_name, word_name),
         format("  const {} old = {};", numbers_.type_name(type_), numbers_.from_bits(type_, field)),
         format(
             "  const {} wanted = {};", word_name,
             is_partial ? format("(seen & ~({}u << shift)) | {} << shift", (1 << type_.bits()) - 1, change) : change),
         format(R"(  asm volatile("atom.{}.cas.b{} %0, [%1], %2, %3;")", qualifiers(true, true), word.bits()),
         format(R"(               : "={}"(found) : {}, "{}"(seen), "{}"(wanted) : "memory");)", constraint,
                address("word"), constraint, constraint),
         format("  if (found == seen) return{};", yields_ ? " old" : ""), "}"});
    return body;
  }

  /// What one instruction can update of a longer vector.
  Type piece_type() const { return type_.with_lanes(std::max(1, 32 / type_.element_bits())); }

  Code piece_of(const Code& vector, int index) {
    const Type piece = piece_type();
    if (piece.lanes == 1) return numbers_.lane(vector, index);
    return numbers_.from_bits(piece, {format("{}.words[{}]", vector, index), kUInt32});
  }

  Statements by_pieces() {
    const Type piece = piece_type();
    Statements body;
    Codes lanes;
    for (int i = 0; i < type_.lanes / piece.lanes; ++i) {
      const Code pointer{format("(char*)element + {}", i * piece.bytes()), kPointer, Binding::Sum};
      const Code one = Atomic(op_, piece, is_shared_, order_, yields_, numbers_)
                           .call(pointer, is_load() ? Codes{} : Codes{piece_of(operand(), i)});
      const Code old{format("old_{}", i), piece};
      body.push_back(yields_ ? format("const auto {} = {};", old, one) : one.text + ";");
      for (int j = 0; yields_ && j < piece.lanes; ++j) lanes.push_back(numbers_.lane(old, j));
    }
    if (yields_) body.push_back(format("return {};", numbers_.pack(type_, lanes)));
    return body;
  }

  Op op_;
  Type type_;
  bool is_shared_;
  MemoryOrder order_;
  bool yields_;
  Numbers& numbers_;
};

}  // namespace

Code call_atomic(const Expr& call, const Code& pointer, const Codes& operands, bool yields, Numbers& numbers) {
  const Expr& element = call->args.front();
  const Type type = call->op == Op::AtomicLoad ? call->type : operands.front().type;
  const Space space = element->op == Op::Address ? element->buffer->space : Space::Global;
  if (space == Space::Local || is_nibble(type)) {
    throw KernelError({}, format("there is no atomic operation on {} in {} memory", type, space),
                      "use an element of at least 8 bits, in shared or global memory");
  }
  const auto order = static_cast<MemoryOrder>(as_int(call->args.back()).value_or(0));
  return Atomic(call->op, type, space == Space::Shared, order, yields, numbers).call(pointer, operands);
}

}  // namespace tw::cuda
