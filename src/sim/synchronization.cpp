// Operations in which threads meet: within a warp, at the block's barriers, at mbarriers and across the grid.
#include <algorithm>
#include <bit>
#include <cstring>

#include "sim/arithmetic.h"
#include "sim/block.h"

namespace tw::sim {
namespace {

/// What an mbarrier's bytes hold here, so that overwriting them is noticed.
constexpr uint64_t kMbarrierBits = 0x7265697272'61626d;
/// The range of an mbarrier's counts.
constexpr int64_t kMbarrierLimit = 1 << 20;

/// The lane from which a shuffle takes `lane`'s value.
int shuffle_source(Op op, int lane, int operand, int width) {
  const int first = lane & -width;
  const int distance = operand & (kLanes - 1);
  switch (op) {
    case Op::Shuffle: return first + (operand & (width - 1));
    case Op::ShuffleUp: return lane - distance >= first ? lane - distance : lane;
    case Op::ShuffleDown: return lane + distance < first + width ? lane + distance : lane;
    default: return (lane ^ distance) < first + width ? lane ^ distance : lane;
  }
}

}  // namespace

Lanes Block::exchange(Warp& warp, const Instruction& in, Lanes lanes) {
  const Values& masks = warp[in.operands.back()];
  require_set(warp, in, in.operands.back(), lanes, "is a mask of lanes");
  Lanes ready = 0;
  for (const int lane : each(lanes)) {
    if ((masks[lane] & warp.live & ~lanes) == 0) ready |= only(lane);
  }
  const bool is_vote = in.op == Op::Ballot || in.op == Op::MatchAny;
  for (int element = 0; element < in.type.lanes; ++element) {
    const Values& values = warp[in.operands[element]];
    const Marks& marks = warp.marks(in.operands[element]);
    for (const int lane : each(ready)) {
      const Lanes voters = static_cast<Lanes>(masks[lane]) & lanes;
      const Party party{&in, warp.thread(lane)};
      if (!has(voters, lane)) {
        throw faults_.fault("divergence", party,
                            format("takes part in a {} whose mask leaves it out", info(in.op).name));
      }
      if (is_vote) {
        const Lanes votes = in.op == Op::Ballot ? nonzero(values) : matching(values, values[lane]);
        const Lanes unset = marks.lanes & voters;
        warp.set(in.result, lane, votes & voters, unset != 0 ? marks.at(first_of(unset)) : 0);
        continue;
      }
      const Reg operand = in.operands[in.type.lanes];
      const uint64_t width = warp[in.operands[in.type.lanes + 1]][lane];
      if (!std::has_single_bit(width) || width > kLanes) {
        throw faults_.fault("illegal", party,
                            format("shuffles with a width of {}, which is no power of two up to 32", width));
      }
      const int source = shuffle_source(in.op, lane, static_cast<int>(warp[operand][lane]), static_cast<int>(width));
      const OriginId origin =
          has(voters, source) ? marks.at(source) : faults_.remember({Origin::Kind::IdleLane, party});
      warp.set(in.result + element, lane, values[source], origin != 0 ? origin : warp.marks(operand).at(lane));
    }
  }
  return ready;
}

/// Lanes may meet from different statements.
Lanes Block::sync_warp(Warp& warp, const Instruction& in, Lanes lanes) {
  auto& waiting = warp.waiting;
  const Lanes arriving = lanes & ~waiting.synced;
  waiting.in_sync |= arriving;
  for (Lanes rest = arriving; rest != 0;) {
    const int leader = first_of(rest);
    const Lanes party = (static_cast<Lanes>(warp[in.operands[0]][leader]) & warp.live) | only(leader);
    rest &= ~party;
    if ((party & ~waiting.in_sync) != 0) continue;
    waiting.in_sync &= ~party;
    waiting.synced |= party;
    if (!tracking_) continue;
    Clock clock;
    order_.release(warp.index, party, clock);
    order_.adopt(warp.index, party, std::make_shared<const Clock>(std::move(clock)));
  }
  const Lanes through = lanes & waiting.synced;
  waiting.synced &= ~through;
  return through;
}

/// The hardware counts warps: one arrives when all its lanes that have not exited do.
Lanes Block::meet(Warp& warp, const Instruction& in, Lanes lanes) {
  if (lanes != warp.live) return 0;
  if (!warp.waiting.barrier) {
    const bool named = in.op == Op::NamedSync || in.op == Op::NamedArrive;
    const auto id = named ? static_cast<int64_t>(uniform(warp, in, in.operands[0], lanes)) : 0;
    const auto threads = named ? static_cast<int64_t>(uniform(warp, in, in.operands[1], lanes)) : 0;
    const Party party{&in, warp.thread(first_of(lanes))};
    if (id < 0 || id >= kNamedBarriers ||
        (named && (threads < (in.op == Op::NamedSync && id == 0 ? 0 : 1) || threads > kMaxThreadsPerBlock ||
                   threads % kLanes != 0))) {
      throw faults_.fault("illegal", party, format("names barrier {} for {} threads", id, threads),
                          "Barriers are numbered from 0 to 15, and count whole warps.");
    }
    Barrier& barrier = barriers_[id];
    if (barrier.arrived == 0) {
      barrier.first = party;
      barrier.expected = static_cast<int>(threads);
    }
    const auto total = [&](int64_t count) { return count == 0 ? live_warps_ * kLanes : count; };
    const bool elsewhere =
        !named && barrier.expected == 0 && barrier.first.instruction != &in && launch_.options.checks;
    if (elsewhere || total(threads) != total(barrier.expected)) {
      SimulationError error =
          elsewhere
              ? faults_.fault("divergence", party, "reaches a block barrier while others wait at a different one",
                              "Every thread of a block must reach the same barrier: move it out of the condition.")
              : faults_.fault("divergence", party,
                              format("expects {} threads at barrier {}, where others expect {}", total(threads), id,
                                     total(barrier.expected)));
      error.notes.push_back({barrier.first.instruction->loc, format("thread {} arrived here", barrier.first.thread)});
      throw error;
    }
    if ((barrier.warps >> warp.index & 1) != 0 && launch_.options.checks) {
      throw faults_.fault("divergence", party, format("arrives at barrier {} again before it has opened", id),
                          "A warp may arrive only once each time: make it wait for the others in between.");
    }
    barrier.warps |= 1U << warp.index;
    if (in.op == Op::SyncCount) {
      require_set(warp, in, in.operands[0], lanes, "is counted at a barrier");
      barrier.count += std::popcount(nonzero(warp[in.operands[0]]) & lanes);
    }
    if (tracking_) order_.release(warp.index, lanes, barrier.clock);
    barrier.arrived += kLanes;
    if (in.op != Op::NamedArrive) {
      warp.waiting.barrier = &in;
      barrier.sleepers.push_back(&warp);
    }
    open_if_full(barrier);
    if (in.op == Op::NamedArrive) return lanes;
  }
  return warp.wake() ? lanes : 0;
}

void Block::open_if_full(Barrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected == 0 ? live_warps_ * kLanes : barrier.expected))
    return;
  const ClockRef clock = tracking_ ? std::make_shared<const Clock>(std::move(barrier.clock)) : nullptr;
  for (Warp* warp : barrier.sleepers) {
    if (tracking_) order_.adopt(warp->index, warp->live, clock);
    const Instruction& in = *warp->waiting.barrier;
    for (const int lane : each(in.op == Op::SyncCount ? warp->live : 0)) warp->set(in.result, lane, barrier.count);
    warp->waiting.passed = true;
  }
  barrier = {};
}

