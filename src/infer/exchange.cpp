#include "infer/exchange.h"

#include <algorithm>

#include "ir/effects.h"
#include "ir/tile_ops.h"
#include "layout/indices.h"
#include "layout/tables.h"

namespace tw {
namespace {

/// Would running an iteration in several threads, with only one of them storing to memory, go wrong?
bool must_run_once(const Stmt& body, const Context& context) {
  const Effects effects = effects_of(body);
  bool feeds_back = false;
  walk_exprs(body, [&](const Expr& e) {
    if (e->op != Op::Load || e->buffer->space == Space::Fragment || e->buffer->space == Space::Local) return;
    feeds_back |= std::any_of(effects.writes.begin(), effects.writes.end(),
                              [&](const Buffer& written) { return context.may_overlap(written, e->buffer); });
  });
  const bool uses_effect = any_stmt(body, [](const Stmt& s) {
    bool found = false;
    for_own_exprs(s, [&](const Expr& e) { found |= !as<Eval>(s) && e->purity == Purity::Effectful; });
    return found;
  });
  return feeds_back || uses_effect;
}

/// Is every element that the accesses write, written by one thread alone?
bool has_single_writers(const std::vector<FragmentAccess>& accesses, const Buffer& fragment, const Domain& domain,
                        const Table& loop) {
  std::vector<int> writer(element_count(fragment), -1);
  for (const FragmentAccess& access : accesses) {
    if (access.storage != fragment || !writes(access.access)) continue;
    const std::optional<Table> touched = elements_touched(access, domain, loop);
    if (!touched) return false;
    for (size_t cell = 0; cell < touched->cells.size(); ++cell) {
      const auto row = static_cast<int>(cell / touched->columns);
      if (touched->cells[cell] == Table::kHole) continue;
      const int earlier = std::exchange(writer[touched->cells[cell]], row);
      if (earlier >= 0 && earlier != row) return false;
    }
  }
  return true;
}

}  // namespace

bool Reconciler::is_served(const FragmentAccess& access, const Domain& domain, const Table& loop, Team team) const {
  const Table& fragment = table_of(access);
  if (!register_of(access, domain, loop, fragment, make_var("column"))) return false;
  if (!writes(access.access)) return true;
  // Every thread that runs the iteration holds the element, so a write reaches all copies if their numbers are equal.
  const std::vector<int> runners = count_holders(loop, product(domain.shape), team);
  const std::vector<int> holders = count_holders(fragment, element_count(access.storage), team);
  const std::optional<Table> touched = elements_touched(access, domain, loop);
  if (!touched) return std::all_of(runners.begin(), runners.end(), [&](int count) { return count == holders.front(); });
  const size_t steps = touched->columns / loop.columns;
  for (size_t cell = 0; cell < touched->cells.size(); ++cell) {
    if (touched->cells[cell] != Table::kHole && runners[loop.cells[cell / steps]] != holders[touched->cells[cell]])
      return false;
  }
  return true;
}

BufferSet Reconciler::unserved(const std::vector<FragmentAccess>& accesses, const Domain& domain, const Table& loop,
                               Team team) const {
  BufferSet fragments;
  for (const FragmentAccess& access : accesses) {
    if (!is_served(access, domain, loop, team)) fragments.insert(access.storage);
  }
  return fragments;
}

Stmt Reconciler::loop(SourceLoc loc, Parallel loop, const Scope& scope) {
  const Domain domain{loop.vars, as_ints(loop.extents), scope.thread};
  const std::vector<FragmentAccess> accesses = fragment_accesses(loop.body, domain, scope.inside(make_stmt(loc, loop)));
  const auto is_write = [](const FragmentAccess& access) { return writes(access.access); };
  const auto find_unserved = [&] { return unserved(accesses, domain, *loop.table, scope.team); };
  const auto first_write_to = [&](const BufferSet& fragments) {
    return std::find_if(accesses.begin(), accesses.end(), [&](const FragmentAccess& access) {
      return is_write(access) && fragments.contains(access.storage);
    });
  };

  BufferSet fragments = find_unserved();
  // Iterations that update one element must run in order, in its owner.
  if (const auto write = first_write_to(fragments);
      write != accesses.end() && !has_single_writers(accesses, write->storage, domain, without_replicas(*loop.table))) {
    if (TableRef owners = follow(*write, domain, kernel_.placement(write->storage).table, scope.team, true))
      loop.table = std::move(owners);
    fragments = find_unserved();
  }
  const bool stores_to_scratch = first_write_to(fragments) != accesses.end();
  if (std::any_of(accesses.begin(), accesses.end(), is_write) && has_replicas(*loop.table) &&
      (stores_to_scratch || must_run_once(loop.body, context_))) {
    loop.table = share(without_replicas(*loop.table));
    fragments = find_unserved();
  }
  if (!std::all_of(fragments.begin(), fragments.end(), [&](const Buffer& fragment) {
        return has_single_writers(accesses, fragment, domain, *loop.table);
      })) {
    context_.report.refused(loc, "exchange",
                            "one thread runs this loop, as its iterations may write the same element of a fragment");
    loop.table = share(replicated({scope.team.first, 1}, product(domain.shape)));
    fragments = find_unserved();
  }
  return exchange(make_stmt(loc, loop), fragments, scope, false);
}

Stmt Reconciler::thread_code(const Stmt& s, const Scope& scope, bool own_exprs_only) {
  const Domain domain{{}, {}, scope.thread};
  BufferSet fragments;
  const auto check = [&](const Expr& own, const Scope& inner) {
    return rewrite_fragment_accesses(own, domain, inner, [&](const Expr& e, const FragmentAccess& access) {
      // An address that escapes names the thread's own registers.
      const bool escapes = e->op == Op::Address && escaping_buffers(s).contains(access.storage);
      if (!escapes && !register_of(access, domain, replicated(inner.team, 1), table_of(access), make_var("column")))
        fragments.insert(access.storage);
      return e;
    });
  };
  if (own_exprs_only) {
    for_own_exprs(s, [&](const Expr& own) { check(own, scope); });
  } else {
    rewrite_own_exprs(s, scope, check);
  }
  if (own_exprs_only && as<While>(s) && !fragments.empty()) {
    throw KernelError(s->loc,
                      format("this condition reads `{}`, which is spread over the threads", (*fragments.begin())->name),
                      "copy the element to a T.alloc_var in the loop's body, and test that");
  }
  return exchange(s, fragments, scope, own_exprs_only);
}

Buffer Reconciler::shared_scratch(std::string name, Type type, Exprs shape, SourceLoc loc) {
  Buffer scratch = make_buffer(std::move(name), type, Space::Shared, std::move(shape), loc);
  kernel_.placements[scratch].ordering = Placement::Ordering::Always;
  allocations.push_back(make_stmt(loc, Alloc{scratch}));
  return scratch;
}

Stmt Reconciler::exchange(const Stmt& s, const BufferSet& fragments, const Scope& scope, bool own_exprs_only) {
  Stmts before, after;
  Stmt use = s;
  for (const Buffer& fragment : fragments) {
    const TableRef& table = kernel_.placement(fragment).table;
    if (!scope.team.contains(table->team)) {
      throw KernelError(s->loc,
                        format("threads {} to {} need elements of `{}` that other threads hold", scope.team.first,
                               scope.team.end() - 1, fragment->name),
                        "copy the fragment to shared memory where all its threads are present, and use that");
    }
    context_.report.chose(
        s->loc, "exchange",
        format("`{}` goes through shared memory, as this line needs it in other threads or registers", fragment->name));
    const Buffer scratch = shared_scratch(fragment->name + "_exchange", fragment->type, fragment->shape, s->loc);
    const auto move = [&](const Buffer& from, const Buffer& to) {
      const Exprs vars = index_vars(fragment->shape);
      return make_stmt(s->loc, Parallel{vars, fragment->shape, store(s->loc, to, vars, load(from, vars)), table});
    };
    const auto to_scratch = [&](const Expr& e) {
      if (!is_access(e) || storage_of(e->buffer) != fragment) return e;
      const Expr element = redirect(
          e, scratch, e->buffer->base ? delinearize(linearize(e->args, e->buffer->shape), scratch->shape) : e->args);
      if (e->buffer->type == scratch->type) return element;
      return redirect(e, make_view(e->buffer->name, scratch, e->buffer->type, scratch->shape), element->args);
    };
    before.push_back(move(fragment, scratch));
    if (!own_exprs_only && effects_of(s).writes.contains(fragment)) after.push_back(move(scratch, fragment));
    use = own_exprs_only ? map_own_exprs(use, [&](const Expr& own) { return rewrite(own, to_scratch); })
                         : rewrite_exprs(use, to_scratch);
  }
  return seq({seq(before), use, seq(after)});
}

}  // namespace tw
