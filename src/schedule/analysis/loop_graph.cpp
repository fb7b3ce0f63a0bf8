#include "schedule/analysis/loop_graph.h"

#include <algorithm>
#include <numeric>

#include "ir/buffer_uses.h"
#include "schedule/analysis/loads.h"

namespace tw {
namespace {

bool is_global(const Buffer& buffer) { return buffer->space == Space::Global; }

/// With what `Effects` leaves out, though it fixes a statement's place.
Effects ordering_effects(const Stmt& s, const VarSet& bound_in_loop) {
  Effects effects = effects_of(s);
  const auto is_shaped_in_loop = [&](const Expr& e) {
    const auto varies = [&](const Expr& part) { return uses_any(part, bound_in_loop) || !is_timeless(part); };
    return is_access(e) && (std::any_of(e->buffer->shape.begin(), e->buffer->shape.end(), varies) ||
                            std::any_of(e->buffer->strides.begin(), e->buffer->strides.end(), varies));
  };
  effects.opaque |= as<Alloc>(s) != nullptr || contains_trait(s, Trait::Shows | Trait::CopyGroup | Trait::BulkGroup) ||
                    contains_trait(s, Trait::GemmGroup) || any_expr(s, is_shaped_in_loop);
  return effects;
}

bool may_write_over(const Effects& writer, const Effects& other, const Context& context) {
  return std::any_of(writer.writes.begin(), writer.writes.end(), [&](const Buffer& written) {
    const auto overlaps = [&](const Buffer& buffer) { return context.may_overlap(written, buffer); };
    return is_global(written) && (std::any_of(other.reads.begin(), other.reads.end(), overlaps) ||
                                  std::any_of(other.writes.begin(), other.writes.end(), overlaps));
  });
}

}  // namespace

LoopGraph::LoopGraph(const Stmt& loop, const BufferSet& tiles, const Context& context, const KernelFacts& facts)
    : loop_(loop), members_(statements_of(as<For>(loop)->body)), exits_(facts.exits) {
  TW_CHECK(size() <= kMostStatements);
  VarSet bound = effects_of(as<For>(loop)->body).binds;
  bound.insert(as<For>(loop)->var);
  std::vector<VarSet> gives;
  for (const Stmt& member : members_) {
    Effects& effects = effects_.emplace_back(ordering_effects(member, bound));
    gives.push_back(as_call(member, Op::Assume) ? effects.uses : effects.binds);
    effects.binds.clear();
    loads_.push_back(static_cast<bool>(loaded_by(member, tiles)));
  }
  edges_.assign(size(), std::vector<uint8_t>(size()));
  for (int b = 0; b < size(); ++b) {
    const Effects& later = effects_[b];
    for (int a = 0; a < b; ++a) {
      const Effects& earlier = effects_[a];
      const auto is_used = [&](const Expr& var) { return later.uses.contains(var); };
      const auto is_tile_read = [&](const Buffer& tile) { return tiles.contains(tile) && later.touches(tile); };
      uint8_t& edge = edges_[a][b];
      if (conflict(earlier, later) || may_write_over(earlier, later, context) ||
          may_write_over(later, earlier, context))
        edge |= kMemory;
      if (std::any_of(gives[a].begin(), gives[a].end(), is_used)) edge |= kValue;
      if (std::any_of(earlier.writes.begin(), earlier.writes.end(), is_tile_read)) edge |= kTile;
    }
    repeatable_.push_back(may_repeat(b, facts));
  }
}

bool LoopGraph::may_repeat(int at, const KernelFacts& facts) const {
  const Let* let = as<Let>(members_[at]);
  const Expr assumption = as_call(members_[at], Op::Assume);
  if (let == nullptr && !assumption) return false;
  const Expr& value = let != nullptr ? let->value : assumption->args[0];
  const auto may_change = [&](const Expr& e) { return is_access(e) && !facts.is_read_only(e->buffer); };
  if (value->purity != Purity::Pure || any_node(value, may_change)) return false;
  for (int a = 0; a < at; ++a) {
    if (has(kValue, a, at) && !repeatable_[a]) return false;
  }
  return true;
}

bool LoopGraph::is_light(int at) const { return loads_[at] || repeatable_[at]; }

LoopGraph::Order LoopGraph::written_order() const {
  Order order(size());
  std::iota(order.begin(), order.end(), 0);
  return order;
}

bool LoopGraph::precedes(int a, int b, const Lagging& lagging) const {
  if (lagging.contains(a) != lagging.contains(b)) return lagging.contains(a) && has(kMemory, a, b);
  return a < b && edges_[a][b] != 0;
}

std::set<int> LoopGraph::successors(int a, const Lagging& lagging) const {
  std::set<int> found;
  for (std::vector<int> open = {a}; !open.empty();) {
    const int from = open.back();
    open.pop_back();
    for (int b = 0; b < size(); ++b) {
      if (precedes(from, b, lagging) && found.insert(b).second) open.push_back(b);
    }
  }
  return found;
}

LoopGraph::Order LoopGraph::sort(const Order& wish, const Lagging& lagging) const {
  Order order;
  std::vector<bool> placed(size());
  const auto place = [&](const auto& self, int b) -> void {
    if (placed[b]) return;
    placed[b] = true;
    for (const int a : wish) {
      if (precedes(a, b, lagging)) self(self, a);
    }
    order.push_back(b);
  };
  for (const int at : wish) place(place, at);
  return order;
}

LoopGraph::Lagging LoopGraph::with_followers(Lagging seeds) const {
  for (std::vector<int> open(seeds.begin(), seeds.end()); !open.empty();) {
    const int lags = open.back();
    open.pop_back();
    for (int other = 0; other < size(); ++other) {
      const bool follows = lags < other ? edges_[lags][other] != 0
                                        : has(kTile, other, lags) || (has(kValue, other, lags) && !repeatable_[other]);
      if (follows && seeds.insert(other).second) open.push_back(other);
    }
  }
  return seeds;
}

std::vector<int> LoopGraph::repeated_for(const Lagging& lagging) const {
  std::set<int> needed = lagging;
  std::vector<int> repeated;
  for (int a = size(); a-- > 0;) {
    if (lagging.contains(a) ||
        std::none_of(needed.upper_bound(a), needed.end(), [&](int b) { return has(kValue, a, b); }))
      continue;
    needed.insert(a);
    repeated.insert(repeated.begin(), a);
  }
  return repeated;
}

std::string LoopGraph::why_no_lag() const {
  const auto reaches_out = [](const Effects& effects) {
    return effects.jumps || effects.synchronizes || effects.opaque ||
           std::any_of(effects.writes.begin(), effects.writes.end(), is_global);
  };
  if (std::any_of(effects_.begin(), effects_.end(), reaches_out))
    return "the loop has a barrier, a jump or an effect outside the block";
  return any_stmt(as<For>(loop_)->body, &is_pipelined) ? "a loop inside it is pipelined" : "";
}

std::string LoopGraph::why_not_in_flight(const BufferSet& carried, const BufferSet& rotating) const {
  BufferSet loaded;
  for (int b = 0; b < size(); ++b) {
    if (!is_wgmma(members_[b])) {
      const Buffer tile = loaded_by(members_[b], carried);
      if (tile && !loaded.insert(tile).second) return format("an iteration loads `{}` twice", tile->name);
      if (tile) continue;
      Effects work = effects_[b];
      std::erase_if(work.writes, [&](const Buffer& written) { return rotating.contains(written); });
      bool disturbs = has_gemm(members_[b]) ||
                      any_stmt(members_[b], [&](const Stmt& s) { return loaded_by(s, carried) || is_pipelined(s); });
      for (int gemm = 0; gemm < size(); ++gemm) {
        disturbs |= is_wgmma(members_[gemm]) &&
                    (conflict(work, effects_[gemm]) ||
                     (!work.writes.empty() && (as<Gemm>(members_[gemm])->metadata ||
                                               as<Gemm>(members_[gemm])->a.buffer()->space == Space::Fragment)));
      }
      if (disturbs) return format("line {} must wait for a gemm", members_[b]->loc.line);
      continue;
    }
    for (int a = 0; a <= b; ++a) {
      if (is_wgmma(members_[a]) && (a == b || has(kMemory, a, b)) && !accumulates_after(members_[a], members_[b]))
        return "one gemm needs the result of another";
    }
  }
  return std::any_of(members_.begin(), members_.end(), is_wgmma) ? "" : "the loop has no wgmma";
}

std::string LoopGraph::why_no_ping_pong(const BufferSet& carried, const Kernel& kernel) const {
  if (kernel.thread_count() % kWarpGroupSize != 0 || kernel.thread_count() == kWarpGroupSize)
    return "it takes several whole warpgroups";
  if (std::none_of(members_.begin(), members_.end(), is_wgmma)) return "the loop has no wgmma";
  const Effects effects = effects_of(as<For>(loop_)->body);
  if (exits_ || effects.jumps || effects.synchronizes || any_stmt(as<For>(loop_)->body, &is_pipelined))
    return "the loop has a barrier, a jump or another pipelined loop";
  // Other shared memory would need a barrier of the team, which must not fall within a turn.
  for (const Buffer& buffer : mentioned_in(loop_)) {
    if (buffer->space == Space::Shared && !carried.contains(buffer))
      return format("no producer fills `{}`", buffer->name);
  }
  // A turn must not wait for a slot that the other warpgroups free only in theirs.
  BufferSet loaded;
  for (const Stmt& member : members_) {
    const Buffer tile = loaded_by(member, carried);
    if (tile && !loaded.insert(tile).second) return format("an iteration loads `{}` twice", tile->name);
  }
  // Only a loop that a producer follows is known to make the same trips in every warpgroup.
  return loaded.empty() ? "no producer loads in the loop" : "";
}

std::string LoopGraph::why_illegal(const Order& order, const Lagging& lagging) const {
  const Order written = written_order();
  if (!std::is_permutation(order.begin(), order.end(), written.begin(), written.end()) ||
      (!lagging.empty() && *lagging.rbegin() >= size()))
    return format("the loop has the statements 0 to {}, and each comes once", size() - 1);
  if (const std::string why = lagging.empty() ? "" : why_no_lag(); !why.empty()) return why;
  for (const int at : with_followers(lagging)) {
    if (!lagging.contains(at)) return format("statement {}, at {}, would have to lag too", at, members_[at]->loc);
  }
  for (int late = 0; late < size(); ++late) {
    for (int early = 0; early < late; ++early) {
      if (!precedes(order[late], order[early], lagging)) continue;
      return format("statement {}, at {}, must precede {}", order[late], members_[order[late]]->loc, order[early]);
    }
  }
  return {};
}

std::pair<int, int> LoopGraph::first_gemm_run(const Order& order) const {
  int first = 0;
  while (first < size() && !is_wgmma(members_[order[first]])) ++first;
  int end = first;
  for (int at = first; at < size() && (is_wgmma(members_[order[at]]) || is_light(order[at])); ++at) {
    if (!is_light(order[at])) end = at + 1;
  }
  return {first, end};
}

bool accumulates_after(const Stmt& earlier, const Stmt& later) {
  if (!is_wgmma(later)) return false;
  const Gemm &first = *as<Gemm>(earlier), &second = *as<Gemm>(later);
  const Buffer& acc = first.acc.buffer();
  return second.acc.buffer() == acc && equal(first.acc.start(), second.acc.start()) &&
         equal(first.acc.extents, second.acc.extents) && first.a.buffer()->type == second.a.buffer()->type &&
         storage_of(first.a.buffer()) != storage_of(acc) && storage_of(second.a.buffer()) != storage_of(acc);
}

}  // namespace tw
