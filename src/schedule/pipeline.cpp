// Pipelines a loop within one team: each iteration starts the copies of a later one, and waits for its own.

#include <algorithm>

#include "schedule/slice.h"
#include "schedule/steps.h"

namespace tw {
namespace {

class Pipeliner {
 public:
  Pipeliner(Kernel& kernel, const Context& context, const Survey& survey)
      : kernel_(kernel), context_(context), survey_(survey), picked_(pick_loads(kernel, context, survey)) {}

  Stmt pipeline(const Stmt& s) {
    const For& loop = *as<For>(s);
    const auto refuse = [&](const std::string& why) {
      context_.report.refused(s->loc, "pipeline", "no load runs ahead: " + why);
      return s;
    };
    if (!context_.options.async_copy) return refuse("an option forbids asynchronous copies");
    if (survey_.own_async_copies) return refuse("the kernel counts its own groups of asynchronous copies");
    if (contains_op(loop.body, {Op::CpAsyncWait})) return refuse("a loop inside this one is pipelined");
    if (effects_of(loop.body).jumps) return refuse("an iteration may end early");
    const BufferSet tiles = tiles_ahead(loop);
    if (tiles.empty()) {
      return refuse(
          "no copy fills a shared buffer from memory that the kernel only reads, at a place known in advance");
    }
    const int depth = choose_depth(loop, tiles);
    if (depth < 2) return refuse("a second stage does not fit in shared memory");
    for (const Buffer& tile : tiles) {
      context_.report.chose(s->loc, "pipeline", format("`{}` is loaded ahead, in a ring of {}", tile->name, depth));
    }
    return build(s->loc, loop, tiles, depth);
  }

 private:
  /// The buffers that each iteration loads at most once, from a place that needs nothing that the loop writes.
  BufferSet tiles_ahead(const For& loop) const {
    const Effects effects = effects_of(loop.body);
    BufferSet changing = effects.writes;
    for (const Buffer& buffer : effects.reads) {
      const bool others_may_write =
          buffer->space == Space::Global ? !survey_.is_read_only(buffer) : buffer->space == Space::Shared;
      if (others_may_write || survey_.escaping.contains(buffer)) changing.insert(buffer);
    }
    const Dependence on_results(loop.body, {kernel_.thread}, std::move(changing));
    BufferSet tiles, refused;
    walk(loop.body, [&](const Stmt& s) {
      if (as<For>(s) != nullptr || as<While>(s) != nullptr) refused.merge(effects_of(s).writes);
      const Buffer tile = loaded_by(s, picked_);
      if (tile && (!tiles.insert(tile).second || on_results.reaches(s))) refused.insert(tile);
    });
    std::erase_if(tiles, [&](const Buffer& tile) { return refused.contains(tile); });
    return tiles;
  }

  int choose_depth(const For& loop, const BufferSet& tiles) const {
    if (context_.restraint >= kNoRings) return 1;
    // Where residency matters, the kernel takes no more memory than the author allowed for.
    const bool may_deepen = context_.restraint < kNoExtraStages && !survey_.communicates;
    int depth = std::max(loop.factor, may_deepen ? 2 : 1);
    if (context_.restraint >= kTwoStages) depth = std::min(depth, 2);
    const int64_t room = context_.target.shared_bytes_per_block(std::max(kernel_.min_blocks_per_sm, 1));
    for (; depth > 1; --depth) {
      Depths rings;
      for (const Buffer& tile : tiles) rings[tile] = depth;
      if (shared_bytes_with(rings, kernel_, false) <= room) break;
    }
    return depth;
  }

  bool is_repeated(const For& loop) const {
    const auto is_it = [&](const Stmt& s) { return as<For>(s) != nullptr && as<For>(s)->var == loop.var; };
    return any_stmt(kernel_.body, [&](const Stmt& s) {
      return (as<For>(s) != nullptr || as<While>(s) != nullptr) && !is_it(s) && any_stmt(s, is_it);
    });
  }

