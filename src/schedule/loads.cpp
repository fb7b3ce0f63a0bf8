#include "schedule/loads.h"

#include <algorithm>
#include <numeric>

#include "arith/spans.h"
#include "ir/buffer_uses.h"
#include "ir/tile_ops.h"
#include "target/tma.h"

namespace tw {
namespace {

/// The store that ends the body, if `s` is a Parallel loop with one.
const Store* last_store(const Stmt& s) {
  const Parallel* loop = as<Parallel>(s);
  if (loop == nullptr) return nullptr;
  const Seq* members = as<Seq>(loop->body);
  return as<Store>(members != nullptr ? members->stmts.back() : loop->body);
}

Buffer destination_of(const Stmt& s) {
  if (const Copy* copy = as<Copy>(s)) return copy->to.buffer();
  const Store* store = last_store(s);
  return store != nullptr ? store->target->buffer : Buffer();
}

/// Does the loop give each element of a buffer one of global memory, or zero, in a way that cp.async is likely to take?
bool is_gather(const Stmt& s, const Survey& survey) {
  const Parallel& loop = *as<Parallel>(s);
  const Store& store = *last_store(s);
  const Region tile = whole(store.target->buffer);
  const Expr& value = store.value;
  const Expr& element = value->op == Op::Select && is_zero(value->args[2]) ? value->args[1] : value;
  if (loop.asynchronous || loop.vars.empty() || !equal(loop.extents, varying_extents(tile)) ||
      !equal(store.target->args, element_at(tile, loop.vars)) || element->op != Op::Load || element->args.empty() ||
      element->type != tile.buffer()->type ||
      (element->type.bits() < 32 && !uses(element->args.back(), loop.vars.back()))) {
    return false;
  }
  const Stmts members = statements_of(loop.body);
  return std::all_of(members.begin(), members.end() - 1, [](const Stmt& member) { return as<Let>(member); }) &&
         !any_expr(loop.body, [&](const Expr& e) {
           return e->purity != Purity::Pure || (e->op == Op::Load && !survey.is_read_only(e->buffer));
         });
}

bool is_whole_load(const Stmt& s, const Survey& survey) {
  const Buffer tile = destination_of(s);
  if (!tile || tile->space != Space::Shared || tile->rank() == 0) return false;
  const Copy* copy = as<Copy>(s);
  if (copy == nullptr) return is_gather(s, survey);
  return copy->mode == Copy::Mode::Plain && survey.is_read_only(copy->from.buffer()) && is_whole(copy->to) &&
         copy->from.buffer()->type == tile->type;
}

/// `if c { S[i] = a } else { S[i] = b }` at the end of a Parallel loop becomes one store.
Stmt merge_stores(const Stmt& s) {
  Parallel loop = *as<Parallel>(s);
  Stmts members = statements_of(loop.body);
  const If* branch = as<If>(members.back());
  if (branch == nullptr) return s;
  const Store *first = as<Store>(branch->then_body), *second = as<Store>(branch->else_body);
  if (first == nullptr || second == nullptr || !equal(first->target, second->target) ||
      first->value->type != second->value->type)
    return s;
  members.back() =
      make_stmt(members.back()->loc, Store{first->target, select(branch->condition, first->value, second->value)});
  loop.body = seq(std::move(members));
  return make_stmt(s->loc, std::move(loop));
}

/// The Copy that does what a gather does, if it reads a box; else null.
Stmt as_copy(const Stmt& gather, const Scope& scope) {
  const Store& store = *last_store(gather);
  if (store.value->op != Op::Load) return {};
  const std::optional<Region> box = box_of(store.value, gather, scope);
  return box ? make_stmt(gather->loc, Copy{*box, whole(store.target->buffer)}) : Stmt();
}

/// Does every mention of `tile` in `body` belong to a visit?
bool is_only_visited(const Stmt& body, const Buffer& tile, const Survey& survey) {
  enum class State { Empty, Loaded, Used, Jumped };
  State state = State::Empty;
  for (const Stmt& member : statements_of(body)) {
    const Effects effects = effects_of(member);
    if (effects.writes.contains(tile)) {
      if (state == State::Loaded) return false;
      bool inner_ok = as<If>(member) != nullptr || as<For>(member) != nullptr || as<While>(member) != nullptr;
      for_bodies(member, [&](const Stmt& inner) { inner_ok = inner_ok && is_only_visited(inner, tile, survey); });
      for_own_exprs(member, [&](const Expr& e) { inner_ok = inner_ok && !effects_of(e).touches(tile); });
      const bool loads = is_whole_load(member, survey) && !effects.reads.contains(tile);
      if (!loads && !inner_ok) return false;
      state = loads ? State::Loaded : State::Empty;
    } else if (effects.reads.contains(tile)) {
      if (state == State::Empty || state == State::Jumped || effects.jumps) return false;
      state = State::Used;
    } else if (effects.jumps && state != State::Empty) {
      if (state == State::Loaded) return false;
      state = State::Jumped;
    }
  }
  return state != State::Loaded;
}

}  // namespace

std::optional<Region> box_of(const Expr& element, const Stmt& parallel, const Scope& scope) {
  const Parallel& loop = *as<Parallel>(parallel);
  Scope inner = scope.inside(parallel);
  for (const Stmt& member : statements_of(loop.body)) {
    if (as<Let>(member) != nullptr) inner.pass(member);
  }
  VarSet inside = effects_of(loop.body).binds;
  inside.insert(loop.vars.begin(), loop.vars.end());
  inside.insert(scope.thread);

  Exprs start, extents;
  size_t next = 0;
  for (const Expr& written : element->args) {
    const Expr index = inner.facts.expand(written);
    const bool moves = next < loop.vars.size() && uses(index, loop.vars[next]);
    start.push_back(inner.facts.simplify(moves ? index - loop.vars[next] : index));
    extents.push_back(moves ? loop.extents[next++] : 1);
    if (!is_timeless(start.back()) || uses_any(start.back(), inside)) return std::nullopt;
  }
  if (next != loop.vars.size()) return std::nullopt;
  return Region{address(element->buffer, std::move(start), Access::ReadWrite), std::move(extents)};
}

void recognize_loads(Kernel& kernel, const Context& context, const Survey& survey) {
  const bool by_hand = survey.own_barriers || survey.own_async_copies || survey.own_bulk_copies ||
                       survey.own_async_products || !context.options.automatic_barriers;
  kernel.body = rewrite_each<For>(kernel.body, [&](const Stmt& s, For loop) {
    const Stmts members = statements_of(loop.body);
    const auto loads = [&](const Stmt& member) { return as<Copy>(member) != nullptr && is_whole_load(member, survey); };
    const auto multiplies = [](const Stmt& member) { return as<Gemm>(member) != nullptr; };
    if (by_hand || loop.kind != For::Kind::Serial || any_stmt(loop.body, &is_pipelined) ||
        std::none_of(members.begin(), members.end(), loads) || std::none_of(members.begin(), members.end(), multiplies))
      return s;
    loop.kind = For::Kind::Pipelined;
    loop.factor = 1;
    return make_stmt(s->loc, std::move(loop));
  });

  const auto in_loop = [&](const Stmt& s, const Scope& scope) -> Stmt {
    const Parallel* loop = as<Parallel>(s);
    if (loop == nullptr) return {};
    const Stmt merged = loop->table ? s : merge_stores(s);
    if (loop->table || !is_whole_load(merged, survey)) return s;
    const Stmt copy = as_copy(merged, scope);
    return copy ? copy : merged;
  };
  kernel.body = rewrite(kernel.body, context.scope(kernel), [&](const Stmt& s, const Scope& scope) {
    return is_pipelined(s) ? rewrite(s, scope, in_loop) : Stmt();
  });
}

BufferSet pick_loads(const Kernel& kernel, const Context& context, const Survey& survey) {
  const Stmt& body = kernel.body;
  BufferSet picked;
  walk(body, [&](const Stmt& s) {
    if (is_whole_load(s, survey)) picked.insert(storage_of(destination_of(s)));
  });
  walk_exprs(body, [&](const Expr& e) {
    if (is_access(e) && e->buffer->base) picked.erase(e->buffer->base);
  });
  const Spans spans = spans_in(body, context.scope(kernel));
  std::erase_if(picked, [&](const Buffer& tile) {
    return survey.escaping.contains(tile) || !is_only_visited(spans.at(tile).stmts, tile, survey);
  });
  return picked;
}

Buffer loaded_by(const Stmt& s, const BufferSet& picked) {
  const Buffer tile = destination_of(s);
  return tile && picked.contains(tile) ? tile : Buffer();
}

std::vector<Visit> visits_in(const Stmts& members, const BufferSet& picked) {
  std::vector<Visit> visits;
  std::map<Buffer, size_t, ByAge> open;  // The visit that each tile is in.
  for (size_t at = 0; at < members.size() && !picked.empty(); ++at) {
    walk(members[at], [&](const Stmt& s) {
      if (const Buffer refilled = loaded_by(s, picked)) open.erase(refilled);
    });
    for (const Buffer& storage : mentioned_in(members[at])) {
      if (!open.contains(storage)) continue;
      Visit& visit = visits[open.at(storage)];
      if (visit.first_use == visit.load) visit.first_use = at;
      visit.last_use = at;
    }
    if (const Buffer tile = loaded_by(members[at], picked)) {
      open[tile] = visits.size();
      visits.push_back({tile, at, at, at});
    }
  }
  for (const Visit& visit : visits) TW_CHECK(visit.first_use != visit.load);
  return visits;
}

void for_each_sequence(const Stmt& body, Callback<void(const Stmts&)> visitor) {
  const Stmts members = statements_of(body);
  visitor(members);
  for (const Stmt& member : members) for_bodies(member, [&](const Stmt& inner) { for_each_sequence(inner, visitor); });
}

Stmts bind_bounds(SourceLoc loc, For& loop) {
  Stmts bindings;
  for (Expr* bound : {&loop.start, &loop.stop}) {
    if (is_timeless(*bound)) continue;
    const Expr value = make_var(loop.var->text + (bound == &loop.start ? "_start" : "_stop"), loop.var->type);
    bindings.push_back(make_stmt(loc, Let{value, *bound}));
    *bound = value;
  }
  return bindings;
}

Ring::Ring(const Buffer& tile, int depth, Kernel& kernel) : tile_(tile), slots_(tile) {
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

Stmt Ring::redirect_to(const Expr& slot, const Stmt& s) const {
  if (slots_ == tile_) return s;
  return rewrite_exprs(s, [&](const Expr& e) {
    if (!is_access(e) || e->buffer != tile_) return e;
    Exprs indices = e->args;
    indices.insert(indices.begin(), slot);
    return redirect(e, slots_, std::move(indices));
  });
}

int64_t shared_bytes_with(const Depths& rings, const Kernel& kernel, bool repeats) {
  constexpr int64_t kForBarriers = 1024;
  BufferSet early, late;
  for (const Stmt& member : statements_of(kernel.body)) {
    bool uses_ring = repeats;
    walk_exprs(member, [&](const Expr& e) {
      if (!is_access(e) || e->buffer->space != Space::Shared) return;
      late.insert(storage_of(e->buffer));
      uses_ring |= rings.contains(e->buffer);
    });
    if (!uses_ring) continue;
    early.insert(late.begin(), late.end());
    late.clear();
  }
  const auto total = [&](const BufferSet& buffers) {
    int64_t bytes = kForBarriers;
    for (const Buffer& buffer : buffers) {
      const int64_t each = (shared_bytes(buffer, kernel) + kBulkAlignment - 1) / kBulkAlignment * kBulkAlignment;
      bytes += each * (rings.contains(buffer) ? rings.at(buffer) : 1);
    }
    return bytes;
  };
  return std::max(total(early), total(late));
}

}  // namespace tw
