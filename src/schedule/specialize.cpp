// Splits a kernel into a producer and consumers, which pass tiles through rings.
//
// Both roles run the same control flow, so they meet the loads in the same order, and each counts its own way round
// each ring. The producer waits only for a release that precedes its load in the program, so neither can deadlock.

#include <algorithm>
#include <tuple>

#include "schedule/slice.h"
#include "schedule/steps.h"

namespace tw {
namespace {

/// Rings that fill and drain together, and so share their barriers.
struct Channel {
  std::string name;
  int depth = 1;
  int64_t bytes = 0;  ///< Of a tile of each ring.
  Buffer full;        ///< Per slot: its tiles have landed.
  Buffer empty;       ///< Per slot: every warp is done with them. Null if no slot is ever filled twice.
  Buffer slot;        ///< Each thread's place in the ring.
  Buffer phase;
};

Expr barrier(const Buffer& barriers, const Expr& slot) { return address(barriers, {slot}, Access::ReadWrite); }

/// A role's claim on a channel's next slot.
struct Claim {
  Expr slot = 0;
  Expr phase = 0;
  Stmt code = nothing();  ///< Binds both, and steps on.
};

Claim claim(SourceLoc loc, const Channel& channel) {
  if (!channel.empty) return {};
  const Expr phase = make_var(channel.name + "_parity");
  const Stmt bind_phase = make_stmt(loc, Let{phase, load(channel.phase, {})});
  if (channel.depth == 1) return {0, phase, seq({bind_phase, store(loc, channel.phase, {}, phase ^ 1)})};
  const Expr slot = make_var(channel.name + "_slot");
  const Expr wraps = eq(slot, channel.depth - 1);
  return {slot, phase,
          seq({make_stmt(loc, Let{slot, load(channel.slot, {})}), bind_phase,
               eval(loc, Op::Assume, {le(0, slot) && lt(slot, channel.depth)}),
               store(loc, channel.slot, {}, select(wraps, 0, slot + 1)),
               store(loc, channel.phase, {}, select(wraps, phase ^ 1, phase))})};
}

Stmt wait_until_full(SourceLoc loc, const Channel& channel, const Claim& claim) {
  return eval(loc, Op::MbarWait, {barrier(channel.full, claim.slot), claim.phase});
}

class Specializer {
 public:
  Specializer(Kernel& kernel, const Context& context, const Roles& roles)
      : kernel_(kernel), context_(context), roles_(roles), picked_(buffers_of(roles.rings)) {}

  void run(const Stmt& loading_order) {
    make_channels();
    const SourceLoc loc = kernel_.loc;
    const int consumers = kernel_.thread_count();
    const Stmt loads = slice(loading_order, [&](const Stmt& s) { return loaded_by(s, picked_) ? s : Stmt(); });
    Stmt producer = when(loc, eq(kernel_.thread, consumers), produce(with_fresh_vars(loads)));
    Stmt consumer = consume(kernel_.body, nullptr);
    if (roles_.producer_registers != 0) {
      producer = seq({eval(loc, Op::ShrinkRegisters, {roles_.producer_registers}), producer});
      consumer = seq({eval(loc, Op::GrowRegisters, {roles_.consumer_registers}), consumer});
    }
    Stmts members;
    for (const Channel& channel : channels_) {
      if (channel.empty && channel.depth > 1) members.push_back(store(loc, channel.slot, {}, 0));
      if (channel.empty) members.push_back(store(loc, channel.phase, {}, 0));
    }
    members.push_back(when(loc, le(consumers, kernel_.thread),
                           seq({make_stmt(loc, Comment{"The producer: one thread loads tiles ahead."}), producer}),
                           seq({make_stmt(loc, Comment{"The consumers: the program's own threads."}), consumer})));
    kernel_.body = seq(std::move(members));
    kernel_.threads[0] += kWarpGroupSize;
    kernel_.min_blocks_per_sm = roles_.blocks_per_sm;
    context_.report.chose(loc, "producer",
                          format("an added warpgroup loads by TMA; {} threads consume with up to {} registers each, "
                                 "in {} block(s) an SM",
                                 consumers, roles_.consumer_registers, roles_.blocks_per_sm));
  }

 private:
  /// Slots that a loop's products still read when the next iteration starts: a cell for each channel, -1 for none.
  using Held = std::vector<std::pair<const Channel*, Buffer>>;

