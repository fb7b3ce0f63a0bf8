#include "lower/outline.h"

#include <algorithm>
#include <numeric>

#include "arith/speculation.h"
#include "ir/effects.h"
#include "ir/evaluate.h"

namespace tw {
namespace {

using Lockstep = Body::Lockstep;

Threads warp_of(int thread) { return Threads(~uint32_t{0}) << static_cast<size_t>(thread - thread % kWarpSize); }

/// Answers questions about expressions by trying every thread.
class ThreadValues {
 public:
  explicit ThreadValues(const Kernel& kernel) : thread_(kernel.thread), count_(kernel.thread_count()) {
    Column& indices = points_[thread_] = Column(count_);
    std::iota(indices.begin(), indices.end(), 0);
  }

  /// The value in each thread, if it depends on the thread index and nothing else.
  std::optional<Column> of(const Expr& e) const {
    const auto is_other = [&](const Expr& node) { return node->op == Op::Var && node != thread_; };
    if (!is_timeless(e) || !uses(e, thread_) || any_node(e, is_other)) return std::nullopt;
    return evaluate(e, points_, count_);
  }

  /// Those of `present` in which `condition` may be `outcome`.
  Threads where(const Expr& condition, bool outcome, const Threads& present) const {
    const Exprs& args = condition->args;
    if (condition->op == Op::Not) return where(args[0], !outcome, present);
    if (condition->op == Op::And || condition->op == Op::Or) {
      const Threads a = where(args[0], outcome, present), b = where(args[1], outcome, present);
      return (condition->op == Op::And) == outcome ? a & b : a | b;
    }
    if (condition->op == Op::TeamLeader && present.any()) {
      const Threads leader = Threads().set(first_thread(present));
      return outcome ? leader : present & ~leader;
    }
    Threads found = present;
    if (const std::optional<Column> values = of(condition)) {
      for (int t = 0; t < count_; ++t) found[t] = found[t] && ((*values)[t] != 0) == outcome;
    }
    return found;
  }

 private:
  Expr thread_;
  int count_;
  Points points_;
};

/// Makes the steps, and finds which threads may reach each.
class Builder {
 public:
  explicit Builder(const ThreadValues& values) : values_(values) {}

  /// `threads` becomes those that may reach the end.
  Body build(const Stmt& s, Scope scope, Threads& threads, Threads alive) {
    Body body{.stmt = s, .threads = threads};
    for (const Stmt& member : statements_of(s)) {
      Step step{.stmt = member, .scope = scope, .threads = threads, .alive = alive, .index = next_++};
      if (const If* branch = as<If>(member)) {
        const Expr condition = scope.facts.expand(branch->condition);
        Threads taken = values_.where(condition, true, threads), other = values_.where(condition, false, threads);
        const bool selects = taken != threads || other != threads;
        step.is_role = selects && has_handshakes(member, is_whole_warps(taken));
        step.bodies.push_back(build(branch->then_body, scope.given(branch->condition), taken, alive));
        step.bodies.push_back(build(branch->else_body, scope.given(negation(branch->condition)), other, alive));
        threads = taken | other;
      } else if (as<For>(member) || as<While>(member)) {
        Threads inside = threads;
        for_bodies(member, [&](const Stmt& inner) {
          step.bodies.push_back(build(inner, as<For>(member) ? scope.inside(member) : scope, inside, alive));
        });
      } else if (as<Jump>(member)) {
        threads.reset();
      }
      if (threads != step.threads && !any_stmt(member, stays_in_kernel)) alive &= threads | ~step.threads;
      step.last = next_ - 1;
      body.steps.push_back(std::move(step));
      scope.pass(member);
    }
    return body;
  }

 private:
  /// An arrival by one elected thread makes no role, but one by whole warps does.
  static bool has_handshakes(const Stmt& s, bool whole_warps) {
    return contains_trait(s, whole_warps ? Trait::Handshake | Trait::Arrival : Trait::Handshake);
  }

  static constexpr auto stays_in_kernel = [](const Stmt& s) {
    return as<Jump>(s) != nullptr && as<Jump>(s)->kind != Jump::Kind::ExitThread;
  };

