#include "ir/buffer_uses.h"

#include "ir/effects.h"

namespace tw {

BufferSet outer_writes(const Stmt& s) {
  BufferSet written = effects_of(s).writes;
  walk_each<Alloc>(s, [&](const Stmt&, const Alloc& alloc) { written.erase(alloc.buffer); });
  return written;
}

bool mentions(const Stmt& s, const Buffer& storage) {
  return any_expr(s, [&](const Expr& e) { return is_access(e) && storage_of(e->buffer) == storage; });
}

BufferSet mentioned_in(const Stmt& s) {
  BufferSet mentioned;
  walk_exprs(s, [&](const Expr& e) {
    if (is_access(e)) mentioned.insert(storage_of(e->buffer));
  });
  return mentioned;
}

bool touches_fragment(const Stmt& s) {
  return any_expr(s, [](const Expr& e) { return is_access(e) && e->buffer->space == Space::Fragment; });
}

}  // namespace tw
