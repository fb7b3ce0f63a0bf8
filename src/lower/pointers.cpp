#include <algorithm>

#include "ir/effects.h"
#include "lower/lower.h"
#include "lower/outline.h"

namespace tw {
namespace {

using Addresses = std::map<Buffer, Expr, ByAge>;

bool moves_vectors(const Stmt& s) {
  const For* loop = as<For>(s);
  return as<Parallel>(s) || as<Copy>(s) || (loop != nullptr && loop->kind == For::Kind::Vectorized);
}

/// Do the tensors that `s` gets through pointers all start on 16 bytes?
Expr are_aligned(const Stmt& s, const Addresses& addresses) {
  const Effects effects = effects_of(s);
  Expr aligned = make_bool(true);
  for (const auto& [tensor, address] : addresses) {
    const auto declares = [&, &made = tensor](const Stmt& inner) {
      return as<Alloc>(inner) != nullptr && as<Alloc>(inner)->buffer == made;
    };
    if (effects.touches(tensor) && !any_stmt(s, declares)) aligned = aligned && eq(address % kVectorBytes, 0);
  }
  return aligned;
}

}  // namespace

void test_pointers(Kernel& kernel, const Context& context) {
  Addresses addresses;
  const Stmt named = rewrite_each<Alloc>(kernel.body, [&](const Stmt& s, const Alloc& alloc) {
    if (!alloc.pointer || alloc.pointer->op != Op::Bitcast) return s;
    const Expr address = addresses[alloc.buffer] = make_var(alloc.buffer->name + "_address", kInt64);
    return seq({make_stmt(s->loc, Let{address, bitcast(kInt64, alloc.pointer->args[0])}),
                make_stmt(s->loc, Alloc{alloc.buffer, bitcast(kPointer, address)})});
  });
  if (addresses.empty()) return;

  Stmts tests;
  kernel.body = rewrite(named, context.scope(kernel), [&](const Stmt& s, const Scope& /*scope*/) -> Stmt {
    if (!moves_vectors(s)) return {};
    const Expr aligned = are_aligned(s, addresses);
    return is_int(aligned, 1) ? s : tests.emplace_back(when(s->loc, aligned, with_fresh_vars(s), s));
  });
  // The two forms of a tile operation deal its iterations differently, so all threads must take the same.
  kernel.body = rebuild(outline(kernel, context), [&](const Step& step, const Stmt& s) {
    const bool is_test = std::find(tests.begin(), tests.end(), step.stmt) != tests.end();
    return is_test && step.diverges ? as<If>(step.stmt)->else_body : s;
  });
}

}  // namespace tw
