#include "cuda/instructions.h"

#include "cuda/names.h"
#include "cuda/numbers.h"
#include "cuda/scalars.h"
#include "target/products.h"

namespace tw::cuda {
namespace {

enum class Kind : uint8_t {
  Shared,    ///< The address of shared memory.
  Global,    ///< The address of global memory.
  Pointer,   ///< A generic address.
  Word,      ///< An integer or a bool, in a 32-bit register.
  Long,      ///< A 64-bit integer.
  Constant,  ///< A template argument.
  Settled,   ///< A literal that the PTX text already reflects.
  Reads,     ///< Consecutive registers, which the instruction reads,
  Writes,    ///< writes,
  Updates,   ///< or reads and writes.
};
using enum Kind;

struct Operand {
  std::string name;
  Kind kind = Settled;
  int registers = 0;
  Type type = kUInt32;  ///< Of each register.
};

/// A row of the table. In `ptx`, `$name` stands for an operand; the operands are those of the IR's call, in order.
struct Instruction {
  std::string helper;
  int first_sm = 0;
  std::string ptx;
  std::vector<Operand> operands;
  bool orders_memory = true;
};

int literal(const Expr& call, size_t index) {
  const std::optional<int64_t> value = as_int(call->args[index]);
  TW_CHECK(value.has_value());
  return static_cast<int>(value.value_or(0));
}

Type register_type(Type element) { return element == kFloat32 ? kFloat32 : kUInt32; }

/// Of an Address or a Descriptor.
Type element_type(const Expr& operand) {
  return (operand->op == Op::Descriptor ? operand->args[0] : operand)->buffer->type;
}

/// The type that a matrix product reads from `operand`.
std::string factor_type(const Expr& operand) {
  const Type type = element_type(operand);
  return type.is_float() && type.bits() == 32 ? "tf32" : ptx_name(type);
}

/// The extent along K of one product: 32 bytes of `operand`.
int depth_of(const Expr& operand) { return ProductTiling::kDepthBits / element_type(operand).bits(); }

Instruction cp_async(const Expr& call) {
  const bool is_whole = is_int(call->args[3], 1);
  const int bytes = literal(call, 2);
  const std::string copy =
      format("cp.async.{}.shared.global.L2::128B [$to], [$from], {}", bytes == 16 ? "cg" : "ca", bytes);
  return {format("cp_async_{}{}", bytes, is_whole ? "" : "_or_zero"),
          80,
          is_whole ? copy + ";" : format("{ .reg .b32 bytes; mul.lo.u32 bytes, $valid, {}; {}, bytes; }", bytes, copy),
          {{"to", Shared}, {"from", Global}, {}, {"valid", is_whole ? Settled : Word}}};
}

Instruction move_matrices(const Expr& call) {
  const int count = literal(call, 2);
  const bool transposed = literal(call, 3) != 0;
  const std::string suffix = format("x{}{}", count, transposed ? "_transposed" : "");
  const std::string form = format("sync.aligned.m8n8.x{}{}.shared.b16", count, transposed ? ".trans" : "");
  if (call->op == Op::LoadMatrix) {
    return {"load_matrix_" + suffix,
            80,
            format("ldmatrix.{} $to, [$row];", form),
            {{"to", Writes, count}, {"row", Shared}}};
  }
  return {"store_matrix_" + suffix,
          90,
          format("stmatrix.{} [$row], $from;", form),
          {{"row", Shared}, {"from", Reads, count}}};
}

Instruction mma(const Expr& call) {
  const Type sum = call->args[0]->buffer->type;
  if (sum == kFloat64) {
    // Before sm_90 there is only the upper half of the shape.
    const std::string_view half = "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64";
    return {"mma_m16n8k4_f64",
            80,
            format("{} {%0, %1}, {%4}, $b, {%0, %1}; {} {%2, %3}, {%5}, $b, {%2, %3};", half, half),
            {{"d", Updates, 4, sum}, {"a", Reads, 2, sum}, {"b", Reads, 1, sum}},
            false};
  }
  const std::string a = factor_type(call->args[1]), b = factor_type(call->args[2]), d = ptx_name(sum);
  const int depth = depth_of(call->args[1]);
  return {format("mma_m16n8k{}_{}_{}", depth, d, a == b ? a : a + "_" + b),
          a.starts_with('e') ? 89 : 80,
          format("mma.sync.aligned.m16n8k{}.row.col.{}.{}.{}.{} $d, $a, $b, $d;", depth, d, a, b, d),
          {{"d", Updates, sum.bytes(), register_type(sum)}, {"a", Reads, 4}, {"b", Reads, 2}},
          false};
}

Instruction wgmma(const Expr& call) {
  const Type sum = call->args[0]->buffer->type;
  const bool a_is_shared = call->args[1]->op == Op::Descriptor;
  const int columns = literal(call, 4), depth = depth_of(call->args[2]);
  const int a_is_mn_major = literal(call, 5), b_is_mn_major = literal(call, 6);
  const std::string a = factor_type(call->args[1]), b = factor_type(call->args[2]), d = ptx_name(sum);

  // Floats take the factors' signs, and 16-bit floats in shared memory also which axis is contiguous.
  std::string modes = sum.is_float() ? ", 1, 1" : "";
  if (depth == 16)
    modes += a_is_shared ? format(", {}, {}", a_is_mn_major, b_is_mn_major) : format(", {}", b_is_mn_major);
  return {format("wgmma_m64n{}k{}_{}_{}{}{}", columns, depth, d, a == b ? a : a + "_" + b,
                 a_is_mn_major ? "_a_m_major" : "", b_is_mn_major ? "_b_n_major" : ""),
          90,
          format("{ .reg .pred p; setp.ne.b32 p, $accumulate, 0; "
                 "wgmma.mma_async.sync.aligned.m64n{}k{}.{}.{}.{} $d, $a, $b, p{}; }",
                 columns, depth, d, a, b, modes),
          {{"d", Updates, columns / 2 * sum.bytes() / 4, register_type(sum)},
           a_is_shared ? Operand{"a", Long} : Operand{"a", Reads, 4},
           {"b", Long},
           {"accumulate", Word}},
          false};
}

Instruction tma(const Expr& call) {
  std::vector<Operand> operands = {{"tile", Shared}, {"map", Pointer}};
  const bool multicasts = call->op == Op::TmaMulticast;
  if (call->op == Op::TmaLoad || multicasts) operands.push_back({"barrier", Shared});
  std::vector<std::string> coordinates;
  while (operands.size() + (multicasts ? 1 : 0) < call->args.size()) {
    operands.push_back({format("x{}", coordinates.size()), Word});
    coordinates.push_back("$" + operands.back().name);
  }
  if (multicasts) operands.push_back({"ranks", Word});
  const std::string_view pattern =
      multicasts ? "{ .reg .b16 mask; cvt.u16.u32 mask, $ranks; "
                   "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                   "[$tile], [$map, {{}}], [$barrier], mask; }"
      : call->op == Op::TmaLoad
          ? "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes [$tile], "
            "[$map, {{}}], [$barrier];"
      : call->op == Op::TmaStore
          ? "cp.async.bulk.tensor.{}d.global.shared::cta.bulk_group [$map, {{}}], [$tile];"
          : "cp.reduce.async.bulk.tensor.{}d.global.shared::cta.add.bulk_group [$map, {{}}], [$tile];";
  return {std::string(info(call->op).name), 90, format(pattern, coordinates.size(), join(coordinates)), operands};
}

Instruction describe(const Expr& call, const Target& target) {
  const auto row = [&](int first_sm, std::string ptx, std::vector<Operand> operands = {}) {
    return Instruction{std::string(info(call->op).name), first_sm, std::move(ptx), std::move(operands)};
  };
  const Operand barrier{"barrier", Shared}, groups{"kGroups", Constant}, count{"kCount", Constant};
  switch (call->op) {
    case Op::NamedSync: return row(80, "bar.sync $id, $threads;", {{"id", Word}, {"threads", Word}});
    case Op::NamedArrive: return row(80, "bar.arrive $id, $threads;", {{"id", Word}, {"threads", Word}});
    case Op::FenceMemory: return row(80, "fence.sc.gpu;");

    case Op::AwaitEarlierKernel: return row(90, "griddepcontrol.wait;");
    case Op::AdmitNextKernel: return row(90, "griddepcontrol.launch_dependents;");

    case Op::ClusterArrive: return row(90, "barrier.cluster.arrive;");
    case Op::ClusterWait: return row(90, "barrier.cluster.wait;");
    case Op::RemoteArrive:
      return row(90,
                 "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, $barrier, $rank; "
                 "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [remote]; }",
                 {barrier, {"rank", Word}});

    case Op::CpAsync: return cp_async(call);
    case Op::CpAsyncCommit: return row(80, "cp.async.commit_group;");
    case Op::CpAsyncWait: return row(80, "cp.async.wait_group $kGroups;", {groups});
    case Op::CpAsyncArrive: return row(80, "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$barrier];", {barrier});

    case Op::LoadMatrix:
    case Op::StoreMatrix: return move_matrices(call);
    case Op::Mma: return mma(call);

    case Op::Wgmma: return wgmma(call);
    case Op::WgmmaFence: return row(90, "wgmma.fence.sync.aligned;");
    case Op::WgmmaCommit: return row(90, "wgmma.commit_group.sync.aligned;");
    // ptxas would lift a wait over the work that is meant to hide the products. It moves nothing past a profiler's
    // event.
    case Op::WgmmaWait: return row(90, "pmevent 0; wgmma.wait_group.sync.aligned $kGroups;", {groups});

    case Op::MbarInit:
      return row(80, "mbarrier.init.shared::cta.b64 [$barrier], $arrivals;", {barrier, {"arrivals", Word}});
    case Op::MbarArrive: return row(80, "mbarrier.arrive.shared::cta.b64 _, [$barrier];", {barrier});
    case Op::MbarExpect:
      return row(90, "mbarrier.expect_tx.shared::cta.b64 [$barrier], $bytes;", {barrier, {"bytes", Word}});
    case Op::MbarArriveExpect:
      return row(90, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $bytes;", {barrier, {"bytes", Word}});
    case Op::MbarWait:
      return row(
          80,
          format("{ .reg .pred p; again: mbarrier.{}.parity.shared::cta.b64 p, [$barrier], $parity; @!p bra again; }",
                 target.has_tma() ? "try_wait" : "test_wait"),
          {barrier, {"parity", Word}});
    // An architecture without TMA has no asynchronous proxy to order.
    case Op::FenceProxyAsync: return row(80, target.has_tma() ? "fence.proxy.async.shared::cta;" : "");

    case Op::TmaLoad:
    case Op::TmaMulticast:
    case Op::TmaStore:
    case Op::TmaAdd: return tma(call);
    case Op::TmaCommit: return row(90, "cp.async.bulk.commit_group;");
    case Op::TmaWait: return row(90, "cp.async.bulk.wait_group.read $kGroups;", {groups});
    case Op::TmaWaitWritten: return row(90, "cp.async.bulk.wait_group $kGroups; fence.proxy.async.global;", {groups});
    case Op::TmaPrefetchMap: return row(90, "prefetch.tensormap [$map];", {{"map", Pointer}});

    case Op::GrowRegisters: return row(90, "setmaxnreg.inc.sync.aligned.u32 $kCount;", {count});
    case Op::ShrinkRegisters: return row(90, "setmaxnreg.dec.sync.aligned.u32 $kCount;", {count});
    default: TW_UNREACHABLE();
  }
}

Code as_array_of(Type type, const Expr& first, const Code& pointer) {
  return first->buffer->type == type ? pointer : pointer_to(scalar_name(type.scalar), pointer);
}

/// Breaks `text` at spaces into lines of a readable length, with `seam` between them.
std::string fold(std::string_view text, std::string_view seam) {
  constexpr size_t kWidth = 100;
  std::string folded;
  while (text.size() > kWidth) {
    const size_t cut = text.rfind(' ', kWidth);
    if (cut == std::string_view::npos) break;
    folded.append(text.substr(0, cut)).append(seam);
    text.remove_prefix(cut + 1);
  }
  return folded.append(text);
}

/// Collects a helper function and its call, an operand at a time.
class Wrapper {
 public:
  void add(const Operand& operand, const Expr& value, Callback<Code(const Expr&)> print) {
    const std::string& name = operand.name;
    switch (operand.kind) {
      case Settled: return;
      case Constant:
        template_parameters_.push_back("int " + name);
        constants_.push_back(convert(kInt32, print(value)));
        places_[name] = bind("n", name);
        return;
      case Shared: return pass("const void*", name, print(value), bind("r", format("tw::shared_address({})", name)));
      case Global:
        return pass("const void*", name, print(value), bind("l", format("__cvta_generic_to_global({})", name)));
      case Pointer: return pass("const void*", name, print(value), bind("l", name));
      case Word: return pass("int", name, print(value), bind("r", name));
      case Long: return pass("uint64_t", name, print(value), bind("l", name));
      case Reads:
      case Writes:
      case Updates: return add_registers(operand, value, print(value));
    }
  }

  Code finish(const Instruction& instruction, Library& library) const {
    std::vector<std::string> sections = {join(outputs_), join(inputs_), instruction.orders_memory ? "\"memory\"" : ""};
    if (sections.back().empty()) sections.pop_back();
    const std::string ptx = fold(with_places(instruction.ptx), " \"\n               \"");
    std::string statement = "asm volatile(\"" + ptx + "\"";
    const bool is_long = ptx.size() + sections[0].size() + sections[1].size() > 80;
    for (const std::string& section : sections) {
      statement += is_long ? "\n               :" : " :";
      if (!section.empty()) statement += " " + fold(section, "\n                 ");
    }
    const bool is_template = !constants_.empty();
    const std::string name = library.function("void", instruction.helper, join(parameters_), {statement + ");"},
                                              is_template ? format("template <{}>\n", join(template_parameters_)) : "");
    return invoke(kVoid, is_template ? format("{}<{}>", name, join(constants_)) : name, arguments_);
  }

 private:
  /// Returns the assembler's name for the value.
  std::string bind(std::string_view constraint, std::string_view value) {
    const bool is_output = constraint.size() > 1;
    TW_CHECK(!is_output || inputs_.empty());
    const size_t number = outputs_.size() + inputs_.size();
    (is_output ? outputs_ : inputs_).push_back(format("\"{}\"({})", constraint, value));
    return format("%{}", number);
  }

  void pass(std::string_view type, const std::string& name, Code argument, std::string place) {
    parameters_.push_back(format("{} {}", type, name));
    arguments_.push_back(std::move(argument));
    places_[name] = std::move(place);
  }

  void add_registers(const Operand& operand, const Expr& first, const Code& pointer) {
    const Type type = operand.type;
    const std::string_view role = operand.kind == Writes ? "=" : operand.kind == Updates ? "+" : "";
    const std::string constraint = format("{}{}", role, constraint_of(type));
    std::vector<std::string> places;
    places.reserve(operand.registers);
    for (int i = 0; i < operand.registers; ++i) places.push_back(bind(constraint, format("{}[{}]", operand.name, i)));
    pass(format("{}{}*", operand.kind == Reads ? "const " : "", scalar_name(type.scalar)), operand.name,
         as_array_of(type, first, pointer), "{" + join(places) + "}");
  }

  std::string with_places(std::string_view ptx) const {
    std::string text;
    size_t copied = 0;
    for_each_word(ptx, [&](size_t position, std::string_view word) {
      if (position == 0 || ptx[position - 1] != '$') return;
      text.append(ptx.substr(copied, position - 1 - copied)).append(places_.at(std::string(word)));
      copied = position + word.size();
    });
    return text.append(ptx.substr(copied));
  }

  std::vector<std::string> template_parameters_, parameters_, outputs_, inputs_;
  Codes constants_, arguments_;
  std::map<std::string, std::string> places_;
};

}  // namespace

Code call_instruction(const Expr& call, Library& library, Callback<Code(const Expr&)> print) {
  const Instruction instruction = describe(call, library.target());
  if (library.target().sm < instruction.first_sm) {
    throw KernelError({},
                      format("{} needs sm_{}, but the target is {}", instruction.helper, instruction.first_sm,
                             library.target().arch()),
                      "compile for a later architecture");
  }
  Wrapper wrapper;
  for (size_t i = 0; i < instruction.operands.size(); ++i) wrapper.add(instruction.operands[i], call->args[i], print);
  return wrapper.finish(instruction, library);
}

Code as_registers(const Expr& first, const Code& pointer) {
  return as_array_of(register_type(first->buffer->type), first, pointer);
}

}  // namespace tw::cuda
