#include <algorithm>

#include "infer/infer.h"
#include "ir/effects.h"
#include "layout/indices.h"
#include "layout/tables.h"

namespace tw {

void settle_annotations(Kernel& kernel, const Context& context) {
  const Scope top = context.scope(kernel);
  const auto settled = [](Table table, const Team& team, SourceLoc loc, const Team& block) {
    if (table.team.count > block.count) {
      throw KernelError(loc, format("a layout uses {} threads, but the block has {}", table.team.count, block.count));
    }
    if (table.team.count <= team.count) table.team.first = team.first;
    return share(compacted(table));
  };
  std::map<Buffer, Team, ByAge> users;
  kernel.body = rewrite(kernel.body, top, [&](const Stmt& s, const Scope& scope) -> Stmt {
    if (!is_collective(s)) return {};
    walk_exprs(s, [&](const Expr& e) {
      if (!is_access(e) || !kernel.placement(e->buffer).table) return;
      Team& team = users.try_emplace(storage_of(e->buffer), scope.team).first->second;
      if (team.contains(scope.team)) team = scope.team;
    });
    const Parallel* loop = as<Parallel>(s);
    if (loop == nullptr || !loop->table) return s;
    if (!std::all_of(loop->extents.begin(), loop->extents.end(), as_int))
      throw KernelError(s->loc, "a loop with a loop_layout needs extents that are known when compiling");
    const int64_t iterations = product(as_ints(loop->extents));
    Parallel dealt = *loop;
    dealt.table = settled(*loop->table, scope.team, s->loc, scope.team);
    if (*std::max_element(dealt.table->cells.begin(), dealt.table->cells.end()) + 1 != iterations) {
      throw KernelError(s->loc, format("the loop_layout is not of the loop's shape, ({})", join(loop->extents)));
    }
    return make_stmt(s->loc, dealt);
  });
  for (auto& [buffer, placement] : kernel.placements) {
    if (!placement.table) continue;
    const std::vector<int32_t>& cells = placement.table->cells;
    if (*std::max_element(cells.begin(), cells.end()) + 1 != element_count(buffer)) {
      throw KernelError(buffer->loc,
                        format("the layout of `{}` is not of its shape, ({})", buffer->name, join(buffer->shape)));
    }
    placement.table =
        settled(*placement.table, users.contains(buffer) ? users.at(buffer) : top.team, buffer->loc, top.team);
  }
}

}  // namespace tw
