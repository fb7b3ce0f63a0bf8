#include <algorithm>

#include "arith/coverage.h"
#include "arith/spans.h"
#include "ir/buffer_uses.h"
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

Stmt zero_fill(SourceLoc loc, const Buffer& buffer, const std::vector<Team>& teams, const Scope& scope) {
  constexpr int64_t kMostRegisters = 256;
  const Exprs vars = index_vars(buffer->shape);
  const Stmt element = store(loc, buffer, vars, make_const(0, buffer->type));
  if (buffer->space == Space::Local) {
    const bool in_registers = element_count(buffer) <= kMostRegisters;
    return loop_nest(loc, vars, buffer->shape, element, in_registers ? For::Kind::Unrolled : For::Kind::Serial);
  }
  const Stmt fill = make_stmt(loc, Parallel{vars, buffer->shape, element});
  Stmts fills;
  for (const Team& team : teams) {
    const Expr is_member = scope.facts.simplify(le(team.first, scope.thread) && lt(scope.thread, team.end()));
    fills.push_back(when(loc, is_member, with_fresh_vars(fill)));
  }
  return seq(fills);
}

Stmt zero_unset(const Stmt& s, const Scope& scope, Report& report) {
  const Stmt rebuilt =
      map_bodies(s, scope, [&](const Stmt& body, const Scope& inner) { return zero_unset(body, inner, report); });
  const Stmts stmts = statements_of(rebuilt);
  if (!as<Seq>(rebuilt) || std::none_of(stmts.begin(), stmts.end(), as<Alloc>)) return rebuilt;
  const Spans spans = spans_in(rebuilt, scope);
  std::vector<Scope> scopes = {scope};  // Before each statement.
  for (const Stmt& member : stmts) scopes.emplace_back(Scope(scopes.back())).pass(member);
  Stmts result, fills;  // The fills wait for the end of a run of declarations.
  for (size_t i = 0; i < stmts.size(); ++i) {
    const Alloc* alloc = as<Alloc>(stmts[i]);
    if (alloc == nullptr) result.push_back(seq(std::exchange(fills, {})));
    result.push_back(stmts[i]);
    if (alloc == nullptr || (alloc->buffer->space != Space::Fragment && alloc->buffer->space != Space::Local)) continue;
    const auto span = spans.find(alloc->buffer);
    if (span == spans.end() || !find_unset_read(span->second.stmts, alloc->buffer, span->second.scope)) continue;
    // An earlier trip of a loop around the span may have set it.
    const Stmt rest = seq(Stmts(stmts.begin() + static_cast<int64_t>(i), stmts.end()));
    const std::optional<UnsetRead> read = find_unset_read(rest, alloc->buffer, scopes[i]);
    if (!read) continue;
    const std::vector<Team> teams = teams_using(alloc->buffer, span->second.stmts, span->second.scope);
    fills.push_back(zero_fill(stmts[i]->loc, alloc->buffer, teams, scopes[i]));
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
