#include <algorithm>

#include "lower/lower.h"
#include "lower/outline.h"

namespace tw {
namespace {

/// Gives each team a hardware barrier of its own.
class BarrierIds {
 public:
  BarrierIds(const Kernel& kernel, const Body& root) : kernel_(kernel) {
    taken_.set(0);  // The block's.
    walk(root, [&](const Step& step) {
      const Eval* eval = as<Eval>(step.stmt);
      if (eval == nullptr || (eval->value->op != Op::NamedSync && eval->value->op != Op::NamedArrive)) return;
      const Range ids = step.scope.facts.range(eval->value->args[0]);
      for (int id = 0; id < kNamedBarriers; ++id) taken_[id] = taken_[id] || (ids.min <= id && id <= ids.max);
    });
  }

  int of(const Threads& team, SourceLoc loc) {
    for (const auto& [threads, id] : given_) {
      if (threads == team) return id;
    }
    for (int id = 0; id < kNamedBarriers; ++id) {
      if (taken_[id]) continue;
      taken_.set(id);
      given_.emplace_back(team, id);
      return id;
    }
    throw OutOfRoom(loc,
                    format("the {} threads that run this line need a barrier, but `{}` may use all {} barrier ids",
                           team.count(), kernel_.name, kNamedBarriers),
                    "use fewer named barriers, with ids whose range is known when compiling");
  }

 private:
  const Kernel& kernel_;
  std::bitset<kNamedBarriers> taken_;
  std::vector<std::pair<Threads, int>> given_;
};

Stmt barrier_of(const Step& step, BarrierIds& ids) {
  const SourceLoc loc = step.stmt->loc;
  const Threads& team = step.threads;
  if (team.none()) return nothing();
  if (team == step.alive) return eval(loc, Op::SyncBlock);
  const int first = first_thread(team), count = static_cast<int>(team.count());
  if (is_within_a_warp(team)) {
    const Threads lanes = team >> static_cast<size_t>(first - first % kWarpSize);
    return eval(loc, Op::SyncWarp, {make_int(static_cast<int64_t>(lanes.to_ulong()), kUInt32)});
  }
  if (is_whole_warps(team)) return eval(loc, Op::NamedSync, {ids.of(team, loc), count});
  throw KernelError(
      loc,
      format("this line needs a barrier among {} threads, starting at thread {}, but a barrier joins whole "
             "warps or the lanes of one warp",
             count, first),
      "make the condition on the thread index select a multiple of 32 threads, or move the line out of it");
}

}  // namespace

void resolve_teams(Kernel& kernel, const Context& context) {
  if (!contains_op(kernel.body, {Op::SyncTeam, Op::TeamLeader})) return;
  const Body root = outline(kernel, context);
  BarrierIds ids(kernel, root);
  kernel.body = rebuild(root, [&](const Step& step, const Stmt& s) {
    if (as_call(s, Op::SyncTeam)) return barrier_of(step, ids);
    if (!contains_op(s, {Op::TeamLeader})) return s;
    const Expr leads = step.threads.any() ? eq(kernel.thread, first_thread(step.threads)) : make_bool(false);
    return rewrite_exprs(s, [&](const Expr& e) { return e->op == Op::TeamLeader ? leads : e; });
  });
}

}  // namespace tw