  void make_channels() {
    // Buffers share a channel if the same statements use them first and last, wherever they are loaded.
    using Uses = std::vector<std::tuple<int, size_t, size_t>>;
    std::map<Buffer, Uses, ByAge> uses;
    int sequence = 0;
    for_each_sequence(kernel_.body, [&](const Stmts& members) {
      ++sequence;
      for (const Visit& visit : visits_in(members, picked_)) {
        uses[visit.buffer].emplace_back(sequence, visit.first_use, visit.last_use);
      }
    });
    BufferSet in_loops;
    walk(kernel_.body, [&](const Stmt& s) {
      if (as<For>(s) == nullptr && as<While>(s) == nullptr) return;
      const BufferSet written = effects_of(s).writes;
      in_loops.insert(written.begin(), written.end());
    });

    std::map<Uses, size_t> channel_by_uses;
    for (const auto& [tile, where] : uses) {
      const bool refilled = where.size() > 1 || in_loops.contains(tile);
      const auto [entry, is_new] = channel_by_uses.try_emplace(where, channels_.size());
      if (is_new) channels_.push_back(make_channel(tile, refilled));
      Channel& channel = channels_[entry->second];
      channel.bytes += element_count(tile) * tile->type.bytes();
      channel_of_[tile] = entry->second;
      rings_.try_emplace(tile, tile, channel.depth, kernel_);
      context_.report.chose(tile->loc, "pipeline",
                            format("`{}` is loaded ahead by TMA, in a ring of {}", tile->name, channel.depth));
    }
  }

  Channel make_channel(const Buffer& tile, bool refilled) {
    Channel channel{.name = tile->name, .depth = refilled ? roles_.rings.at(tile) : 1};
    const auto barriers = [&](const char* suffix, int arrivals) {
      Buffer buffer = make_buffer(tile->name + suffix, kUInt64, Space::Shared, {channel.depth}, tile->loc);
      kernel_.placements[buffer] = {.arrivals = std::vector<int>(channel.depth, arrivals),
                                    .ordering = Placement::Ordering::Scheduled};
      return buffer;
    };
    channel.full = barriers("_full", 1);
    if (refilled) channel.empty = barriers("_empty", kernel_.thread_count() / kWarpSize);
    channel.slot = make_buffer(tile->name + "_next", kInt32, Space::Local, {}, tile->loc);
    channel.phase = make_buffer(tile->name + "_phase", kInt32, Space::Local, {}, tile->loc);
    return channel;
  }

  const Channel& channel_of(const Buffer& tile) const { return channels_[channel_of_.at(tile)]; }

  Stmt produce(const Stmt& body) const {
    struct Filling {
      Expr slot;
      int64_t bytes_left = 0;
    };
    std::map<const Channel*, Filling> fillings;
    Stmts members;
    for (const Stmt& member : statements_of(body)) {
      const Buffer tile = loaded_by(member, picked_);
      if (!tile) {
        members.push_back(map_bodies(member, [&](const Stmt& inner) { return produce(inner); }));
        continue;
      }
      const SourceLoc loc = member->loc;
      const Channel& channel = channel_of(tile);
      Filling& filling = fillings[&channel];
      if (filling.bytes_left == 0) {
        const Claim next = claim(loc, channel);
        filling = {next.slot, channel.bytes};
        members.push_back(next.code);
        if (channel.empty)
          members.push_back(eval(loc, Op::MbarWait, {barrier(channel.empty, next.slot), next.phase ^ 1}));
        members.push_back(eval(loc, Op::MbarArriveExpect, {barrier(channel.full, next.slot), channel.bytes}));
      }
      filling.bytes_left -= element_count(tile) * tile->type.bytes();
      Copy copy = *as<Copy>(member);
      copy.mode = Copy::Mode::Bulk;
      copy.barrier = barrier(channel.full, filling.slot);
      members.push_back(rings_.at(tile).redirect_to(filling.slot, make_stmt(loc, std::move(copy))));
    }
    return seq(std::move(members));
  }

