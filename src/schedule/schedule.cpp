#include "schedule/schedule.h"

#include "schedule/steps.h"

namespace tw {
namespace {

/// Takes the declarations of buffers on the chip out of the top of the body, and returns those buffers.
BufferSet undeclare(Kernel& kernel) {
  BufferSet declared;
  Stmts rest;
  for (const Stmt& member : statements_of(kernel.body)) {
    const Alloc* alloc = as<Alloc>(member);
    if (alloc != nullptr && !alloc->pointer) {
      declared.insert(alloc->buffer);
    } else {
      rest.push_back(member);
    }
  }
  kernel.body = seq(std::move(rest));
  return declared;
}

/// Declares `buffers` again, less the shared ones that rings have replaced, along with those that are new.
void declare(BufferSet buffers, Kernel& kernel) {
  BufferSet mentioned;
  walk_exprs(kernel.body, [&](const Expr& e) {
    if (is_access(e) && e->buffer->space != Space::Global) mentioned.insert(storage_of(e->buffer));
  });
  buffers.insert(mentioned.begin(), mentioned.end());
  walk_each<Alloc>(kernel.body, [&](const Stmt&, const Alloc& inner) { buffers.erase(inner.buffer); });
  const auto is_unused = [&](const Buffer& buffer) {
    return buffer->space == Space::Shared && !mentioned.contains(buffer);
  };
  Stmts members;
  for (const Buffer& buffer : buffers) {
    if (!is_unused(buffer)) members.push_back(make_stmt(buffer->loc, Alloc{buffer}));
  }
  std::erase_if(kernel.placements, [&](const auto& entry) { return is_unused(entry.first); });
  members.push_back(kernel.body);
  kernel.body = seq(std::move(members));
}

/// The search for a depth that fits starts from the author's.
void cap_stages(Kernel& kernel, const Context& context) {
  constexpr int kMostStages = 32;
  kernel.body = rewrite_each<For>(kernel.body, [&](const Stmt& s, For loop) {
    if (loop.kind != For::Kind::Pipelined || loop.factor <= kMostStages) return s;
    context.report.refused(s->loc, "pipeline",
                           format("num_stages={} counts as {}, the most", loop.factor, kMostStages));
    loop.factor = kMostStages;
    return make_stmt(s->loc, std::move(loop));
  });
}

/// Unrolling a loop of products only lengthens the compile.
void settle_loop_kinds(Kernel& kernel) {
  kernel.body = rewrite_each<For>(kernel.body, [](const Stmt& s, For loop) {
    if (loop.kind != For::Kind::Pipelined) return s;
    const bool heavy = any_stmt(s, [](const Stmt& node) { return as<Gemm>(node) || as<Copy>(node); });
    loop.kind = heavy ? For::Kind::Rolled : For::Kind::Serial;
    loop.factor = 0;
    return make_stmt(s->loc, std::move(loop));
  });
}

}  // namespace

void schedule(Kernel& kernel, const Context& context) {
  cap_stages(kernel, context);
  BufferSet declared = undeclare(kernel);
  const Survey survey = Survey::of(kernel, context);
  recognize_loads(kernel, context, survey);
  std::optional<Roles> roles = plan_roles(kernel, context, survey);
  if (roles) stream_small_loads(kernel, context, survey, *roles);

  const bool may_stage = roles ? roles->stages_outputs : context.restraint < kNoStaging;
  if (!may_stage && context.target.has(Feature::Tma) && has_product(kernel.body)) {
    context.report.refused(kernel.loc, "output", "outputs are stored from registers, as staging them takes room");
  }
  const bool staged = may_stage && stage_outputs(kernel, context, survey);
  order_blocks(kernel, context, survey, roles && roles->persistent ? roles->blocks_per_sm : 0);
  if (staged) await_outputs(kernel);

  Stmt loading_order;
  if (roles) {
    issue_early(kernel, context, *roles);
    read_early(kernel, context, survey, *roles);
    loading_order = rotate_loops(kernel, context, survey, *roles);
  } else {
    pipeline_loops(kernel, context, survey);
    start_loads_together(kernel, context, survey);
  }
  if (!survey.own_async_products) delay_waits(kernel);
  if (roles) {
    take_turns(kernel, context, survey, *roles);
    specialize(kernel, context, *roles, loading_order);
  }

  settle_loop_kinds(kernel);
  declare(std::move(declared), kernel);
}

}  // namespace tw
