#include "ir/effects.h"
#include "rewrite/rewrite.h"

namespace tw {
namespace {

/// Visits each access to the chip's own memories that is made whenever its statement's loops run.
void for_certain_accesses(const Kernel& kernel, const Scope& top,
                          Callback<void(const Stmt&, const Expr&, const Facts&)> visitor) {
  const auto visit = [&](const auto& self, const Stmt& s, const Expr& e, const Facts& facts) -> void {
    if (is_access(e) && e->buffer->space != Space::Global) visitor(s, e, facts);
    if (e->op == Op::Select || e->op == Op::And || e->op == Op::Or) return self(self, s, e->args[0], facts);
    for (const Expr& arg : e->args) self(self, s, arg, facts);
  };
  walk(kernel.body, top, [&](const Stmt& s, const Scope& scope) {
    if (is_int(scope.path, 1)) for_own_exprs(s, [&](const Expr& e) { visit(visit, s, e, scope.facts); });
  });
}

}  // namespace

void check_overruns(Kernel& kernel, const Context& context) {
  VarSet dealt;
  walk_each<Parallel>(kernel.body, [&](const Stmt&, const Parallel& loop) {
    for (size_t d = 0; d < loop.vars.size(); ++d) {
      if (as_int(loop.extents[d])) dealt.insert(loop.vars[d]);
    }
  });
  BufferSet rigid = escaping_buffers(kernel.body);
  walk_exprs(kernel.body, [&](const Expr& e) {
    if (is_access(e) && (e->buffer->base || kernel.placement(e->buffer).table)) rigid.insert(storage_of(e->buffer));
  });

  std::map<Buffer, Buffer, ByAge> grown;
  for_certain_accesses(kernel, context.scope(kernel), [&](const Stmt& s, const Expr& e, const Facts& facts) {
    const Buffer& buffer = e->buffer;
    for (size_t d = 0; d < e->args.size(); ++d) {
      Exprs shape = (grown.contains(buffer) ? grown.at(buffer) : buffer)->shape;
      const Range range = facts.range(e->args[d]);
      if (range.inside(0, shape[d]->integer - 1) || range.max < range.min) continue;
      const bool is_swept = dealt.contains(e->args[d]), is_outside = range.min >= shape[d]->integer || range.max < 0;
      if (!is_outside && !(is_swept && buffer->space != Space::Local)) continue;
      const std::string fault =
          format("index {} of `{}` reaches {}, but its shape is ({})", d, buffer->name, range.max, join(buffer->shape));
      if (!is_outside && buffer->space == Space::Shared) {
        context.report.warn(s->loc, "overrun", fault);
        continue;
      }
      if (is_outside || rigid.contains(storage_of(buffer))) {
        throw KernelError(s->loc, fault, "allocate it larger, or guard the access")
            .note(buffer->loc, format("`{}` is allocated here", buffer->name));
      }
      context.report.warn(s->loc, "overrun", fault + "; it is made large enough");
      shape[d] = range.max + 1;
      grown[buffer] = make_buffer(buffer->name, buffer->type, Space::Fragment, shape, buffer->loc);
    }
  });
  kernel.body = rewrite_exprs(kernel.body, [&](const Expr& e) {
    return is_access(e) && grown.contains(e->buffer) ? redirect(e, grown.at(e->buffer), e->args) : e;
  });
  kernel.body = rewrite_each<Alloc>(kernel.body, [&](const Stmt& s, const Alloc& alloc) {
    return grown.contains(alloc.buffer) ? make_stmt(s->loc, Alloc{grown.at(alloc.buffer)}) : s;
  });
}

}  // namespace tw
