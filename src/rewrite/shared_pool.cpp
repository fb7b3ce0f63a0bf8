// Shared buffers of run-time size lie one after another in a pool. To later passes that is one more buffer, as large as
// the block has room for; a launch takes only the part of it that its sizes need.
#include <algorithm>

#include "layout/indices.h"
#include "rewrite/element_accesses.h"
#include "rewrite/rewrite.h"

namespace tw {
namespace {

/// Each buffer starts on a row of the banks.
constexpr int kRowBytes = 128, kRowBits = 8 * kRowBytes;
constexpr int64_t kPoolBytesOnCpu = int64_t{1} << 23;

bool has_run_time_shape(const Buffer& buffer) {
  return buffer->space == Space::Shared && !std::all_of(buffer->shape.begin(), buffer->shape.end(), as_int);
}

/// It saturates far beyond any room, so that no sizes can wrap round to ones that fit.
Expr rows_of(const Buffer& buffer) {
  constexpr int64_t kMostBits = int64_t{1} << 30;
  Expr bits = make_int(buffer->type.bits(), kInt64);
  for (const Expr& extent : buffer->shape)
    bits = minimum(bits * minimum(maximum(cast(kInt64, extent), 0), kMostBits), kMostBits);
  return ceil_div(bits, kRowBits);
}

int64_t room_for_pool(const Kernel& kernel, const Target& target) {
  if (target.kind() != Target::Kind::Cuda) return kPoolBytesOnCpu;
  int64_t left = target.shared_bytes_per_block();
  walk_each<Alloc>(kernel.body, [&](const Stmt&, const Alloc& alloc) {
    const Buffer& buffer = alloc.buffer;
    if (buffer->space == Space::Shared && !has_run_time_shape(buffer))
      left -= element_count(buffer) * buffer->type.bits() / 8;
  });
  // The others may yet turn out to share their bytes.
  return std::max(left, target.shared_bytes_per_block() / 4) / kRowBytes * kRowBytes;
}

}  // namespace

void pool_shared_memory(Kernel& kernel, const Context& context) {
  const auto is_moved = [](const Buffer& buffer) {
    return has_run_time_shape(buffer) || has_run_time_shape(storage_of(buffer));
  };
  std::map<Buffer, Expr, ByAge> first_rows;
  Expr rows = make_int(0, kInt64);
  walk_each<Alloc>(kernel.body, [&](const Stmt& s, const Alloc& alloc) {
    if (!has_run_time_shape(alloc.buffer) || !first_rows.emplace(alloc.buffer, rows).second) return;
    if (kernel.placement(alloc.buffer).map)
      throw KernelError(s->loc, format("`{}` has a run-time size, so it cannot have a layout", alloc.buffer->name));
    rows = rows + rows_of(alloc.buffer);
  });
  if (first_rows.empty() && !any_expr(kernel.body, [&](const Expr& e) { return is_access(e) && is_moved(e->buffer); }))
    return;
  kernel.body = with_element_accesses(kernel.body, is_moved);

  Buffer pool;
  if (!first_rows.empty()) {
    const Buffer& first = first_rows.begin()->first;
    const Expr used = rows * kRowBytes;
    const int64_t room = room_for_pool(kernel, context.target);
    const int64_t bytes = std::clamp<int64_t>(context.scope(kernel).facts.range(used).max, kRowBytes, room);
    pool = make_buffer(first_rows.size() == 1 ? first->name : "pool", kUInt8, Space::Shared, {bytes}, first->loc);
    Stmt check = nothing();
    if (context.target.kind() == Target::Kind::Cuda) {
      kernel.placements[pool].used_bytes = used;
    } else {
      const std::string fault = format("shared buffers of run-time size may take {} bytes together", bytes);
      check = eval(first->loc, Op::Assert, {le(used, bytes), make_string(fault)});
    }
    for (const auto& [buffer, row] : first_rows) kernel.body = redeclared(kernel.body, buffer, {});
    kernel.body = seq({check, make_stmt(first->loc, Alloc{pool}), kernel.body});
  }

  std::map<Buffer, Buffer, ByAge> flat_views;
  kernel.body = rewrite_exprs(kernel.body, [&](const Expr& e) {
    if (!is_access(e) || !is_moved(e->buffer)) return e;
    const Buffer& buffer = e->buffer;
    const int bits = buffer->type.bits();
    if (kRowBits % bits != 0)
      throw KernelError({}, format("`{}` has a run-time size, so it cannot hold {}", buffer->name, buffer->type));
    const auto row = first_rows.find(storage_of(buffer));
    const Buffer& storage = row == first_rows.end() ? storage_of(buffer) : pool;
    Buffer& flat = flat_views[buffer];
    if (!flat) {
      const int64_t count = element_count(storage) * storage->type.bits() / bits;
      flat = make_view(buffer->name, storage, buffer->type, {count}, buffer->loc);
    }
    const Expr start = row == first_rows.end() ? 0 : cast(kInt32, row->second) * (kRowBits / bits);
    return redirect(e, flat, {start + cast(kInt32, linearize(e->args, buffer->shape))});
  });
}

}  // namespace tw
