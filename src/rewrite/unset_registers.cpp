#include <algorithm>

#include "arith/coverage.h"
#include "ir/tile_ops.h"
#include "rewrite/rewrite.h"

namespace tw {
namespace {

/// The widest teams that use `fragment` in `s`.
std::vector<Team> teams_using(const Buffer& fragment, const Stmt& s, const Scope& scope) {
  std::vector<Team> teams;
  rewrite(s, scope, [&](const Stmt& node, const Scope& inner) -> Stmt {
    if (!mentions(node, fragment)) return node;
    if (as<Seq>(node) || as<If>(node) || as<For>(node) || as<While>(node)) return {};
    std::erase_if(teams, [&](const Team& team) { return inner.team.contains(team); });
    if (std::none_of(teams.begin(), teams.end(), [&](const Team& team) { return team.contains(inner.team); }))
      teams.push_back(inner.team);
    return node;
  });
  return teams;
}

Stmt zero_fill(SourceLoc loc, const Buffer& buffer, const Stmt& users, const Scope& scope) {
  constexpr int64_t kMostRegisters = 256;
  const Exprs vars = index_vars(buffer->shape);
  const Stmt element = store(loc, buffer, vars, make_const(0, buffer->type));
  if (buffer->space == Space::Local) {
    const bool in_registers = element_count(buffer) <= kMostRegisters;
    return loop_nest(loc, vars, buffer->shape, element, in_registers ? For::Kind::Unrolled : For::Kind::Serial);
  }
  const Stmt fill = make_stmt(loc, Parallel{vars, buffer->shape, element});
  Stmts fills;
  for (const Team& team : teams_using(buffer, users, scope)) {
    const Expr is_member = scope.facts.simplify(le(team.first, scope.thread) && lt(scope.thread, team.end()));
    fills.push_back(when(loc, is_member, with_fresh_vars(fill)));
  }
  return seq(fills);
}

Stmt zero_unset(const Stmt& s, const Scope& scope, Report& report) {
  const Stmt rebuilt =
      map_bodies(s, scope, [&](const Stmt& body, const Scope& inner) { return zero_unset(body, inner, report); });
  if (!as<Seq>(rebuilt)) return rebuilt;
  const Stmts& stmts = as<Seq>(rebuilt)->stmts;
  Stmts result, fills;  // The fills wait for the end of a run of declarations.
  Scope running = scope;
  for (auto next = stmts.begin(); next != stmts.end(); running.pass(*next++)) {
    const Alloc* alloc = as<Alloc>(*next);
    if (alloc == nullptr) result.push_back(seq(std::exchange(fills, {})));
    result.push_back(*next);
    if (alloc == nullptr || (alloc->buffer->space != Space::Fragment && alloc->buffer->space != Space::Local)) continue;
    const Stmt users = seq(Stmts(next + 1, stmts.end()));
    const std::optional<UnsetRead> read = find_unset_read(users, alloc->buffer, running);
    if (!read) continue;
    fills.push_back(zero_fill((*next)->loc, alloc->buffer, users, running));
    if (!read->certain) continue;
    report.warn(read->loc, "unset",
                format("`{}` is read before it is written, so it starts as zero; set it first, as with T.clear",
                       alloc->buffer->name));
  }
  return seq(std::move(result));
}

}  // namespace

void zero_unset_registers(Kernel& kernel, const Context& context) {
  kernel.body = zero_unset(kernel.body, context.scope(kernel), context.report);
}

}  // namespace tw
