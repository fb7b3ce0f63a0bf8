#include "rewrite/rewrite.h"

namespace tw {

void complete_async_copies(Kernel& kernel, const Context& context) {
  if (!context.options.complete_async_copies ||
      contains_op(kernel.body, {Op::CpAsync, Op::CpAsyncWait, Op::CpAsyncArrive}))
    return;
  kernel.body = rewrite(kernel.body, [](const Stmt& s) {
    if (const Copy* copy = as<Copy>(s); copy != nullptr && copy->mode == Copy::Mode::Async) {
      Copy plain = *copy;
      plain.mode = Copy::Mode::Plain;
      return make_stmt(s->loc, plain);
    }
    if (const Parallel* loop = as<Parallel>(s); loop != nullptr && loop->asynchronous) {
      Parallel plain = *loop;
      plain.asynchronous = false;
      return make_stmt(s->loc, plain);
    }
    return as_call(s, Op::CpAsyncCommit) ? nothing() : s;
  });
}

}  // namespace tw
