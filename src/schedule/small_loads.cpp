// A consumer's own load from global memory queues behind all that TMA has been asked for, which takes longer than a
// product does. So scales, biases and the like travel with the tiles instead.

#include <algorithm>

#include "arith/speculation.h"
#include "schedule/steps.h"
#include "target/tma.h"

namespace tw {
namespace {

constexpr int64_t kMostBytes = 4096;

/// Waiting for a box, reading it and freeing it take a while, which the next products hide unless they need the result.
void sink_behind_products(Stmts& members, size_t at) {
  const auto reader = members.begin() + static_cast<ptrdiff_t>(at);
  if (contains_trait(*reader, Trait::Shows)) return;
  const Effects effects = effects_of(*reader);
  const auto limit =
      std::find_if(reader + 1, members.end(), [&](const Stmt& s) { return conflict(effects, effects_of(s)); });
  const auto products = std::find_if(reader + 1, limit, is_wgmma);
  if (products != limit) std::rotate(reader, reader + 1, std::find_if_not(products, limit, is_wgmma));
}

class Streamer {
 public:
  Streamer(const Kernel& kernel, const Context& context, const Survey& survey, const Roles& roles)
      : kernel_(kernel), context_(context), survey_(survey), picked_(pick_loads(kernel, context, survey)) {
    // TMA takes as long over a short row as over one of 128 bytes, so a box may add only a quarter to its rows.
    for (const auto& [tile, slots] : roles.rings) most_rows_ += slots > 1 ? shared_bytes(tile, kernel) / 128 / 4 : 0;
  }

  /// A box whose start depends on the consumers differs from thread to thread, so only a producer may load one.
  bool has_ring_for_each_box(const Roles& roles) const {
    return std::all_of(boxes_.begin(), boxes_.end(), [&](const Buffer& box) { return roles.rings.contains(box); });
  }

  /// A sequence, from whose first product on the producer may be busy.
  Stmt visit(const Stmt& body, Scope scope, bool is_busy) {
    Stmts members;
    std::vector<size_t> readers;
    for (const Stmt& member : statements_of(body)) {
      if (has_product(member) && any_stmt(member, &is_pipelined)) {
        members.push_back(map_bodies(member, scope, [&](const Stmt& inner, const Scope& inside) {
          return visit(inner, inside, is_busy || is_pipelined(member));
        }));
        is_busy = true;
      } else {
        members.push_back(is_busy ? stream(member, scope) : member);
        if (members.back() != member) readers.push_back(members.size() - 1);
      }
      scope.pass(member);
    }
    // Last first, so that the positions of the others hold.
    for (auto at = readers.rbegin(); at != readers.rend(); ++at) sink_behind_products(members, *at);
    return members == statements_of(body) ? body : seq(std::move(members));
  }

 private:
  /// `s`, after copies of the boxes of global memory that it reads.
  Stmt stream(const Stmt& s, const Scope& scope) {
    // The producer makes its own loads of whatever an address or a branch may need.
    const Let* let = as<Let>(s);
    const auto is_load = [&](const Stmt& node) { return as<Copy>(node) != nullptr || loaded_by(node, picked_); };
    if ((let != nullptr && !let->var->type.is_float()) || any_stmt(s, is_load) || effects_of(s).jumps) return s;
    // A box is loaded whether or not the conditions around its uses hold.
    if (may_divide_by_zero(s, scope.facts)) return s;

    Bindings first = {{kernel_.thread, 0}};
    walk(s, [&](const Stmt& node) {
      if (const For* loop = as<For>(node)) first[loop->var] = 0;
      if (const Parallel* loop = as<Parallel>(node)) {
        for (const Expr& var : loop->vars) first[var] = 0;
      }
    });
    VarSet bound_inside;
    walk_each<Let>(s, [&](const Stmt&, const Let& inner) { bound_inside.insert(inner.var); });

    copies_.clear();
    const Stmt reader = rewrite_own_exprs(s, scope, [&](const Expr& own, const Scope& inner) {
      return rewrite(own, [&](const Expr& e) {
        if (e->op != Op::Load || e->args.empty() || e->type != e->buffer->type || !survey_.is_read_only(e->buffer))
          return e;
        Exprs start;
        for (const Expr& index : e->args) start.push_back(substitute(inner.facts.expand(index), first));
        const auto is_known = [&](const Expr& index) { return is_timeless(index) && !uses_any(index, bound_inside); };
        // What every trip of every block reads stays in L1.
        if (!std::all_of(start.begin(), start.end(), is_known) || std::all_of(start.begin(), start.end(), as_int))
          return e;
        return from_box(s->loc, e, std::move(start), scope.facts, inner.facts);
      });
    });
    return seq({seq(copies_), reader});
  }

