#include <algorithm>

#include "rewrite/rewrite.h"

namespace tw {
namespace {

bool is_partial(const Scope& scope, const Kernel& kernel) {
  return scope.team.count > 0 && (scope.gapped || scope.team.count < kernel.thread_count());
}

/// CUDA's own `__syncthreads()` is traced as SyncBlock.
bool is_bare_barrier(const Stmt& s) {
  const Eval* call = as<Eval>(s);
  return call != nullptr && (call->value->op == Op::SyncThreads || call->value->op == Op::SyncBlock);
}

/// Do threads that run different code each come to a barrier? If only one team does, it has nobody to meet.
bool roles_meet(const Kernel& kernel, const Scope& top) {
  std::vector<Team> teams;
  bool meet = false;
  walk(kernel.body, top, [&](const Stmt& s, const Scope& scope) {
    if (meet || !is_bare_barrier(s) || !is_partial(scope, kernel)) return;
    const auto is_apart = [&](const Team& other) { return !other.overlaps(scope.team); };
    meet = scope.gapped || std::any_of(teams.begin(), teams.end(), is_apart);
    if (std::find(teams.begin(), teams.end(), scope.team) == teams.end()) teams.push_back(scope.team);
  });
  return meet;
}

}  // namespace

void settle_sync_threads(Kernel& kernel, const Context& context) {
  if (!contains_op(kernel.body, {Op::SyncThreads, Op::SyncBlock})) return;
  const Scope top = context.scope(kernel);
  const bool meet =
      (!context.options.automatic_barriers || contains_op(kernel.body, {Op::SyncBlock})) && roles_meet(kernel, top);
  kernel.body = rewrite(kernel.body, top, [&](const Stmt& s, const Scope& scope) -> Stmt {
    if (!is_bare_barrier(s)) return {};
    const bool is_of_block = as_call(s, Op::SyncBlock) || !context.options.automatic_barriers;
    return meet && is_of_block && is_partial(scope, kernel) ? eval(s->loc, Op::NamedSync, {0, 0})
                                                            : eval(s->loc, Op::SyncTeam);
  });
}

}  // namespace tw
