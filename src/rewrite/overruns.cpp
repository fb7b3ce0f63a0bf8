#include <algorithm>

#include "ir/effects.h"
#include "ir/tile_ops.h"
#include "rewrite/rewrite.h"

namespace tw {
namespace {

/// Visits each access to the chip's own memories that `s` makes whenever it runs, and its loops do.
void for_certain_accesses(const Stmt& body, Scope top, Callback<void(const Stmt&, const Expr&, const Facts&)> visitor) {
  const auto visit = [&](const auto& self, const Stmt& s, const Expr& e, const Facts& facts) -> void {
    if (is_access(e) && e->buffer->space != Space::Global) visitor(s, e, facts);
    if (is_lazy(e->op)) return self(self, s, e->args[0], facts);
    for (const Expr& arg : e->args) self(self, s, arg, facts);
  };
  top.conditional = false;
  walk(body, top, [&](const Stmt& s, const Scope& scope) {
    if (!scope.conditional) for_own_exprs(s, [&](const Expr& e) { visit(visit, s, e, scope.facts); });
  });
}

[[noreturn]] void refuse(const Stmt& s, const Buffer& buffer, const std::string& fault) {
  throw KernelError(s->loc, fault, "allocate it larger, or guard the access")
      .note(buffer->loc, format("`{}` is allocated here", buffer->name));
}

std::string overrun(const Buffer& buffer, size_t d, int64_t index) {
  return format("index {} of `{}` reaches {}, but its shape is ({})", d, buffer->name, index, join(buffer->shape));
}

/// The extents of the region of `s` that starts at `origin`; none if there is no such region.
Exprs extents_from(const Stmt& s, const Expr& origin) {
  const std::vector<const Region*> regions = regions_of(s);
  const auto found = std::find_if(regions.begin(), regions.end(), [&](const Region* r) { return r->origin == origin; });
  return found == regions.end() ? Exprs() : (*found)->extents;
}

/// Refuses a region, or a sweep by the `dealt` variables, that starts inside its buffer and ends past it. A sweep
/// that only runs on into the next row stays inside, and one by a bare variable has had its warning.
void check_far_end(const Stmt& s, const Expr& e, const VarSet& dealt, const Facts& facts) {
  const Exprs extents = extents_from(s, e);
  if (extents.empty() && (e->args.empty() || dealt.contains(e->args[0]))) return;
  for (size_t d = 0; d < std::max<size_t>(extents.size(), 1); ++d) {
    const Expr index = extents.empty() ? e->args[d] : e->args[d] + extents[d] - 1;
    const Sum sum = facts.sum(index);
    const bool is_swept =
        std::all_of(sum.terms().begin(), sum.terms().end(), [&](const Term& t) { return dealt.contains(t.atom); });
    const Range range = facts.range(index);
    const int64_t reached = is_swept ? range.max : range.min;
    if (range.min <= range.max && reached >= e->buffer->shape[d]->integer)
      refuse(s, e->buffer, overrun(e->buffer, d, reached));
  }
}

/// Deals with the Parallel loops that sweep past the end of a buffer.
class Sweeps {
 public:
  Sweeps(const Kernel& kernel, Report& report) : report_(report), rigid_(escaping_buffers(kernel.body)) {
    walk_exprs(kernel.body, [&](const Expr& e) {
      if (is_access(e) && (e->buffer->base || kernel.placement(e->buffer).table)) rigid_.insert(storage_of(e->buffer));
    });
    walk_each<Gemm>(kernel.body, [&](const Stmt& s, const Gemm&) {
      for (const Region* operand : regions_of(s)) multiplied_.insert(storage_of(operand->buffer()));
    });
  }

  std::map<Buffer, Buffer, ByAge> grown;

  Stmt visit(const Stmt& s, const Scope& scope) {
    Parallel loop = *as<Parallel>(s);
    for_certain_accesses(s, scope, [&](const Stmt& at, const Expr& e, const Facts& facts) {
      const Buffer& buffer = e->buffer;
      for (size_t d = 0; d < e->args.size() && buffer->space != Space::Local; ++d) {
        const size_t axis = std::find(loop.vars.begin(), loop.vars.end(), e->args[d]) - loop.vars.begin();
        Exprs shape = (grown.contains(buffer) ? grown.at(buffer) : buffer)->shape;
        if (axis == loop.vars.size() || as_int(loop.extents[axis]).value_or(0) <= shape[d]->integer) continue;
        const int64_t last = facts.range(e->args[d]).max;
        if (last < shape[d]->integer) continue;
        const std::string fault = overrun(buffer, d, last);
        const bool is_rigid = rigid_.contains(storage_of(buffer));
        if (buffer->space == Space::Fragment && is_rigid && !scope.conditional) refuse(at, buffer, fault);
        if (buffer->space == Space::Shared || loop.table) {
          report_.warn(at->loc, "overrun", fault);
        } else if (is_rigid || multiplied_.contains(buffer)) {
          report_.warn(at->loc, "overrun", fault + "; the loop stops at its end");
          loop.extents[axis] = shape[d];
        } else {
          report_.warn(at->loc, "overrun", fault + "; it is made large enough");
          shape[d] = last + 1;
          grown[buffer] = make_buffer(buffer->name, buffer->type, Space::Fragment, shape, buffer->loc);
        }
      }
    });
    return loop.extents == as<Parallel>(s)->extents ? s : make_stmt(s->loc, loop);
  }

 private:
  Report& report_;
  BufferSet rigid_;
  BufferSet multiplied_;
};

}  // namespace

void check_overruns(Kernel& kernel, const Context& context) {
  const Scope top = context.scope(kernel);
  Sweeps sweeps(kernel, context.report);
  VarSet dealt;
  const auto sweep = [&](const auto& self, const Stmt& body, const Scope& outer) -> Stmt {
    return rewrite(body, outer, [&](const Stmt& s, const Scope& scope) -> Stmt {
      const Parallel* loop = as<Parallel>(s);
      if (loop == nullptr) return {};
      for (size_t d = 0; d < loop->vars.size(); ++d) {
        if (as_int(loop->extents[d])) dealt.insert(loop->vars[d]);
      }
      // For the `c` target, loops are still nested.
      return map_bodies(sweeps.visit(s, scope), scope,
                        [&](const Stmt& inner, const Scope& at) { return self(self, inner, at); });
    });
  };
  kernel.body = sweep(sweep, kernel.body, top);
  const std::map<Buffer, Buffer, ByAge>& grown = sweeps.grown;
  kernel.body = rewrite_exprs(kernel.body, [&](const Expr& e) {
    return is_access(e) && grown.contains(e->buffer) ? redirect(e, grown.at(e->buffer), e->args) : e;
  });
  kernel.body = rewrite_each<Alloc>(kernel.body, [&](const Stmt& s, const Alloc& alloc) {
    return grown.contains(alloc.buffer) ? make_stmt(s->loc, Alloc{grown.at(alloc.buffer)}) : s;
  });
  for_certain_accesses(kernel.body, top, [&](const Stmt& s, const Expr& e, const Facts& facts) {
    for (size_t d = 0; d < e->args.size(); ++d) {
      const Range range = facts.range(e->args[d]);
      if (range.min <= range.max && (range.min >= e->buffer->shape[d]->integer || range.max < 0))
        refuse(s, e->buffer, overrun(e->buffer, d, range.max));
    }
    check_far_end(s, e, dealt, facts);
  });
}

}  // namespace tw
