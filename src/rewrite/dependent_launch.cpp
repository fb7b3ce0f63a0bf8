#include "rewrite/rewrite.h"

namespace tw {

void lift_launch_waits(Kernel& kernel, const Context& context) {
  kernel.dependent = context.target.has(Feature::DependentLaunch) && contains_op(kernel.body, {Op::AwaitEarlierKernel});
  const bool is_scheduled = any_stmt(kernel.body, [](const Stmt& s) {
    return as<Gemm>(s) || (as<For>(s) && as<For>(s)->kind == For::Kind::Pipelined);
  });
  const bool overlaps = context.target.has(Feature::DependentLaunch);
  if (overlaps && !is_scheduled) return;
  kernel.body = rewrite(kernel.body, [&](const Stmt& s) {
    if (!as_call(s, Op::AwaitEarlierKernel) && (overlaps || !as_call(s, Op::AdmitNextKernel))) return s;
    context.report.chose(s->loc, "launch",
                         overlaps ? "the wait moves to the kernel's start, so that loads may run ahead"
                                  : "kernels never overlap before sm_90");
    return nothing();
  });
}

void restore_launch_wait(Kernel& kernel, const Context& /*context*/) {
  if (kernel.dependent && !contains_op(kernel.body, {Op::AwaitEarlierKernel}))
    kernel.body = seq({eval(kernel.loc, Op::AwaitEarlierKernel), kernel.body});
}

}  // namespace tw