  const ThreadValues& values_;
  int next_ = 0;
};

/// Finds where threads part ways. It starts from the hope that they never do, and repeats until nothing changes.
class Uniformity {
 public:
  explicit Uniformity(const ThreadValues& values) : values_(values) {}

  void settle(Body& root) {
    do {
      changed_ = false;
      visit(root, {}, true, nullptr);
    } while (changed_);
  }

 private:
  /// `anchor` is the team of the nearest body that is Together. `as_one`: the body's threads all enter or none does.
  void visit(Body& body, const Threads& anchor, bool as_one, const Step* loop) {
    const bool together = body.lockstep == Lockstep::Together;
    for (Step& step : body.steps) {
      step.team = together ? step.threads : anchor;
      if (step.is_branch()) {
        visit_branch(step, body.lockstep, as_one, loop);
      } else if (step.is_loop()) {
        visit_loop(step, body.lockstep, as_one);
      } else if (const Let* let = as<Let>(step.stmt)) {
        const bool shared = (together || is_speculable(let->value)) && is_uniform(let->value, step);
        narrow(variables_, let->var, shared ? step.team : Threads());
      } else if (const Jump* jump = as<Jump>(step.stmt)) {
        const bool parts = loop != nullptr && (!as_one || step.threads != loop->threads);
        if (parts && jump->kind != Jump::Kind::ExitThread) changed_ |= left_early_.insert(loop->index).second;
      } else {
        note_private_writes(step, as_one);
      }
    }
  }

  void visit_branch(Step& step, Lockstep outer, bool as_one, const Step* loop) {
    const Expr condition = step.scope.facts.expand(as<If>(step.stmt)->condition);
    step.diverges = !agrees(condition, step.team);
    for (Body& arm : step.bodies) {
      const bool whole = (as_one && selects_whole(condition, &arm == step.bodies.data(), arm.threads)) ||
                         std::any_of(arm.steps.begin(), arm.steps.end(), needs_whole_team);
      const bool has_barrier =
          arm.threads == step.alive || is_whole_warps(arm.threads) || is_within_a_warp(arm.threads);
      arm.lockstep = whole && has_barrier           ? Lockstep::Together
                     : outer == Lockstep::Unordered ? outer
                                                    : Lockstep::Lifted;
      visit(arm, step.team, whole, loop);
    }
  }

  void visit_loop(Step& step, Lockstep outer, bool as_one) {
    bool uniform = !left_early_.contains(step.index);
    bool liftable = as<For>(step.stmt) != nullptr && !any_stmt(step.stmt, [](const Stmt& s) { return as<Jump>(s); });
    for_own_exprs(step.stmt, [&](const Expr& bound) {
      uniform = uniform && is_uniform(bound, step);
      liftable = liftable && is_speculable(bound);
    });
    uniform = uniform || needs_whole_team(step);
    Body& body = step.bodies[0];
    body.lockstep = uniform && (outer == Lockstep::Together || liftable) ? outer : Lockstep::Unordered;
    if (const For* serial = as<For>(step.stmt)) narrow(variables_, serial->var, uniform ? step.team : Threads());
    visit(body, step.team, as_one && uniform, &step);
  }

  void note_private_writes(const Step& step, bool as_one) {
    const Store* store = as<Store>(step.stmt);
    const bool alike = store != nullptr && as_one && is_uniform(store->value, step) && is_uniform(store->target, step);
    walk_exprs(step.stmt, [&](const Expr& e) {
      if (e->op != Op::Address || e->buffer->space != Space::Local || !writes(e->access)) return;
      narrow(cells_, storage_of(e->buffer), alike ? step.threads : Threads());
    });
  }

  /// The author vouches for the conditions around a tile operation or a barrier.
  static bool needs_whole_team(const Step& step) {
    return any_stmt(step.stmt, [](const Stmt& s) { return is_collective(s); }) ||
           contains_op(step.stmt, {Op::SyncBlock, Op::SyncCount, Op::SyncGrid});
  }

