#include <algorithm>

#include "ir/number.h"
#include "layout/indices.h"
#include "lower/lower.h"

namespace tw {
namespace {

/// An extent of the grid, in all the launches of one call.
Expr most_blocks(const Expr& extent, const Kernel& kernel, const Facts& facts) {
  constexpr int64_t kLargestBound = 1 << 16;
  const auto changes_it = [&](const HostLoop& loop) { return uses(extent, loop.var); };
  if (std::none_of(kernel.loops.begin(), kernel.loops.end(), changes_it)) return extent;
  if (const int64_t bound = facts.range(extent).max; bound <= kLargestBound) return bound;
  throw KernelError(kernel.loc,
                    format("each block needs scratch in global memory, but the grid's extent `{}` changes from one "
                           "launch to the next, with no known bound",
                           extent),
                    "use smaller tiles, or the same grid for every launch");
}

/// A row for each block of the grid, every one of which starts on a vector's boundary.
Buffer rows_for(const Buffer& scratch, const Kernel& kernel, const Facts& facts) {
  Exprs shape;
  for (auto extent = kernel.grid.rbegin(); extent != kernel.grid.rend(); ++extent)
    shape.push_back(maximum(most_blocks(*extent, kernel, facts), 0));
  shape.push_back(round_up(element_count(scratch), std::max(kVectorBits / scratch->type.bits(), 1)));
  return make_buffer(scratch->name, scratch->type, Space::Global, std::move(shape), scratch->loc);
}

Stmt redirected(const Kernel& kernel, const Buffer& scratch, const Buffer& rows) {
  const Stmt undeclared = rewrite_each<Alloc>(
      kernel.body, [&](const Stmt& s, const Alloc& alloc) { return alloc.buffer == scratch ? nothing() : s; });
  return rewrite_exprs(undeclared, [&](const Expr& e) {
    if (!is_access(e) || storage_of(e->buffer) != scratch) return e;
    const Type type = e->buffer->type;
    TW_CHECK(type.bits() == rows->type.bits());
    Exprs indices(kernel.block.rbegin(), kernel.block.rend());
    indices.push_back(linearize(e->args, e->buffer->shape));
    return redirect(e, type == rows->type ? rows : make_view(e->buffer->name, rows, type, rows->shape), indices);
  });
}

}  // namespace

void spill_scratch(Kernel& kernel, const Context& context) {
  BufferSet homeless;
  for (const auto& [buffer, placement] : kernel.placements) {
    if (buffer->space == Space::Shared && placement.offset >= kernel.shared_bytes) homeless.insert(buffer);
  }
  for (const Buffer& scratch : homeless) {
    const Buffer& rows = context.spills->emplace_back(rows_for(scratch, kernel, context.scope(kernel).facts));
    kernel.body = redirected(kernel, scratch, rows);
    kernel.placements.erase(scratch);
    kernel.placements[rows].ordering = Placement::Ordering::Always;
    context.report.refused(scratch->loc, "memory",
                           format("`{}` does not fit in shared memory, so each block takes {} bytes of global memory",
                                  scratch->name, ceil_div(element_count(scratch) * scratch->type.bits(), 8)),
                           "use smaller tiles");
  }
  if (homeless.empty()) return;
  // The launches on either side may be given the same memory, so neither may overlap this one.
  const Stmt body = rewrite(kernel.body, [](const Stmt& s) { return as_call(s, Op::AdmitNextKernel) ? nothing() : s; });
  kernel.body = seq({kernel.dependent ? eval(kernel.loc, Op::AwaitEarlierKernel) : nothing(), body});
}

}  // namespace tw
