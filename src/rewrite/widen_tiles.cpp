// Merges neighbouring blocks whose products share an operand, by laying their tiles side by side.
//
// One dimension of the accumulator doubles, and with it every dimension that a statement ties to that one. A statement
// that touches such a buffer does both blocks' work, each on its own half. Any other must be the same in both blocks,
// and is done once. That is where the gain lies: the shared operand is loaded once.

#include <algorithm>

#include "ir/effects.h"
#include "ir/tile_ops.h"
#include "layout/indices.h"
#include "layout/swizzle.h"
#include "rewrite/rewrite.h"
#include "rewrite/threads.h"
#include "target/footprint.h"

namespace tw {
namespace {

/// A dimension of one mention of a buffer on the chip.
struct Dimension {
  Expr access;
  size_t index;
};
/// Dimensions that one statement sweeps together.
using Tie = std::vector<Dimension>;

bool is_tile(const Expr& e) {
  return is_access(e) && (e->buffer->space == Space::Shared || e->buffer->space == Space::Fragment);
}

/// 0 for a matrix's rows, 1 for its columns.
Dimension side_of(const Region& region, size_t side) { return {region.origin, region.extents.size() - 2 + side}; }

Tie varying_dimensions(const Region& region) {
  Tie dimensions;
  for (size_t d = 0; d < region.extents.size(); ++d) {
    if (!is_int(region.extents[d], 1)) dimensions.push_back({region.origin, d});
  }
  return dimensions;
}

/// A Parallel loop's are in the order of its variables, and a Copy's in that of its varying extents.
std::vector<Tie> ties_of(const Stmt& s) {
  std::vector<Tie> ties;
  if (const Gemm* gemm = as<Gemm>(s)) {
    ties = {{side_of(gemm->acc, 0), side_of(gemm->a, gemm->transpose_a ? 1 : 0)},
            {side_of(gemm->acc, 1), side_of(gemm->b, gemm->transpose_b ? 0 : 1)}};
  } else if (const Reduce* reduce = as<Reduce>(s)) {
    Tie kept = varying_dimensions(reduce->from);
    std::erase_if(kept, [&](const Dimension& d) { return static_cast<int>(d.index) == reduce->axis; });
    for (const Dimension& result : varying_dimensions(reduce->to)) ties.push_back({result, kept.at(ties.size())});
  } else if (const Copy* copy = as<Copy>(s)) {
    for (const Dimension& d : varying_dimensions(is_tile(copy->to.origin) ? copy->to : copy->from)) ties.push_back({d});
  } else if (const Parallel* loop = as<Parallel>(s)) {
    ties.resize(loop->vars.size());
    walk_exprs(loop->body, [&](const Expr& e) {
      for (size_t d = 0; is_tile(e) && d < e->args.size(); ++d) {
        const auto var = std::find(loop->vars.begin(), loop->vars.end(), e->args[d]);
        if (var != loop->vars.end()) ties[var - loop->vars.begin()].push_back({e, d});
      }
    });
  }
  return ties;
}

/// `body` without the bindings, outside its Parallel loops, that are mere functions of `index`.
Stmt inline_functions_of(const Expr& index, const Stmt& body) {
  Bindings values;
  const auto visit = [&](const auto& self, const Stmt& s) -> Stmt {
    if (as<Parallel>(s) != nullptr) return substitute(s, values);
    const Stmt inlined = map_own_exprs(s, [&](const Expr& e) { return substitute(e, values); });
    if (const Expr fact = as_call(inlined, Op::Assume); fact && uses(fact, index)) return nothing();
    const Let* let = as<Let>(inlined);
    if (let == nullptr || !is_timeless(let->value) || !uses(let->value, index))
      return map_bodies(inlined, [&](const Stmt& inner) { return self(self, inner); });
    values[let->var] = let->value;
    return nothing();
  };
  return visit(visit, body);
}

class Widener {
 public:
  Widener(const Kernel& kernel, const Context& context, int axis)
      : kernel_(kernel), context_(context), axis_(axis), block_(kernel.block[axis]) {
    kernel_.body = inline_functions_of(block_, kernel.body);
  }

