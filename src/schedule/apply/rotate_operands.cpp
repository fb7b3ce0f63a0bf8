// An operand that the consumer computes into shared memory gets three slots, so that an iteration can write its own
// while the last one's gemm still reads. Once a thread has passed the barrier of iteration k, every warp has awaited
// its gemms of iteration k - 2, whose slot is the next to be written.

#include <algorithm>

#include "schedule/analysis/kernel_facts.h"
#include "schedule/analysis/names.h"
#include "schedule/apply/declarations.h"
#include "schedule/apply/multi_buffer.h"
#include "schedule/apply/passes.h"

namespace tw {
namespace {

Stmt with_slots(const Stmt& s, const BufferSet& tiles, const Buffer& next, Kernel& kernel) {
  const SourceLoc loc = s->loc;
  const Expr slot = make_var(as<For>(s)->var->text + "_slot");
  Stmts members = {make_stmt(loc, Let{slot, load(next, {})}),
                   eval(loc, Op::Assume, {le(0, slot) && lt(slot, kRotatingSlots)}),
                   store(loc, next, {}, select(eq(slot, kRotatingSlots - 1), 0, slot + 1))};
  BufferSet unpublished;
  for (const Stmt& member : statements_of(as<For>(s)->body)) {
    const Effects effects = effects_of(member);
    if (std::any_of(unpublished.begin(), unpublished.end(),
                    [&](const Buffer& tile) { return effects.reads.contains(tile); })) {
      members.insert(members.end(), {eval(member->loc, Op::FenceProxyAsync), eval(member->loc, Op::SyncTeam)});
      unpublished.clear();
    }
    std::copy_if(tiles.begin(), tiles.end(), std::inserter(unpublished, unpublished.end()),
                 [&](const Buffer& tile) { return effects.writes.contains(tile); });
    members.push_back(member);
  }
  Stmt body = seq(std::move(members));
  for (const Buffer& tile : tiles) body = MultiBuffer(tile, kRotatingSlots, kernel).redirect_to(slot, body);
  return map_bodies(s, [&](const Stmt&) { return body; });
}

}  // namespace

void rotate_operands(Kernel& kernel, const Context& context, const Schedule& schedule) {
  for (const LoopSchedule& one : schedule.loops) {
    if (one.rotating.empty()) continue;
    const Names names(kernel);
    const Stmt loop = names.loop(one.loop);
    const Buffer next = make_buffer(one.loop + "_next", kInt32, Space::Local, {}, loop->loc);
    const Stmt rotated = with_slots(loop, names.buffers(one.rotating), next, kernel);
    // The count runs on from one of a persistent block's tiles into the next.
    kernel.body = seq(
        {store(kernel.loc, next, {}, 0), rewrite(kernel.body, [&](const Stmt& s) { return s == loop ? rotated : s; })});
    declare_new_buffers(kernel);
    context.report.chose(loop->loc, "overlap",
                         format("`{}` has {} slots, so that it is computed while the last gemm runs",
                                join(one.rotating, "`, `"), kRotatingSlots));
  }
}

}  // namespace tw
