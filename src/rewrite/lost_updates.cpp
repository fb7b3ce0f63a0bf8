#include <algorithm>

#include "rewrite/rewrite.h"

namespace tw {
namespace {

/// The first store in `body` that adds to, or otherwise updates, an element of memory that `var` has no say in.
Stmt find_shared_update(const Stmt& body, const Expr& var) {
  VarSet varying = {var};
  const auto varies = [&](const Expr& e) { return uses_any(e, varying) || !is_timeless(e); };
  for (const Stmt& s : statements_of(body)) {
    if (const Let* let = as<Let>(s); let != nullptr && varies(let->value)) varying.insert(let->var);
    if (any_stmt(s, [](const Stmt& inner) { return as<Jump>(inner) != nullptr; })) break;
    const Store* write = as<Store>(s);
    if (write == nullptr) continue;
    const Expr& target = write->target;
    if (target->buffer->space != Space::Global && target->buffer->space != Space::Shared) continue;
    const auto is_old_value = [&](const Expr& e) {
      return e->buffer == target->buffer && equal(e->args, target->args);
    };
    if (std::none_of(target->args.begin(), target->args.end(), varies) && any_node(write->value, is_old_value))
      return s;
  }
  return {};
}

}  // namespace

void check_lost_updates(Kernel& kernel, const Context& context) {
  walk_each<Parallel>(kernel.body, [&](const Stmt&, const Parallel& loop) {
    for (size_t d = 0; d < loop.vars.size(); ++d) {
      const Stmt update = is_int(loop.extents[d], 1) ? Stmt() : find_shared_update(loop.body, loop.vars[d]);
      if (!update) continue;
      return context.report.warn(
          update->loc, "race",
          format("every `{}` of a parallel loop updates the same element of `{}`, so updates may be lost; use "
                 "T.atomic_add, a reduction or a serial loop",
                 loop.vars[d], as<Store>(update)->target->buffer->name));
    }
  });
}

}  // namespace tw
