#include "infer/shared_layouts.h"

#include "infer/infer.h"
#include "ir/effects.h"
#include "layout/indices.h"
#include "layout/swizzle.h"

namespace tw {

void swizzle_if_free(Kernel& kernel, const Buffer& buffer, int width) {
  const Buffer& storage = storage_of(buffer);
  if (width == 0 || kernel.placement(storage).map) return;
  // The map is over the storage's own elements, and over all of them, though a view may be shorter.
  std::vector<int64_t> shape = static_shape(buffer);
  shape.back() = shape.back() * buffer->type.bits() / storage->type.bits();
  if (product(shape) != element_count(storage))
    shape.insert(shape.begin(), (element_count(storage) - 1) / product(shape) + 1);
  kernel.placements[storage].map = swizzled_map(shape, storage->type, width);
}

void choose_shared_layouts(Kernel& kernel, const Context& /*context*/) {
  // Thread-level code and views have often been arranged for row-major order, and a tile that only whole rows pass
  // through has no conflicts to avoid.
  BufferSet keep_plain = escaping_buffers(kernel.body), walked_by_loops;
  const auto note = [&](const Stmt& s, BufferSet& set) {
    for_own_exprs(s, [&](const Expr& own) {
      walk(own, [&](const Expr& e) {
        if (is_access(e) && e->buffer->space == Space::Shared)
          (e->buffer->base ? keep_plain : set).insert(storage_of(e->buffer));
      });
    });
  };
  const auto visit = [&](const auto& self, const Stmt& s) -> void {
    if (const Parallel* loop = as<Parallel>(s))
      return walk(loop->body, [&](const Stmt& member) { note(member, walked_by_loops); });
    if (!as<Copy>(s) && !as<Gemm>(s)) note(s, keep_plain);
    for_bodies(s, [&](const Stmt& body) { self(self, body); });
  };
  visit(visit, kernel.body);
  for (const Buffer& buffer : walked_by_loops) {
    if (!keep_plain.contains(buffer))
      swizzle_if_free(kernel, buffer, widest_swizzle(static_shape(buffer), buffer->type));
  }
}

}  // namespace tw