  /// Empty unless the two blocks differ only in their halves of what is tied to `seed`.
  std::optional<Kernel> widen(const Dimension& seed) {
    find_doubled(seed);
    for (auto& [buffer, doubled] : doubled_) {
      if (!double_buffer(buffer, doubled)) return std::nullopt;
    }
    const Scope narrow = context_.scope(kernel_);
    kernel_.grid[axis_] = kernel_.grid[axis_] / 2;
    bool fits = true;
    // All that is known of the block's index is its range, which holds in its new meaning too.
    kernel_.body = rewrite(kernel_.body, narrow, [&](const Stmt& s, const Scope& scope) -> Stmt {
      if (!is_collective(s) && as<Alloc>(s) == nullptr) {
        for_own_exprs(s, [&](const Expr& own) { fits = fits && !differs(own); });
        return {};
      }
      const Stmt wide = fits ? widen(s, scope) : Stmt();
      fits = static_cast<bool>(wide);
      return wide ? wide : s;
    });
    return fits ? std::optional(kernel_) : std::nullopt;
  }

 private:
  struct Doubled {
    size_t index;
    Buffer wide;
  };

  bool is_doubled(const Dimension& d) const {
    const auto found = doubled_.find(d.access->buffer);
    return found != doubled_.end() && found->second.index == d.index;
  }
  bool is_doubled(const Expr& e) const { return is_access(e) && doubled_.contains(storage_of(e->buffer)); }
  bool is_active(const Tie& tie) const {
    return std::any_of(tie.begin(), tie.end(), [&](const Dimension& d) { return is_doubled(d); });
  }
  /// Might the two blocks disagree on its value?
  bool differs(const Expr& own) const {
    return any_node(own, [&](const Expr& e) { return e == block_ || e->op == Op::GridSize || is_doubled(e); });
  }

  void find_doubled(const Dimension& seed) {
    std::vector<Tie> ties;
    walk(kernel_.body, [&](const Stmt& s) {
      for (Tie& tie : ties_of(s)) ties.push_back(std::move(tie));
    });
    doubled_[seed.access->buffer] = {seed.index};
    for (size_t known = 0; std::exchange(known, doubled_.size()) != doubled_.size();) {
      for (const Tie& tie : ties) {
        if (!is_active(tie)) continue;
        for (const Dimension& d : tie) doubled_.try_emplace(d.access->buffer, Doubled{d.index});
      }
    }
  }

  bool double_buffer(const Buffer& buffer, Doubled& doubled) {
    if (buffer->base) return false;
    Exprs shape = buffer->shape;
    shape[doubled.index] = shape[doubled.index] * 2;
    doubled.wide = make_buffer(buffer->name, buffer->type, buffer->space, shape, buffer->loc);
    if (!kernel_.placement(buffer).map) return true;
    const std::optional<int> width = recognize_swizzle(buffer, kernel_.placement(buffer));
    if (!width) return false;
    kernel_.placements.erase(buffer);
    kernel_.placements[doubled.wide].map = swizzled_map(as_ints(shape), buffer->type, *width);
    return true;
  }

