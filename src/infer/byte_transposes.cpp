#include "infer/byte_transposes.h"

#include "ir/tile_ops.h"

namespace tw {
namespace {

/// Of the result: a thread reads a word from each of 16 rows, and writes a vector to each of 4.
constexpr int kBlockRows = 4, kBlockColumns = kVectorBytes;

/// The store, if `s` fills all of a shared matrix of bytes with the transpose of a part of another tile.
const Store* as_transposition(const Stmt& s) {
  const Parallel* loop = as<Parallel>(s);
  const Store* move = loop != nullptr && !loop->table && loop->vars.size() == 2 ? as<Store>(loop->body) : nullptr;
  if (move == nullptr || move->value->op != Op::Load) return nullptr;
  const Buffer &to = move->target->buffer, &from = move->value->buffer;
  if (to->space != Space::Shared || from->space != Space::Shared || to->base || storage_of(from) == to ||
      to->type.bits() != 8 || move->value->type != to->type || from->rank() < 2 ||
      !equal(move->target->args, loop->vars) || !equal(to->shape, loop->extents) ||
      to->shape[0]->integer % kBlockRows != 0 || to->shape[1]->integer % kBlockColumns != 0)
    return nullptr;
  Exprs start = move->value->args;
  start.back() = start.back() - loop->vars[0];
  start.end()[-2] = start.end()[-2] - loop->vars[1];
  for (const Expr& index : start) {
    if (uses_any(Facts().simplify(index), {loop->vars[0], loop->vars[1]})) return nullptr;
  }
  return move;
}

Stmt in_blocks(SourceLoc loc, const Parallel& whole, const Store& move, bool reordered) {
  const Buffer& to = move.target->buffer;
  const Expr down = to->shape[0] / kBlockRows, across = to->shape[1] / kBlockColumns;
  const Expr block = make_var("block"), row = make_var("i"), column = make_var("j");
  // Going along diagonals, a warp's reads and writes both spread over the banks.
  const Expr top = block % down * kBlockRows, left = (block / down + block % down / 2) % across * kBlockColumns;
  const Buffer bytes = make_buffer("bytes", to->type, Space::Local, {kBlockColumns, kBlockRows}, loc);
  const Expr source = substitute(
      move.value,
      {{whole.vars[0], top + row}, {whole.vars[1], left + (reordered ? accumulator_order(column) : column)}});
  const Stmt read = loop(loc, row, kBlockRows, store(loc, bytes, {column, row}, source), For::Kind::Vectorized);
  const Stmt write =
      loop(loc, column, kBlockColumns, store(loc, to, {top + row, left + column}, load(bytes, {column, row})),
           For::Kind::Vectorized);
  const Stmt body =
      seq({make_stmt(loc, Alloc{bytes}), with_fresh_vars(loop(loc, column, kBlockColumns, read, For::Kind::Unrolled)),
           loop(loc, row, kBlockRows, write, For::Kind::Unrolled)});
  return make_stmt(loc, Parallel{{block}, {down * across}, body});
}

}  // namespace

BufferSet reorderable_operands(const Stmt& body) {
  BufferSet filled, found;
  walk(body, [&](const Stmt& s) {
    if (const Store* move = as_transposition(s)) filled.insert(move->target->buffer);
  });
  walk_each<Gemm>(body, [&](const Stmt&, const Gemm& gemm) {
    const Buffer& b = gemm.b.buffer();
    if (!filled.contains(b) || !is_whole(gemm.b) || !gemm.transpose_b) return;
    int mentions = 0;
    walk_exprs(body, [&](const Expr& e) { mentions += is_access(e) && storage_of(e->buffer) == b ? 1 : 0; });
    if (mentions == 2) found.insert(b);
  });
  return found;
}

Stmt transpose_bytes_in_blocks(const Stmt& body, const BufferSet& reordered) {
  return rewrite(body, [&](const Stmt& s) {
    const Store* move = as_transposition(s);
    return move != nullptr ? in_blocks(s->loc, *as<Parallel>(s), *move, reordered.contains(move->target->buffer)) : s;
  });
}

}  // namespace tw
