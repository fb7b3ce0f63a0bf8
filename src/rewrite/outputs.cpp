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

/// The element of shared memory that `s` adds, if `s` is a loop that atomically adds all of a tile to global memory.
Expr added_element(const Stmt& s) {
  const Parallel* loop = as<Parallel>(s);
  const Expr add = loop != nullptr && !loop->table ? as_call(loop->body, Op::AtomicAdd) : Expr();
  if (!add || add->args[0]->op != Op::Address || add->args[0]->buffer->space != Space::Global) return {};
  const Expr& element = add->args[1];
  if (element->op != Op::Load || element->buffer->space != Space::Shared) return {};
  const Region tile = whole(element->buffer);
  return equal(loop->extents, varying_extents(tile)) && equal(element->args, element_at(tile, loop->vars)) ? element
                                                                                                           : Expr();
}

/// What `in` and then `out` do to global memory, if `out` adds the tile that `in` fills; else null.
Stmt direct_add(const Copy& in, const Stmt& out) {
  const Expr element = added_element(out);
  if (!element || element->buffer != in.to.buffer()) return {};
  const Expr source = cast(element->type, load(in.from.buffer(), element_at(in.from, as<Parallel>(out)->vars)));
  return rewrite_exprs(out, [&](const Expr& e) { return e == element ? source : e; });
}

/// Replaces each pair of copies through `tile` among `stmts`.
Stmt bypass(const Buffer& tile, Stmts stmts, const Options& options) {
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
      stmts[second] = std::move(direct);
      stmts[first] = nothing();
    }
  }
  return seq(std::move(stmts));
}

}  // namespace

void forward_outputs(Kernel& kernel, const Context& context) {
  if (!context.target.has(Feature::Tma) || !context.options.tma) return;
  BufferSet tiles;
  walk_each<Copy>(kernel.body, [&](const Stmt&, const Copy& copy) {
    if (goes(&copy, Space::Shared, Space::Global)) tiles.insert(storage_of(copy.from.buffer()));
  });
  walk(kernel.body, [&](const Stmt& s) {
    if (const Expr element = added_element(s)) tiles.insert(storage_of(element->buffer));
  });
  for (const Buffer& tile : tiles) {
    const Stmt bypassed = rewrite_each<Seq>(
        kernel.body, [&](const Stmt&, const Seq& members) { return bypass(tile, members.stmts, context.options); });
    if (effects_of(bypassed).reads.contains(tile) || escaping_buffers(bypassed).contains(tile)) continue;
    kernel.body = bypassed;
    context.report.chose(tile->loc, "output", format("`{}` only carries a fragment out, and is bypassed", tile->name));
  }
}

}  // namespace tw