  /// Is `condition` equal to `outcome` in all of `threads`, which are those where it may be, or in none?
  bool selects_whole(const Expr& condition, bool outcome, const Threads& threads) const {
    const Exprs& args = condition->args;
    if (condition->op == Op::Not) return selects_whole(args[0], !outcome, threads);
    if (condition->op == (outcome ? Op::And : Op::Or)) {
      return selects_whole(args[0], outcome, threads) && selects_whole(args[1], outcome, threads);
    }
    return condition->op == Op::TeamLeader || agrees(condition, threads);
  }

  bool is_uniform(const Expr& e, const Step& step) const { return agrees(step.scope.facts.expand(e), step.team); }

  /// Has `e` one value in all of `threads`?
  bool agrees(const Expr& e, const Threads& threads) const {
    if (threads.count() <= 1 || e->op == Op::SyncCount) return true;
    if (const std::optional<Column> values = values_.of(e)) {
      const int64_t first = (*values)[first_thread(threads)];
      for (size_t t = 0; t < values->size(); ++t) {
        if (threads[t] && (*values)[t] != first) return false;
      }
      return true;
    }
    if (e->op == Op::Var) return is_shared_by(variables_, e, threads);
    if (e->op == Op::Load && !is_shared_by(cells_, storage_of(e->buffer), threads)) return false;
    if (e->op == Op::Extern ? e->purity != Purity::Pure : info(e->op).purity != Purity::Pure) return false;
    return std::all_of(e->args.begin(), e->args.end(), [&](const Expr& arg) { return agrees(arg, threads); });
  }

  /// The threads that hold the same value. What has no entry is the same in all.
  template <class Key>
  using Agreement = std::map<Key, Threads, ByAge>;

  template <class Key>
  static bool is_shared_by(const Agreement<Key>& agreement, const Key& key, const Threads& threads) {
    const auto found = agreement.find(key);
    return found == agreement.end() || includes(found->second, threads);
  }

  template <class Key>
  void narrow(Agreement<Key>& agreement, const Key& key, const Threads& threads) {
    Threads& agreeing = agreement.try_emplace(key, ~Threads()).first->second;
    changed_ |= !includes(threads, agreeing);
    agreeing &= threads;
  }

  const ThreadValues& values_;
  Agreement<Expr> variables_;
  Agreement<Buffer> cells_;
  std::set<int> left_early_;  ///< Loops that only some threads break or continue.
  bool changed_ = false;
};

}  // namespace

int first_thread(const Threads& threads) {
  int thread = 0;
  while (!threads.test(thread)) ++thread;
  return thread;
}

bool is_whole_warps(const Threads& threads) {
  for (int first = 0; first < kMaxThreadsPerBlock; first += kWarpSize) {
    if ((threads & warp_of(first)).count() % kWarpSize != 0) return false;
  }
  return true;
}

bool is_within_a_warp(const Threads& threads) {
  return threads.none() || includes(warp_of(first_thread(threads)), threads);
}

Body outline(const Kernel& kernel, const Context& context) {
  const ThreadValues values(kernel);
  Threads threads = ~(~Threads() << kernel.thread_count());
  Body root = Builder(values).build(kernel.body, context.scope(kernel), threads, threads);
  Uniformity(values).settle(root);
  return root;
}

void walk(const Body& body, Callback<void(const Step&)> visitor) {
  for (const Step& step : body.steps) {
    visitor(step);
    for (const Body& inner : step.bodies) walk(inner, visitor);
  }
}

Stmt rebuild(const Body& body, Callback<Stmt(const Step&, const Stmt&)> rewriter) {
  Stmts stmts;
  for (const Step& step : body.steps) {
    auto inner = step.bodies.begin();
    const auto next_body = [&](const Stmt&) { return rebuild(*inner++, rewriter); };
    stmts.push_back(rewriter(step, step.bodies.empty() ? step.stmt : map_bodies(step.stmt, next_body)));
  }
  return stmts == statements_of(body.stmt) ? body.stmt : seq(std::move(stmts));
}

}  // namespace tw
