#include "rewrite/rewrite.h"

namespace tw {

void separate_products(Kernel& kernel, const Context& context) {
  if (context.options.fuse_products) return;
  kernel.body = rewrite_exprs(kernel.body, [](const Expr& e) {
    const bool could_fuse = e->op == Op::Mul && e->type.is_float() && e->type.element_bits() >= 32;
    return could_fuse ? math("mul_rn", e->args) : e;
  });
}

}  // namespace tw
