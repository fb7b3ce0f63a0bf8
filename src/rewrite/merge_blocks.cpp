#include <algorithm>
#include <numeric>

#include "ir/effects.h"
#include "rewrite/rewrite.h"

namespace tw {
namespace {

/// Is the body only Lets and loops over elements, in which nothing shows which thread or hardware block runs what?
bool is_elementwise(const Kernel& kernel, const Context& context) {
  const auto is_observable = [&](const Expr& e) {
    return e == kernel.thread || e->purity != Purity::Pure || e->op == Op::GridSize || e->op == Op::Extern;
  };
  const auto is_other = [](const Stmt& s) {
    return !as<Seq>(s) && !as<Let>(s) && !as<Store>(s) && !as<If>(s) && !as<Parallel>(s) && !as<Comment>(s);
  };
  if (kernel.cluster_size() > 1 || any_expr(kernel.body, is_observable) || any_stmt(kernel.body, is_other))
    return false;
  const BufferSet written = effects_of(kernel.body).writes;
  const Stmts stmts = statements_of(kernel.body);
  return std::all_of(stmts.begin(), stmts.end(), [&](const Stmt& s) {
    if (const Parallel* loop = as<Parallel>(s)) {
      return !loop->table && !loop->vars.empty() && std::all_of(loop->extents.begin(), loop->extents.end(), as_int);
    }
    // A Let will be evaluated again in every iteration.
    for (const Buffer& source : effects_of(s).reads) {
      for (const Buffer& target : written) {
        if (context.may_overlap(source, target)) return false;
      }
    }
    return as<Let>(s) != nullptr || as<Comment>(s) != nullptr;
  });
}

/// The threads that the loop keeps busy, if each moves as wide a vector as its accesses allow.
int64_t threads_needed(const Stmt& s, const Scope& scope, const Context& context) {
  const Parallel& loop = *as<Parallel>(s);
  const Expr& fastest = loop.vars.back();
  int64_t width = loop.extents.back()->integer;
  const auto narrow = [&](const Expr& e, const Facts& facts) {
    if (!is_access(e)) return;
    Expr offset = 0;
    for (size_t d = 0; d < e->args.size(); ++d) offset = offset + e->args[d] * e->buffer->strides[d];
    if (e->op == Op::Load && !uses(facts.expand(offset), fastest)) return;
    const Expr start = facts.simplify(facts.expand(offset) - fastest);
    const int64_t lanes = std::max(1, context.alignment(e->buffer) * 8 / e->buffer->type.bits());
    width = uses(start, fastest) ? 1 : std::gcd(width, lanes);
    while (!facts.divides(width, start)) width /= 2;
  };
  walk(s, scope, [&](const Stmt& node, const Scope& inner) {
    for_own_exprs(node, [&](const Expr& own) { walk(own, [&](const Expr& e) { narrow(e, inner.facts); }); });
  });
  return product(loop.extents)->integer / width;
}

int64_t blocks_to_merge(const Kernel& kernel, const Context& context) {
  if (context.options.source_is_edited || !is_elementwise(kernel, context)) return 1;
  int64_t busy = 0;
  walk(kernel.body, context.scope(kernel), [&](const Stmt& s, const Scope& scope) {
    if (as<Parallel>(s)) busy = std::max(busy, threads_needed(s, scope, context));
  });
  const int64_t room = busy == 0 ? 1 : kernel.thread_count() / busy;
  return std::min(room, as_int(kernel.grid[0]).value_or(room));
}

}  // namespace

void merge_blocks(Kernel& kernel, const Context& context) {
  const int64_t merged = blocks_to_merge(kernel, context);
  if (merged < 2) return;
  const Expr own_index = kernel.block[0], own_grid = kernel.grid[0];
  const Expr group = make_var("group", own_index->type), member = make_var("member");
  const bool even = context.scope(kernel).facts.divides(merged, own_grid);
  const std::string how = format("Each hardware block runs {} of the program's: {} = group * {} + member.", merged,
                                 own_index->text, merged);

  Stmts body{make_stmt(kernel.loc, Comment{how})}, lets;
  for (const Stmt& s : statements_of(kernel.body)) {
    if (!as<Parallel>(s)) {
      (as<Let>(s) ? lets : body).push_back(s);
      continue;
    }
    Parallel loop = *as<Parallel>(s);
    loop.vars.insert(loop.vars.begin(), member);
    loop.extents.insert(loop.extents.begin(), merged);
    loop.body = when(s->loc, even ? make_bool(true) : lt(own_index, own_grid), seq({seq(lets), loop.body}));
    body.push_back(with_fresh_vars(substitute(make_stmt(s->loc, loop), {{own_index, group * merged + member}})));
  }
  kernel.body = seq(std::move(body));
  kernel.block[0] = group;
  kernel.grid[0] = ceil_div(own_grid, merged);
  context.report.chose(kernel.loc, "blocks",
                       format("{} blocks share each hardware block, as one is too small to keep {} threads busy",
                              merged, kernel.thread_count()));
}

}  // namespace tw