/// Follows a block barrier, so the first warp to get here speaks for all.
Lanes Block::sync_grid(Warp& warp, Lanes lanes) {
  if (warp.counters.grid_syncs == grid_syncs_) {
    ++grid_syncs_;
    if (++launch_.grid_arrivals % program_.block_count() == 0) launch_.memory.forget_visits();
    ++launch_.changes;
  }
  if (launch_.grid_arrivals < (warp.counters.grid_syncs + int64_t{1}) * program_.block_count()) return 0;
  ++warp.counters.grid_syncs;
  return lanes;
}

Lanes Block::set_register_budget(Warp& warp, const Instruction& in, Lanes lanes) {
  const int budget = in.literal(0);
  if (budget < 24 || budget > 256 || budget % 8 != 0) {
    throw faults_.fault("illegal", {&in, warp.thread(0)}, format("asks for {} registers", budget),
                        "A budget is a multiple of 8 from 24 to 256.");
  }
  const int growth = budget - warp.counters.register_budget;
  if (growth > spare_registers_) return 0;
  spare_registers_ -= growth;
  warp.counters.register_budget = budget;
  return lanes;
}

void Block::init_mbarrier(Warp& warp, const Instruction& in, Lanes lanes) {
  const Place& place = in.places[0];
  for (const Reg reg : {place.index, in.operands[0]}) require_set(warp, in, reg, lanes, "sets up an mbarrier");
  for (const int lane : each(lanes)) {
    const int address = shared_address(warp, in, place, lane, 64, 8);
    const auto arrivals = static_cast<int64_t>(warp[in.operands[0]][lane]);
    if (arrivals < 1 || arrivals >= kMbarrierLimit) {
      throw faults_.fault("illegal", {&in, warp.thread(lane)}, format("sets up an mbarrier for {} arrivals", arrivals));
    }
    shared_.write(*place.storage, address, 8, &kMbarrierBits, nullptr, touch_by(warp, in, lane, Stream::Accesses),
                  order_.viewpoint(warp.thread(lane)));
    const auto [entry, is_new] = mbarriers_.try_emplace(address);
    Mbarrier& barrier = entry->second;
    barrier = {.arrivals = static_cast<int>(arrivals),
               .pending = static_cast<int>(arrivals),
               .slot = is_new ? order_.new_slot() : barrier.slot,
               .loads = barrier.loads};
  }
}

