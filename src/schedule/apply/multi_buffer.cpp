#include "schedule/apply/multi_buffer.h"

#include <numeric>

#include "target/tma.h"

namespace tw {

MultiBuffer::MultiBuffer(const Buffer& tile, int depth, Kernel& kernel) : tile_(tile), slots_(tile) {
  Placement placement = kernel.placement(tile);
  placement.ordering = Placement::Ordering::Scheduled;
  if (depth > 1) {
    Exprs shape = tile->shape;
    if (std::optional<IndexMap>& map = placement.map) {
      // A standard swizzle's tile is a whole number of its patterns, so every slot starts on one.
      const Expr slot = make_var("slot");
      map->vars.insert(map->vars.begin(), slot);
      map->shape.insert(map->shape.begin(), depth);
      map->offset = slot * map->size + map->offset;
      map->size = map->size * depth;
    } else {
      // Unused rows keep every slot aligned.
      constexpr int64_t kAlignmentBits = int64_t{kBulkAlignment} * 8;
      const int64_t row_bits = tile->strides[0]->integer * tile->type.bits();
      const int64_t step = kAlignmentBits / std::gcd(row_bits, kAlignmentBits);
      shape[0] = ceil_div(shape[0], step) * step;
    }
    shape.insert(shape.begin(), depth);
    slots_ = make_buffer(tile->name, tile->type, Space::Shared, std::move(shape), tile->loc);
  }
  kernel.placements[slots_] = std::move(placement);
}

Stmt MultiBuffer::redirect_to(const Expr& slot, const Stmt& s) const {
  if (slots_ == tile_) return s;
  return rewrite_exprs(s, [&](const Expr& e) {
    if (!is_access(e) || e->buffer != tile_) return e;
    Exprs indices = e->args;
    indices.insert(indices.begin(), slot);
    return redirect(e, slots_, std::move(indices));
  });
}

}  // namespace tw
