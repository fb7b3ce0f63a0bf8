#include "schedule/survey.h"

#include <algorithm>
#include <sstream>

namespace tw {
namespace {

/// Does `s` wait for something that another block does?
bool waits_for_blocks(const Stmt& s, const BufferSet& read_only) {
  const auto is_written = [&](const Expr& e) {
    return is_access(e) && e->buffer->space == Space::Global && !read_only.contains(storage_of(e->buffer));
  };
  const auto is_ordered = [](const Expr& e) {
    return e->op == Op::SyncGrid || e->op == Op::AtomicLoad || e->op == Op::AtomicStore ||
           (is_atomic(e->op) && !is_zero(e->args.back()));
  };
  const auto polls = [&](const Stmt& node) {
    const While* loop = as<While>(node);
    if (loop == nullptr) return false;
    return any_node(loop->condition, is_written) || any_expr(loop->body, [&](const Expr& e) {
             return (e->op == Op::Load && is_written(e)) || is_atomic(e->op);
           });
  };
  return any_expr(s, is_ordered) || any_stmt(s, polls);
}

/// Might the call meet other threads, or read a hardware index? Not if it gets no way into global memory, and `source`
/// holds all of the code that it runs, CUDA's own functions apart, and never spells any of the other ways.
bool may_see_hardware(const Expr& call, const std::string& source) {
  const auto leaves_block = [](const Expr& e) {
    return e->op == Op::Address ? e->buffer->space == Space::Global : e->type.bits() == 64;
  };
  if (std::any_of(call->args.begin(), call->args.end(), leaves_block)) return true;
  constexpr auto kTelltales =
      std::to_array<std::string_view>({"#", "\\\n", "\\x", "sync", "Sync", "bar", "block", "grid", "cluster", "ctaid",
                                       "ntid", "maxnreg", "exit", "atom", "while"});
  std::string code;
  std::istringstream lines(source);
  for (std::string line; std::getline(lines >> std::ws, line);) {
    const bool is_remark = line.starts_with("//") || line.starts_with("#pragma unroll");
    if (!is_remark || line.find("*/") != std::string::npos) code += line + '\n';
  }
  const auto is_spelled = [&](std::string_view word) { return code.find(word) != std::string::npos; };
  return !is_spelled(call->text + "(") || std::any_of(kTelltales.begin(), kTelltales.end(), is_spelled);
}

}  // namespace

Survey Survey::of(const Kernel& kernel, const Context& context) {
  const Stmt& body = kernel.body;
  const Effects effects = effects_of(body);
  // ldmatrix reads one row at its address, which it can as well do in a ring's slot.
  const Stmt unseen = rewrite(body, [](const Stmt& s) { return as_call(s, Op::LoadMatrix) ? nothing() : s; });
  Survey survey{.escaping = escaping_buffers(unseen), .exits = effects.jumps};
  survey.opaque =
      context.options.source_is_edited || any_expr(body, [&](const Expr& e) {
        return e->op == Op::Extern && e->purity != Purity::Pure && may_see_hardware(e, kernel.imported_source);
      });
  for (const Buffer& buffer : effects.reads) {
    const auto overlaps = [&](const Buffer& written) { return context.may_overlap(buffer, written); };
    if (buffer->space == Space::Global && std::none_of(effects.writes.begin(), effects.writes.end(), overlaps)) {
      survey.read_only.insert(buffer);
    }
  }
  // A view whose shape the kernel computes can be read only where those values are bound.
  VarSet bound;
  walk_each<Let>(body, [&](const Stmt&, const Let& let) { bound.insert(let.var); });
  walk_each<For>(body, [&](const Stmt&, const For& serial) { bound.insert(serial.var); });
  walk_exprs(body, [&](const Expr& e) {
    if (!is_access(e) || !e->buffer->base) return;
    const auto is_computed = [&](const Expr& part) { return uses_any(part, bound) || !is_timeless(part); };
    if (std::any_of(e->buffer->shape.begin(), e->buffer->shape.end(), is_computed) ||
        std::any_of(e->buffer->strides.begin(), e->buffer->strides.end(), is_computed))
      survey.read_only.erase(e->buffer->base);
  });
  survey.communicates = waits_for_blocks(body, survey.read_only) || kernel.cluster_size() > 1 ||
                        contains_op(body, {Op::FenceMemory, Op::AwaitEarlierKernel, Op::AdmitNextKernel});
  survey.own_barriers = contains_op(
      body, {Op::SyncCount, Op::NamedSync, Op::NamedArrive, Op::MbarInit, Op::MbarArrive, Op::MbarExpect,
             Op::MbarArriveExpect, Op::MbarWait, Op::CpAsyncArrive, Op::GrowRegisters, Op::ShrinkRegisters});
  survey.own_async_copies = contains_op(body, {Op::CpAsync, Op::CpAsyncCommit, Op::CpAsyncWait});
  survey.own_bulk_copies = contains_op(body, {Op::TmaCommit, Op::TmaWait});
  survey.own_async_products = contains_op(body, {Op::Wgmma, Op::WgmmaCommit, Op::WgmmaWait});
  walk(body, context.scope(kernel), [&](const Stmt& s, const Scope& scope) {
    const bool in_team = scope.gapped || scope.team != Team{0, kernel.thread_count()};
    survey.own_barriers |= in_team && (is_collective(s) || as_call(s, Op::SyncBlock));
    survey.own_barriers |= as<Parallel>(s) != nullptr && contains_op(s, {Op::SyncBlock});
    if (const Copy* copy = as<Copy>(s)) survey.own_bulk_copies |= copy->mode == Copy::Mode::Bulk;
    if (const Gemm* gemm = as<Gemm>(s)) survey.own_async_products |= gemm->asynchronous;
  });
  return survey;
}

bool is_wgmma(const Stmt& s) {
  const Gemm* gemm = as<Gemm>(s);
  return gemm != nullptr && gemm->instruction == Gemm::Instruction::Wgmma;
}

bool has_product(const Stmt& s) {
  return any_stmt(s, [](const Stmt& node) { return as<Gemm>(node) != nullptr; });
}

bool is_pipelined(const Stmt& s) {
  const For* loop = as<For>(s);
  return loop != nullptr && loop->kind == For::Kind::Pipelined;
}

}  // namespace tw
