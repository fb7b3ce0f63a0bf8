// A hint brings lines from DRAM to L2 while the block does other work. It takes no register and no shared memory, and
// changes no result.

#include <algorithm>

#include "arith/speculation.h"
#include "ir/tile_ops.h"
#include "schedule/analysis/slice.h"
#include "schedule/apply/prefetch.h"
#include "target/machine.h"

namespace tw {
namespace {

/// Fewer bytes come along with their neighbours, or are not worth an instruction in each warp.
constexpr int64_t kLeastBytes = 1024;

class LinePrefetcher {
 public:
  LinePrefetcher(const Kernel& kernel, TensorFilter wanted) : kernel_(kernel), wanted_(wanted) {}

  std::vector<Prefetched> made;

  Stmt visit(const Stmt& body, Scope scope) {
    const Stmts members = statements_of(body);
    Stmts result;
    for (auto at = members.begin(); at != members.end(); scope.pass(*at++)) {
      if (as<Parallel>(*at) != nullptr) {
        result.push_back(*at);
        continue;
      }
      const Stmt inside =
          map_bodies(*at, scope, [&](const Stmt& inner, const Scope& within) { return visit(inner, within); });
      result.push_back(as<For>(inside) != nullptr && !has_gemm(inside) ? with_next_trips(inside, scope) : inside);
    }
    return seq(std::move(result));
  }

 private:
  Stmt with_next_trips(const Stmt& s, const Scope& scope) {
    For loop = *as<For>(s);
    if (!is_timeless(loop.stop)) return s;
    const Stmt hints = substitute(hints_for(loop.body, scope.inside(s), loop.var), {{loop.var, loop.var + 1}});
    loop.body = seq({when(s->loc, lt(loop.var + 1, loop.stop), hints), loop.body});
    return make_stmt(s->loc, std::move(loop));
  }

  /// For the rows that `code` will read, as far as they are known at its start. Each must move with `trip`.
  Stmt hints_for(const Stmt& code, const Scope& scope, const Expr& trip) {
    VarSet unknown = bound_in(code);
    unknown.insert(kernel_.thread);
    BufferSet declared;
    walk_each<Alloc>(code, [&](const Stmt&, const Alloc& alloc) { declared.insert(alloc.buffer); });
    Stmts hints;
    Exprs hinted;
    walk(code, scope, [&](const Stmt& s, const Scope& outside) {
      const Stmt reader = as<Copy>(s) != nullptr ? as_loops(s->loc, *as<Copy>(s)) : s;
      if (as<Parallel>(reader) == nullptr) return;
      rewrite_own_exprs(reader, outside, [&](const Expr& own, const Scope& inner) {
        walk(own, [&](const Expr& e) {
          if (e->op != Op::Load || e->buffer->space != Space::Global || e->buffer->base || !wanted_(e->buffer)) return;
          const Expr element = map_args(e, [&](const Expr& index) { return inner.facts.expand(index); });
          const auto is_declared = [&](const Expr& part) {
            return is_access(part) && declared.contains(storage_of(part->buffer));
          };
          if (uses_any(element, unknown) || any_node(element, is_declared) || !uses(element, trip)) return;
          const auto [hint, first] = hint_for(reader, element, inner.facts);
          if (!hint ||
              std::any_of(hinted.begin(), hinted.end(), [&, &first = first](const Expr& x) { return equal(x, first); }))
            return;
          hints.push_back(hint);
          hinted.push_back(first);
          made.push_back({e->buffer, e->buffer});
        });
        return own;
      });
    });
    return seq(std::move(hints));
  }

  /// A loop with an iteration for each line, and its first element. Null unless `reader` walks along a row.
  std::pair<Stmt, Expr> hint_for(const Stmt& reader, const Expr& element, const Facts& facts) const {
    const Parallel& loop = *as<Parallel>(reader);
    const Buffer& tensor = element->buffer;
    if (loop.vars.empty() || element->args.empty() || !is_int(tensor->strides.back(), 1) ||
        kernel_.placement(tensor).map || !std::all_of(element->args.begin(), element->args.end(), is_speculable) ||
        !std::all_of(loop.extents.begin(), loop.extents.end(), as_int))
      return {};
    const Expr& column = loop.vars.back();
    const int64_t per_line = int64_t{kCacheLineBytes} * 8 / tensor->type.bits();
    const auto moves = [&](const Expr& index) { return uses(index, column); };
    if (moves(facts.simplify(element->args.back() - column)) ||
        std::any_of(element->args.begin(), element->args.end() - 1, moves))
      return {};
    Parallel hint;
    Bindings origin;
    for (size_t d = 0; d < loop.vars.size(); ++d) {
      origin[loop.vars[d]] = 0;
      if (!uses(element, loop.vars[d])) continue;
      hint.vars.push_back(loop.vars[d]);
      hint.extents.push_back(loop.extents[d]);
    }
    if (product(hint.extents)->integer * tensor->type.bits() / 8 < kLeastBytes) return {};
    hint.extents.back() = ceil_div(hint.extents.back(), Expr(per_line));
    const Expr line = substitute(address(tensor, element->args, Access::Read), {{column, column * per_line}});
    hint.body = eval(reader->loc, Op::Prefetch, {line, 2});
    return {with_fresh_vars(make_stmt(reader->loc, std::move(hint))), substitute(element, origin)};
  }

  const Kernel& kernel_;
  TensorFilter wanted_;
};

}  // namespace

std::vector<Prefetched> prefetch_lines(Kernel& kernel, const Context& context, TensorFilter wanted) {
  LinePrefetcher prefetcher(kernel, wanted);
  const Stmt body = prefetcher.visit(kernel.body, context.scope(kernel));
  if (!prefetcher.made.empty()) kernel.body = body;
  return std::move(prefetcher.made);
}

}  // namespace tw