  /// If `held` is given, each slot is released an iteration late, and its cell is added there.
  Stmt consume(const Stmt& body, Held* held) const {
    const Stmts original = statements_of(body);
    Stmts members;
    for (const Stmt& member : original) members.push_back(consume_member(member));
    std::vector<Stmts> before(members.size()), after(members.size());
    std::map<std::pair<const Channel*, size_t>, Expr> slots;
    for (const Visit& visit : visits_in(original, picked_)) {
      const Channel& channel = channel_of(visit.buffer);
      const SourceLoc loc = original[visit.load]->loc;
      Expr& slot = slots[{&channel, visit.first_use}];
      if (!slot) {
        const Claim next = claim(loc, channel);
        slot = next.slot;
        before[visit.first_use].push_back(seq({next.code, wait_until_full(loc, channel, next)}));
        if (held != nullptr) {
          const Buffer cell = make_buffer(channel.name + "_held", kInt32, Space::Local, {}, loc);
          held->emplace_back(&channel, cell);
          after.back().push_back(seq({release_held(loc, channel, cell), store(loc, cell, {}, slot)}));
        } else if (channel.empty) {
          after[visit.last_use].push_back(release(loc, channel, slot, make_bool(true)));
        }
      }
      // A lane's ordinary loads are over only when it says so; a wgmma wait speaks for the whole warp.
      bool by_lanes = false;
      for (size_t at = visit.first_use; at <= visit.last_use; ++at) {
        by_lanes |= is_read_by_lanes(original[at], visit.buffer);
        members[at] = rings_.at(visit.buffer).redirect_to(slot, members[at]);
      }
      Stmts& releases = after[visit.last_use];
      if (by_lanes && !releases.empty() && !as_call(releases[0], Op::SyncWarp)) {
        releases.insert(releases.begin(), sync_warp(loc));
      }
      members[visit.load] = nothing();
    }
    if (held != nullptr) {
      const int64_t products = std::count_if(original.begin(), original.end(), is_wgmma);
      members.back() = eval(original.back()->loc, Op::WgmmaWait, {products});
    }
    Stmts result;
    for (size_t at = 0; at < members.size(); ++at)
      result.push_back(seq({seq(before[at]), members[at], seq(after[at])}));
    return seq(std::move(result));
  }

  Stmt consume_member(const Stmt& s) const {
    if (as_call(s, Op::SyncBlock)) return eval(s->loc, Op::SyncTeam);
    if (!may_leave_in_flight(s)) return map_bodies(s, [&](const Stmt& body) { return consume(body, nullptr); });

    Held held;
    Stmts members = {map_bodies(s, [&](const Stmt& body) { return consume(body, &held); })};
    // The last wait names all but the loop's own tiles, whose slots the releases stand for.
    const Stmts body = statements_of(as<For>(s)->body);
    const BufferSet written = effects_of(s).writes;
    Exprs operands = as_call(body.back(), Op::WgmmaWait)->args;
    std::erase_if(operands, [&](const Expr& e) {
      return is_access(e) && picked_.contains(e->buffer) && written.contains(e->buffer);
    });
    members.push_back(eval(body.back()->loc, Op::WgmmaWait, std::move(operands)));
    for (const auto& [channel, cell] : held) {
      members.insert(members.begin(), store(s->loc, cell, {}, -1));
      members.push_back(release_held(s->loc, *channel, cell));
    }
    context_.report.chose(s->loc, "overlap", "each iteration's products start before the last one's have finished");
    return seq(std::move(members));
  }

  /// Is `s` a loop of nothing but loads, products that do not feed one another, and one wait for them all?
  bool may_leave_in_flight(const Stmt& s) const {
    if (!is_pipelined(s)) return false;
    const Stmts members = statements_of(as<For>(s)->body);
    if (!as_call(members.back(), Op::WgmmaWait)) return false;
    // Two slots are in use at a time, so it takes a third to load ahead.
    constexpr int kLeastDepth = 3;
    return std::all_of(members.begin(), members.end() - 1, [&](const Stmt& member) {
      if (const Buffer tile = loaded_by(member, picked_)) return channel_of(tile).depth >= kLeastDepth;
      if (const Let* let = as<Let>(member)) {
        return let->value->purity == Purity::Pure &&
               !any_node(let->value, [](const Expr& e) { return is_access(e) && e->buffer->space != Space::Global; });
      }
      return is_wgmma(member);
    });
  }

  static bool is_read_by_lanes(const Stmt& s, const Buffer& tile) {
    return any_stmt(s, [&](const Stmt& node) {
      bool reads_tile = false;
      for_own_exprs(node, [&](const Expr& e) { reads_tile |= effects_of(e).touches(tile); });
      return reads_tile && !is_wgmma(node) && !as_call(node, Op::WgmmaWait);
    });
  }

  Stmt release(SourceLoc loc, const Channel& channel, const Expr& slot, const Expr& condition) const {
    return when(loc, is_first_lane(kernel_) && condition, eval(loc, Op::MbarArrive, {barrier(channel.empty, slot)}));
  }

  Stmt release_held(SourceLoc loc, const Channel& channel, const Buffer& cell) const {
    const Expr slot = load(cell, {});
    return release(loc, channel, slot, le(0, slot));
  }

  Kernel& kernel_;
  const Context& context_;
  const Roles& roles_;
  BufferSet picked_;
  std::vector<Channel> channels_;
  std::map<Buffer, size_t, ByAge> channel_of_;
  std::map<Buffer, Ring, ByAge> rings_;
};

}  // namespace

void specialize(Kernel& kernel, const Context& context, const Roles& roles, const Stmt& loading_order) {
  Specializer(kernel, context, roles).run(loading_order);
}

}  // namespace tw