  /// The same element of a shared copy of the box from `start` that holds all that `element` can be.
  Expr from_box(SourceLoc loc, const Expr& element, Exprs start, const Facts& outer, const Facts& inner) {
    const Buffer& tensor = element->buffer;
    const int64_t lanes = kVectorBytes * 8 / tensor->type.bits();
    Exprs extents, shape, within;
    int64_t bytes = tensor->type.bytes();
    for (size_t d = 0; d < start.size(); ++d) {
      const int64_t unit = d + 1 < start.size() ? 1 : lanes;
      const Expr offset = inner.simplify(inner.expand(element->args[d]) - start[d] + start[d] % unit);
      start[d] = outer.simplify(start[d] / unit * unit);
      const Range range = inner.range(offset);
      if (!range.inside(0, kMostBytes)) return element;
      const int64_t extent = (range.max / unit + 1) * unit;
      bytes *= extent;
      if (bytes > kMostBytes) return element;
      extents.push_back(extent);
      if (extent == 1) continue;
      shape.push_back(extent);
      within.push_back(cast(kInt32, offset));
    }
    if (bytes / (extents.back()->integer * tensor->type.bytes()) > most_rows_) return element;
    const Region box{address(tensor, std::move(start), Access::Read), std::move(extents)};
    for (const Stmt& earlier : copies_) {
      const Copy& copy = *as<Copy>(earlier);
      if (equal(copy.from.origin, box.origin) && equal(copy.from.extents, box.extents))
        return load(copy.to.buffer(), within);
    }
    const Buffer tile = make_buffer(tensor->name + "_ahead", tensor->type, Space::Shared, shape, loc);
    const Stmt copy = make_stmt(loc, Copy{box, whole(tile)});
    if (!plan_bulk_copy(*as<Copy>(copy), outer, kernel_, context_).refusal.empty()) return element;
    copies_.push_back(copy);
    boxes_.insert(tile);
    return load(tile, within);
  }

  const Kernel& kernel_;
  const Context& context_;
  const Survey& survey_;
  BufferSet picked_;
  int64_t most_rows_ = 1;
  Stmts copies_;  ///< For the statement at hand.
  BufferSet boxes_;
};

int depth_of(const Roles& roles) {
  int depth = 0;
  for (const auto& [tile, slots] : roles.rings) depth = std::max(depth, slots);
  return depth;
}

}  // namespace

void stream_small_loads(Kernel& kernel, const Context& context, const Survey& survey, Roles& roles) {
  // Without bounds checks, an index may run on into the next row, where a box would end.
  if (context.restraint >= kNoExtraStages || !context.options.bounds_checks) return;
  Kernel richer = kernel;
  Streamer streamer(kernel, context, survey, roles);
  richer.body = streamer.visit(kernel.body, context.scope(kernel), false);
  if (richer.body == kernel.body) return;

  constexpr int kDeepEnough = 3;
  Report unused;
  const std::optional<Roles> trial =
      plan_roles(richer, {context.function, context.target, context.options, unused}, survey);
  if (!trial || !streamer.has_ring_for_each_box(*trial)) return;
  if (trial->blocks_per_sm == roles.blocks_per_sm && trial->persistent == roles.persistent &&
      trial->stages_outputs == roles.stages_outputs && depth_of(*trial) >= std::min(depth_of(roles), kDeepEnough)) {
    kernel = std::move(richer);
    roles = *trial;
  }
}

}  // namespace tw