/// The one that is the instruction's last address.
Block::Mbarrier& Block::mbarrier(Warp& warp, const Instruction& in, int lane) {
  const Place& place = in.places.back();
  const Party party{&in, warp.thread(lane)};
  if (!guest_) require_set(warp, in, place.index, only(lane), "forms an address");
  const int address = shared_address(warp, in, place, lane, 64, 8);
  const auto found = mbarriers_.find(address);
  if (found == mbarriers_.end() || std::memcmp(shared_.at(address), &kMbarrierBits, 8) != 0) {
    throw faults_.fault(
        "illegal", party,
        format("uses the mbarrier {}, which has {}", faults_.element(*place.storage, address),
               found == mbarriers_.end() ? "not been set up" : "been overwritten"),
        found == mbarriers_.end() ? "Set it up in one thread, and put a block barrier before its first use." : "");
  }
  shared_.use_mbarrier(*place.storage, address, touch_by(warp, in, lane, Stream::Accesses), viewpoint_of(party.thread));
  return found->second;
}

void Block::settle(Mbarrier& barrier) {
  if (barrier.pending != 0 || barrier.bytes != 0) return;
  ++barrier.phase;
  barrier.pending = barrier.arrivals;
  if (tracking_) barrier.completed = std::make_shared<const Clock>(barrier.gathering);
}

void Block::signal_mbarrier(Warp& warp, const Instruction& in, Lanes lanes) {
  const Place& place = in.places[0];
  for (const Reg operand : in.operands) require_set(warp, in, operand, lanes, "is a count of bytes");
  while (lanes != 0) {
    const Lanes alike = lanes & matching(warp[place.index], warp[place.index][first_of(lanes)]);
    lanes &= ~alike;
    // Lanes that fall in one phase release together.
    Lanes arrived = 0;
    for (const int lane : each(alike)) {
      Mbarrier& barrier = mbarrier(warp, in, lane);
      const auto illegal = [&](const std::string& deed) {
        const std::string which = faults_.element(*place.storage, shared_address(warp, in, place, lane, 64, 8));
        return faults_.fault("illegal", {&in, warp.thread(lane)}, format(deed, which, barrier.bytes));
      };
      if (!in.operands.empty()) barrier.bytes += static_cast<int64_t>(warp[in.operands[0]][lane]);
      if (barrier.bytes >= kMbarrierLimit)
        throw illegal("makes the mbarrier {} expect {} bytes, more than it can count");
      if (in.op != Op::MbarExpect) {
        if (barrier.pending == 0)
          throw illegal("arrives at the mbarrier {}, whose phase has had all its arrivals and lacks {} bytes");
        --barrier.pending;
        arrived |= only(lane);
      }
      if (tracking_ && arrived != 0 && (barrier.pending == 0 || alike >> lane == 1)) {
        for (const int copier : each(in.op == Op::CpAsyncArrive && program_.uses_copies ? arrived : 0)) {
          advance(barrier.gathering, order_.slot(Stream::Copies, warp.thread(copier)), order_.now(warp.index));
        }
        order_.release(warp.index, std::exchange(arrived, 0), barrier.gathering);
      }
      settle(barrier);
    }
  }
}

Lanes Block::await_mbarrier(Warp& warp, const Instruction& in, Lanes lanes) {
  const Values& index = warp[in.places[0].index];
  const Values& parity = warp[in.operands[0]];
  require_set(warp, in, in.operands[0], lanes, "is the parity of a wait");
  Lanes through = 0;
  while (lanes != 0) {
    const int leader = first_of(lanes);
    const Lanes alike = lanes & matching(index, index[leader]) & matching(parity, parity[leader]);
    lanes &= ~alike;
    const Mbarrier& barrier = mbarrier(warp, in, leader);
    if (barrier.phase % 2 == parity[leader] % 2) continue;
    if (tracking_) order_.acquire(warp.index, alike, barrier.completed);
    through |= alike;
  }
  return through;
}

}  // namespace tw::sim