  /// Null if `s` cannot stand for both blocks.
  Stmt widen(const Stmt& s, const Scope& scope) const {
    if (const Alloc* alloc = as<Alloc>(s))
      return doubled_.contains(alloc->buffer) ? make_stmt(s->loc, Alloc{doubled_.at(alloc->buffer).wide})
             : alloc->pointer                 ? Stmt()
                                              : s;
    const std::vector<Tie> ties = ties_of(s);
    const auto tie = std::find_if(ties.begin(), ties.end(), [&](const Tie& t) { return is_active(t); });
    if (tie == ties.end()) {
      const auto is_own = [&](const Expr& e) {
        return differs(e) || (e->op == Op::Address && writes(e->access) && e->buffer->space == Space::Global);
      };
      return any_expr(s, is_own) ? Stmt() : s;
    }
    // Each block must keep to its own half of whatever is doubled, and write no tile that is not.
    size_t mentions = 0;
    bool stray = false;
    walk_exprs(s, [&](const Expr& e) {
      mentions += is_doubled(e) ? 1 : 0;
      stray |= e->op == Op::GridSize || (is_tile(e) && e->op == Op::Address && writes(e->access) && !is_doubled(e));
    });
    if (stray || mentions != tie->size() ||
        !std::all_of(tie->begin(), tie->end(), [&](const Dimension& d) { return is_doubled(d); })) {
      return {};
    }
    const size_t position = tie - ties.begin();
    if (as<Parallel>(s) != nullptr) return widen_loop(s, position, *tie, scope);
    StmtOp op = s->op;
    const bool fits =
        std::visit(Overloaded{[&](Gemm& g) { return widen(g.a) && widen(g.b) && widen(g.acc) && !differs(g.clear); },
                              [&](Reduce& reduce) { return widen(reduce.from) && widen(reduce.to); },
                              [&](Copy& copy) {
                                const bool loads = is_tile(copy.to.origin);
                                return widen_box(loads ? copy.from : copy.to, position, scope) &&
                                       widen(loads ? copy.to : copy.from);
                              },
                              [](auto&) { return false; }},
                   op);
    return fits ? make_stmt(s->loc, std::move(op)) : Stmt();
  }

  /// Of a tile: all of its doubled dimension, if it has one.
  bool widen(Region& region) const {
    const auto is_different = [&](const Expr& e) { return differs(e); };
    if (std::any_of(region.start().begin(), region.start().end(), is_different) ||
        std::any_of(region.extents.begin(), region.extents.end(), is_different)) {
      return false;
    }
    if (!is_doubled(region.origin)) return true;
    const auto& [index, wide] = doubled_.at(region.buffer());
    if (!is_int(region.start()[index], 0) || !equal(region.extents[index], region.buffer()->shape[index])) return false;
    region.extents[index] = wide->shape[index];
    region.origin = redirect(region.origin, wide, region.start());
    return true;
  }

  /// Of global memory: the next block's box must start where this one's ends.
  bool widen_box(Region& box, size_t position, const Scope& scope) const {
    const size_t index = varying_dimensions(box).at(position).index;
    Exprs start = box.start();
    const Expr extent = box.extents[index];
    start[index] = scope.facts.simplify(start[index] - block_ * extent);
    box.origin = redirect(box.origin, box.buffer(), start);
    if (!widen(box)) return false;
    box.extents[index] = extent * 2;
    start[index] = start[index] + block_ * box.extents[index];
    box.origin = redirect(box.origin, box.buffer(), start);
    return true;
  }

  Stmt widen_loop(const Stmt& s, size_t position, const Tie& tie, const Scope& scope) const {
    Parallel loop = *as<Parallel>(s);
    const Expr own = loop.vars[position], extent = loop.extents[position], both = make_var(own->text, own->type);
    const auto covers = [&](const Dimension& d) { return equal(d.access->buffer->shape[d.index], extent); };
    if (!std::all_of(tie.begin(), tie.end(), covers) ||
        std::any_of(loop.extents.begin(), loop.extents.end(), [&](const Expr& e) { return differs(e); })) {
      return {};
    }
    loop.vars[position] = both;
    loop.extents[position] = extent * 2;
    loop.body = rewrite_exprs(loop.body, [&](const Expr& e) {
      if (!is_doubled(e)) return e;
      const auto& [index, wide] = doubled_.at(e->buffer);
      Exprs indices = e->args;
      indices[index] = both;
      return redirect(e, wide, std::move(indices));
    });
    loop.body = substitute(loop.body, {{own, both % extent}, {block_, block_ * 2 + both / extent}});
    return rewrite_own_exprs(make_stmt(s->loc, std::move(loop)), scope,
                             [](const Expr& e, const Scope& inner) { return inner.facts.simplify(e); });
  }

