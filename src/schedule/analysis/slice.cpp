#include "schedule/analysis/slice.h"

#include <algorithm>

#include "ir/effects.h"

namespace tw {
namespace {

class Slicer {
 public:
  explicit Slicer(SliceTarget target) : target_(target) {}

  Stmt run(const Stmt& body) {
    for (;;) {
      const size_t known = vars_.size() + cells_.size();
      Stmt kept = keep(body).code;
      walk_exprs(kept, [&](const Expr& e) {
        if (e->op == Op::Var) vars_.insert(e);
        if (e->op == Op::Load && e->buffer->space == Space::Local) cells_.insert(storage_of(e->buffer));
      });
      if (vars_.size() + cells_.size() == known) return kept;
    }
  }

 private:
  /// Jumps and assumptions are kept in `code`, but are no reason to keep the loop around them.
  struct Part {
    Stmt code = nothing();
    bool matters = false;
  };

  Part keep(const Stmt& s) const {
    if (Stmt replacement = target_(s)) return {replacement, true};
    if (const Let* let = as<Let>(s)) return vars_.contains(let->var) ? Part{s, false} : Part{};
    if (const Store* store = as<Store>(s)) {
      return cells_.contains(storage_of(store->target->buffer)) ? Part{s, true} : Part{};
    }
    if (const Jump* jump = as<Jump>(s)) return {s, jump->kind == Jump::Kind::ExitThread};
    if (const Expr assumption = as_call(s, Op::Assume)) {
      const VarSet vars = vars_of(assumption);
      const bool usable = std::includes(vars_.begin(), vars_.end(), vars.begin(), vars.end(), ByAge());
      return usable && is_timeless(assumption->args[0]) ? Part{s, false} : Part{};
    }
    const bool repeats = as<For>(s) != nullptr || as<While>(s) != nullptr;
    if (!repeats && as<Seq>(s) == nullptr && as<If>(s) == nullptr) return {};

    Part part;
    part.code = map_bodies(s, [&](const Stmt& body) {
      const Part inner = keep(body);
      part.matters |= inner.matters;
      return inner.code;
    });
    if (part.matters || as<Seq>(s) != nullptr) return part;
    const bool jumps = any_stmt(part.code, [](const Stmt& node) { return as<Jump>(node) != nullptr; });
    return jumps && !repeats ? part : Part{};
  }

  SliceTarget target_;
  VarSet vars_;
  BufferSet cells_;
};

}  // namespace

Dependence::Dependence(const Stmt& body, VarSet vars, BufferSet buffers)
    : vars_(std::move(vars)), buffers_(std::move(buffers)) {
  // What a pass reaches, it marks, so a pass that marks nothing has found everything.
  for (size_t known = 0;; known = reached_.size()) {
    spread(body, false, nullptr);
    if (reached_.size() == known) break;
  }
}

bool Dependence::reaches(const Expr& e) const {
  return e->purity != Purity::Pure || any_node(e, [&](const Expr& node) {
           if (node->op == Op::Var) return vars_.contains(node);
           return node->op == Op::Load && buffers_.contains(storage_of(node->buffer));
         });
}

void Dependence::spread(const Stmt& s, bool controlled, const StmtNode* loop) {
  bool reached = controlled || reached_.contains(s.get());
  for_own_exprs(s, [&](const Expr& e) { reached = reached || reaches(e); });
  // Only a plain store gives a local buffer a value that another thread could compute as well.
  if (reached || as<Store>(s) == nullptr) {
    for_own_exprs(s, [&](const Expr& e) {
      walk(e, [&](const Expr& node) {
        if (node->op != Op::Address || node->buffer->space != Space::Local || !writes(node->access)) return;
        buffers_.insert(storage_of(node->buffer));
        reached = true;
      });
    });
  }
  const bool is_parallel = as<Parallel>(s) != nullptr;
  if (is_parallel && !reached) {
    const Effects effects = effects_of(s);
    reached =
        std::any_of(effects.uses.begin(), effects.uses.end(), [&](const Expr& var) { return vars_.contains(var); }) ||
        std::any_of(effects.reads.begin(), effects.reads.end(),
                    [&](const Buffer& read) { return buffers_.contains(read); });
  }
  if (reached) {
    reached_.insert(s.get());
    if (const Let* let = as<Let>(s)) vars_.insert(let->var);
    if (const Jump* jump = as<Jump>(s)) {
      exit_ |= jump->kind == Jump::Kind::ExitThread;
      if (loop != nullptr) reached_.insert(loop);
    }
  }
  const bool repeats = as<For>(s) != nullptr || as<While>(s) != nullptr || is_parallel;
  for_bodies(s, [&](const Stmt& body) { spread(body, reached || is_parallel, repeats ? s.get() : loop); });
}

Stmt slice(const Stmt& body, SliceTarget target) { return Slicer(target).run(body); }

VarSet bound_in(const Stmt& s) {
  VarSet bound;
  walk(s, [&](const Stmt& node) {
    if (const Let* let = as<Let>(node)) bound.insert(let->var);
    if (const For* loop = as<For>(node)) bound.insert(loop->var);
  });
  return bound;
}

}  // namespace tw
