#include "arith/spans.h"
#include "ir/effects.h"
#include "ir/tile_ops.h"
#include "rewrite/rewrite.h"

namespace tw {
namespace {

bool goes(const Copy* copy, Space from, Space to) {
  return copy != nullptr && copy->mode == Copy::Mode::Plain && copy->from.buffer()->space == from &&
         copy->to.buffer()->space == to && is_whole(from == Space::Shared ? copy->from : copy->to);
}

/// What `in` and then `out` do to global memory; null if it takes a loop that would lose the copy's bounds checks.
Stmt direct_copy(SourceLoc loc, const Copy& in, const Copy& out, const Options& options) {
  const Type through = in.to.buffer()->type;
  if (through == in.from.buffer()->type || through == out.to.buffer()->type)
    return make_stmt(loc, Copy{in.from, out.to});
  if (!options.bounds_checks) return {};
  const Exprs extents = varying_extents(out.to), vars = index_vars(extents);
  const Expr value = cast(through, load(in.from.buffer(), element_at(in.from, vars)));
  return make_stmt(loc, Parallel{vars, extents, store(loc, out.to.buffer(), element_at(out.to, vars), value)});
}

/// The shared tile that `s` atomically adds, whole, to global memory; else null.
Buffer added_tile(const Stmt& s) {
  const TileAtomic* add = as<TileAtomic>(s);
  if (add == nullptr || add->op != Op::AtomicAdd || !add->source || add->table) return {};
  const Buffer &tile = add->source->buffer(), &tensor = add->to.buffer();
  const bool leaves = tile->space == Space::Shared && tensor->space == Space::Global && tile->type == tensor->type;
  return leaves && is_whole(*add->source) ? tile : Buffer();
}

/// What `in` and then `out` do to global memory, if `out` adds the tile that `in` fills; else null.
Stmt direct_add(const Copy& in, const Stmt& out) {
  if (added_tile(out) != in.to.buffer()) return {};
  TileAtomic add = *as<TileAtomic>(out);
  add.source = in.from;
  return make_stmt(out->loc, add);
}

Stmt replaced(const Stmt& body, const std::map<const StmtNode*, Stmt>& replacements) {
  return rewrite(body, [&](const Stmt& s) { return replacements.contains(s.get()) ? replacements.at(s.get()) : s; });
}

/// Finds a replacement for each pair of copies through `tile` among `stmts`.
void bypass(const Buffer& tile, const Stmts& stmts, const Options& options,
            std::map<const StmtNode*, Stmt>& replacements) {
  for (size_t first = 0; first < stmts.size(); ++first) {
    const Copy* in = as<Copy>(stmts[first]);
    if (!goes(in, Space::Fragment, Space::Shared) || storage_of(in->to.buffer()) != tile) continue;
    const BufferSet sources = effects_of(stmts[first]).reads;
    const auto disturbs = [&](const Stmt& s) {
      const Effects effects = effects_of(s);
      for (const Buffer& source : sources) {
        if (effects.writes.contains(source) || source->space == Space::Global || source->space == Space::Shared)
          return true;
      }
      return effects.opaque || effects.jumps || effects.touches(tile);
    };
    size_t second = first + 1;
    while (second < stmts.size() && !disturbs(stmts[second])) ++second;
    if (second == stmts.size()) continue;
    const Copy* out = as<Copy>(stmts[second]);
    const bool copies =
        goes(out, Space::Shared, Space::Global) && out->from.buffer() == in->to.buffer() && out->allow_bulk;
    if (Stmt direct = copies ? direct_copy(stmts[second]->loc, *in, *out, options) : direct_add(*in, stmts[second])) {
      replacements[stmts[second].get()] = std::move(direct);
      replacements[stmts[first].get()] = nothing();
    }
  }
}

}  // namespace

void forward_outputs(Kernel& kernel, const Context& context) {
  if (!context.target.has(Feature::Tma) || !context.options.tma) return;
  BufferSet tiles;
  walk_each<Copy>(kernel.body, [&](const Stmt&, const Copy& copy) {
    if (goes(&copy, Space::Shared, Space::Global)) tiles.insert(storage_of(copy.from.buffer()));
  });
  walk(kernel.body, [&](const Stmt& s) {
    if (const Buffer tile = added_tile(s)) tiles.insert(storage_of(tile));
  });
  if (tiles.empty()) return;
  const BufferSet escaping = escaping_buffers(kernel.body);
  const Spans spans = spans_in(kernel.body, context.scope(kernel));
  std::map<const StmtNode*, Stmt> replacements;
  for (const Buffer& tile : tiles) {
    std::map<const StmtNode*, Stmt> own;
    const Stmt& uses = spans.at(tile).stmts;
    walk_each<Seq>(uses, [&](const Stmt&, const Seq& members) { bypass(tile, members.stmts, context.options, own); });
    if (own.empty() || escaping.contains(tile) || effects_of(replaced(uses, own)).reads.contains(tile)) continue;
    replacements.merge(own);
    context.report.chose(tile->loc, "output", format("`{}` only carries a fragment out, and is bypassed", tile->name));
  }
  kernel.body = replaced(kernel.body, replacements);
}

}  // namespace tw