  Kernel kernel_;
  const Context& context_;
  int axis_;
  Expr block_;
  std::map<Buffer, Doubled, ByAge> doubled_;
};

/// Is there still room for the stages that keep a product fed, and for the output on its way?
bool has_room(const Kernel& kernel, const Context& context, int stages) {
  constexpr int kMostLive = 232 - 2 * kWorkingRegisters;
  constexpr int64_t kForOutputs = 16 << 10;
  BufferSet streamed;
  walk_each<For>(kernel.body, [&](const Stmt& s, const For& loop) {
    if (loop.kind == For::Kind::Pipelined) streamed.merge(effects_of(s).writes);
  });
  const BufferSet used = effects_of(kernel.body).reads;
  int64_t bytes = kForOutputs;
  for (const Buffer& tile : used) {
    if (tile->space == Space::Shared) bytes += shared_bytes(tile, kernel) * (streamed.contains(tile) ? stages : 1);
  }
  return bytes <= context.target.shared_bytes_per_block() && live_registers(kernel.body, kernel) <= kMostLive;
}

/// Would half as many blocks, each twice as long, leave the machine nearly as full?
bool has_blocks_to_spare(const Kernel& kernel) {
  int64_t blocks = 1;
  for (const Expr& extent : kernel.grid) blocks *= std::clamp<int64_t>(as_int(extent).value_or(1), 0, 1 << 20);
  const auto waves = [](int64_t count) { return (count + kMostSms - 1) / kMostSms; };
  return blocks > 0 && 2 * waves(blocks / 2) * 8 <= waves(blocks) * 9;
}

/// The kernel with a tile twice as large, and the axis along which its blocks were merged.
std::optional<std::pair<Kernel, int>> widened(const Kernel& kernel, const Context& context) {
  // 128 x 256 fills two warpgroups' registers. With several products, the rest are better spent on overlapping them.
  constexpr int64_t kRows = 128, kLongestSide = 256;
  const std::vector<Gemm> products = products_with_hidden_threads(kernel, context);
  if (products.empty() || kernel.thread_count() > 2 * kWarpGroupSize || !has_blocks_to_spare(kernel)) return {};
  const Gemm& last = products.back();
  const GemmShape shape = shape_of(last);
  const bool alone = products.size() == 1;
  for (const size_t side : shape.m < kRows ? std::array<size_t, 2>{0, 1} : std::array<size_t, 2>{1, 0}) {
    if (2 * (side == 0 ? shape.m : shape.n) > (alone ? kLongestSide : side == 0 ? kRows : 0)) continue;
    for (int axis = 0; axis < 3; ++axis) {
      if (as_int(kernel.grid[axis]).value_or(1) % 2 != 0) continue;
      std::optional<Kernel> wide = Widener(kernel, context, axis).widen(side_of(last.acc, side));
      if (!wide) continue;
      wide->threads[0] = threads_for(products_with_hidden_threads(*wide, context), *wide);
      if (has_room(*wide, context, alone ? 3 : 2)) return std::pair(std::move(*wide), axis);
    }
  }
  return {};
}

}  // namespace

void widen_tiles(Kernel& kernel, const Context& context) {
  std::array<int, 3> merged = {1, 1, 1};
  while (auto wide = widened(kernel, context)) {
    kernel = std::move(wide->first);
    merged[wide->second] *= 2;
  }
  for (int axis = 0; axis < 3; ++axis) {
    if (merged[axis] == 1) continue;
    const std::string what = format("{} of the program's blocks along `{}` lay their tiles side by side", merged[axis],
                                    kernel.block[axis]->text);
    kernel.body = seq({make_stmt(kernel.loc, Comment{what + ", and count as one."}), kernel.body});
    context.report.chose(kernel.loc, "blocks",
                         format("{}, so that {} threads load what they share once", what, kernel.thread_count()));
  }
}

}  // namespace tw
