// When the tiles that a kernel loads once are awaited.

#include "schedule/analysis/kernel_facts.h"
#include "schedule/apply/passes.h"

namespace tw {

void await_loads(Kernel& kernel, const Context& context, const Schedule& schedule) {
  if (!schedule.block.async_loads) return;
  const KernelFacts facts = KernelFacts::of(kernel, context);
  const auto is_load = [&](const Stmt& s) {
    const Copy* copy = as<Copy>(s);
    return copy != nullptr && copy->mode == Copy::Mode::Plain && facts.is_read_only(copy->from.buffer()) &&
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
