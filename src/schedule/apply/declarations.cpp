#include "schedule/apply/declarations.h"

#include "ir/buffer_uses.h"

namespace tw {

void declare_new_buffers(Kernel& kernel) {
  BufferSet buffers = mentioned_in(kernel.body);
  walk_each<Alloc>(kernel.body, [&](const Stmt&, const Alloc& alloc) { buffers.erase(alloc.buffer); });
  Stmts members = {take_declarations(kernel)};
  for (const Buffer& buffer : buffers) {
    if (buffer->space != Space::Global) members.push_back(make_stmt(buffer->loc, Alloc{buffer}));
  }
  members.push_back(kernel.body);
  kernel.body = seq(std::move(members));
}

Stmt take_declarations(Kernel& kernel) {
  Stmts declarations, rest;
  for (const Stmt& member : statements_of(kernel.body)) {
    const Alloc* alloc = as<Alloc>(member);
    (alloc != nullptr && !alloc->pointer ? declarations : rest).push_back(member);
  }
  kernel.body = seq(std::move(rest));
  return seq(std::move(declarations));
}

}  // namespace tw
