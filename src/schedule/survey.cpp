#include "schedule/survey.h"

#include <algorithm>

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

/// The span of statements, numbered in order and in halves, over which each register buffer holds a value.
class Lifetimes {
 public:
  explicit Lifetimes(const Stmt& body) {
    visit(body);
    for (const auto& [first, last] : loops_) {
      for (auto& [buffer, life] : lives_) {
        const bool starts_inside = first <= life.first && life.first <= last;
        if (starts_inside && life.starts_with_read) life = {first, std::max(life.last, last), true};
        if (life.first < first && first <= life.last) life.last = std::max(life.last, last);
      }
    }
  }

  int peak(const Kernel& kernel) const {
    std::vector<int64_t> bits(position_ + 2);
    for (const auto& [buffer, life] : lives_) {
      const TableRef& table = kernel.placement(buffer).table;
      const int64_t held = (table ? table->columns : element_count(buffer)) * buffer->type.bits();
      for (int at = life.first; at <= life.last; ++at) bits[at] += held;
    }
    return static_cast<int>(*std::max_element(bits.begin(), bits.end()) / 32);
  }

 private:
  struct Life {
    int first;
    int last;
    bool starts_with_read;
  };

  void visit(const Stmt& s) {
    const int first = position_ += 2;
    const bool repeats = as<For>(s) != nullptr || as<While>(s) != nullptr;
    if (repeats || as<Seq>(s) != nullptr || as<If>(s) != nullptr) {
      for_bodies(s, [&](const Stmt& body) { visit(body); });
      if (repeats) loops_.emplace_back(first, position_ + 1);
      return;
    }
    const Effects effects = effects_of(s);
    for (const BufferSet* touched : {&effects.reads, &effects.writes}) {
      for (const Buffer& buffer : *touched) {
        if (buffer->space != Space::Fragment && buffer->space != Space::Local) continue;
        // An elementwise loop can put its results in the registers of operands that it uses up.
        const bool is_read = touched == &effects.reads, in_place = as<Parallel>(s) != nullptr;
        Life& life =
            lives_.try_emplace(buffer, Life{in_place && !is_read ? first + 1 : first, 0, is_read}).first->second;
        life.last = in_place && is_read ? first : first + 1;
      }
    }
  }

  int position_ = 0;
  std::map<Buffer, Life, ByAge> lives_;
  std::vector<std::pair<int, int>> loops_;  ///< Inner ones first.
};

}  // namespace

Survey Survey::of(const Kernel& kernel, const Context& context) {
  const Stmt& body = kernel.body;
  const Effects effects = effects_of(body);
  // ldmatrix reads one row at its address, which it can as well do in a ring's slot.
  const Stmt unseen = rewrite(body, [](const Stmt& s) { return as_call(s, Op::LoadMatrix) ? nothing() : s; });
  Survey survey{.escaping = escaping_buffers(unseen), .opaque = effects.opaque, .exits = effects.jumps};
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

int live_registers(const Stmt& body, const Kernel& kernel) { return Lifetimes(body).peak(kernel); }

int live_registers_with(const Stmt& original, const Stmt& replacement, const Kernel& kernel) {
  return live_registers(rewrite(kernel.body, [&](const Stmt& s) { return s == original ? replacement : s; }), kernel);
}

int64_t shared_bytes(const Buffer& buffer, const Kernel& kernel) {
  const std::optional<IndexMap>& map = kernel.placement(buffer).map;
  const int64_t elements = map ? as_int(map->size).value_or(element_count(buffer)) : element_count(buffer);
  return (elements * buffer->type.bits() + 7) / 8;
}

}  // namespace tw