  Stmt build(SourceLoc loc, For loop, const BufferSet& tiles, int depth) {
    Stmts members = bind_bounds(loc, loop);
    std::vector<Ring> rings;
    for (const Buffer& tile : tiles) rings.emplace_back(tile, depth, kernel_);
    const auto in_slot = [&](const Expr& trip, Stmt s) {
      const Expr slot = make_var("slot");
      for (const Ring& ring : rings) s = ring.redirect_to(slot, s);
      return seq({make_stmt(loc, Let{slot, trip % depth}), s});
    };
    const Stmt loads = slice(loop.body, [&](const Stmt& s) {
      if (!loaded_by(s, tiles)) return Stmt();
      StmtOp load = s->op;
      if (Copy* copy = std::get_if<Copy>(&load)) copy->mode = Copy::Mode::Async;
      if (Parallel* gather = std::get_if<Parallel>(&load)) gather->asynchronous = true;
      return make_stmt(s->loc, std::move(load));
    });
    // A trip past the end still commits its empty group, which keeps the count to wait for constant.
    const auto start_loads = [&](const Expr& trip) {
      const Expr index = loop.start + trip;
      const Stmt copies = in_slot(trip, substitute(with_fresh_vars(loads), {{loop.var, index}}));
      return seq({when(loc, lt(index, loop.stop), copies), eval(loc, Op::CpAsyncCommit)});
    };
    const auto wait = [&](int in_flight) { return eval(loc, Op::CpAsyncWait, {in_flight}); };

    const Expr stage = make_var("stage", loop.var->type);
    members.push_back(tw::loop(loc, stage, depth - 1, start_loads(stage), For::Kind::Unrolled));
    const Stmt work = rewrite(loop.body, [&](const Stmt& s) { return loaded_by(s, tiles) ? nothing() : s; });
    const Expr trip = loop.var - loop.start;
    // One barrier both publishes this trip's tiles and frees the slot of the trip before.
    loop.body = seq({wait(depth - 2), any_stmt(work, &is_wgmma) ? eval(loc, Op::FenceProxyAsync) : nothing(),
                     eval(loc, Op::SyncTeam), start_loads(trip + (depth - 1)), in_slot(trip, work)});
    // The groups still in flight are empty. If the loop runs again, it refills slots that others may be reading.
    const Stmt release = is_repeated(loop) ? eval(loc, Op::SyncTeam) : nothing();
    members.insert(members.end(), {make_stmt(loc, std::move(loop)), release});
    return seq(std::move(members));
  }

  Kernel& kernel_;
  const Context& context_;
  const Survey& survey_;
  BufferSet picked_;
};

}  // namespace

void pipeline_loops(Kernel& kernel, const Context& context, const Survey& survey) {
  if (!any_stmt(kernel.body, &is_pipelined)) return;
  Pipeliner pipeliner(kernel, context, survey);
  kernel.body = rewrite(kernel.body, [&](const Stmt& s) { return is_pipelined(s) ? pipeliner.pipeline(s) : s; });
}

void start_loads_together(Kernel& kernel, const Context& context, const Survey& survey) {
  if (!context.options.async_copy || survey.own_async_copies || survey.own_bulk_copies) return;
  const auto is_load = [&](const Stmt& s) {
    const Copy* copy = as<Copy>(s);
    return copy != nullptr && copy->mode == Copy::Mode::Plain && survey.is_read_only(copy->from.buffer()) &&
           copy->to.buffer()->space == Space::Shared && copy->from.buffer()->type == copy->to.buffer()->type;
  };
  Stmts members;
  Stmt pending = nothing();
  const auto await = [&] {
    if (is_empty(pending)) return;
    const SourceLoc loc = members.back()->loc;
    members.insert(members.end(), {eval(loc, Op::CpAsyncCommit), eval(loc, Op::CpAsyncWait, {0})});
    pending = nothing();
  };
  Scope scope = context.scope(kernel);
  for (const Stmt& member : statements_of(kernel.body)) {
    // Pending copies join the first group of a pipelined loop, which its first trip awaits.
    const For* loop = as<For>(member);
    if (loop != nullptr && as_call(statements_of(loop->body).front(), Op::CpAsyncWait) &&
        scope.facts.proves(lt(loop->start, loop->stop))) {
      pending = nothing();
    }
    if (conflict(effects_of(member), effects_of(pending))) await();
    scope.pass(member);
    if (!is_load(member)) {
      members.push_back(member);
      continue;
    }
    Copy copy = *as<Copy>(member);
    copy.mode = Copy::Mode::Async;
    members.push_back(make_stmt(member->loc, std::move(copy)));
    pending = seq({pending, member});
  }
  await();
  kernel.body = seq(std::move(members));
}

}  // namespace tw
