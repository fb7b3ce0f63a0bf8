// Deciding whether something suspicious is a fault, and saying so in the author's names.
#include <algorithm>
#include <numeric>

#include "ir/evaluate.h"
#include "sim/arithmetic.h"
#include "sim/block.h"

namespace tw::sim {
namespace {

/// Past this many, further values from one instruction share an origin.
constexpr size_t kDistinctOrigins = 1 << 16;

/// What an instruction does to memory that it shares with another party.
std::string deed_of(const Instruction& in, const Storage& storage) {
  if (in.code == Instruction::Code::Store || in.op == Op::RemoteStore) return "writes";
  switch (in.op) {
    case Op::Load:
    case Op::AtomicLoad: return "reads";
    case Op::LoadMatrix: return storage.buffer->space == Space::Shared ? "reads" : "writes";
    case Op::StoreMatrix: return storage.buffer->space == Space::Shared ? "writes" : "reads";
    case Op::CpAsync: return "starts an asynchronous copy to";
    case Op::TmaLoad:
    case Op::TmaMulticast:
      return &storage == in.places.back().storage ? "starts a TMA load that signals" : "starts a TMA load to";
    case Op::TmaStore:
    case Op::TmaAdd: return "starts a TMA store from";
    case Op::Wgmma: return "starts an asynchronous product on";
    case Op::MbarInit: return "sets up";
    default: return is_atomic(in.op) ? "updates" : "uses";
  }
}

/// "threads 0-31, 64"
std::string list_threads(std::vector<int> threads) {
  std::sort(threads.begin(), threads.end());
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < threads.size(); first = ++last) {
    while (last + 1 < threads.size() && threads[last + 1] == threads[last] + 1) ++last;
    runs.push_back(last == first ? format("{}", threads[first]) : format("{}-{}", threads[first], threads[last]));
  }
  return (threads.size() == 1 ? "thread " : "threads ") + tw::join(runs);
}

/// The indices of the element that `map` puts at `offset`.
std::optional<std::vector<int64_t>> indices_at(const IndexMap& map, int64_t offset) {
  std::vector<int64_t> shape;
  for (const Expr& extent : map.shape) shape.push_back(as_int(extent).value_or(0));
  const int64_t count = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  Points points;
  int64_t stride = count;
  for (size_t axis = 0; axis < shape.size() && count > 0; ++axis) {
    stride /= shape[axis];
    Column& column = points[map.vars[axis]];
    for (int64_t point = 0; point < count; ++point) column.push_back(point / stride % shape[axis]);
  }
  const Column offsets = evaluate(map.offset, points, count).value_or(Column{});
  const auto found = std::find(offsets.begin(), offsets.end(), offset);
  if (found == offsets.end()) return std::nullopt;
  std::vector<int64_t> indices;
  for (const Expr& var : map.vars) indices.push_back(points[var][found - offsets.begin()]);
  return indices;
}

}  // namespace

std::string Block::name(const Party& party) const {
  if (guest_ && guest_->block != this)
    return format("{}, in the memory of rank {},", guest_->block->name(party), rank_);
  const size_t axes = program_.grid[2] > 1 ? 3 : program_.grid[1] > 1 ? 2 : 1;
  const std::string block = tw::join(std::vector(index_.begin(), index_.begin() + axes));
  return format(axes == 1 ? "thread {} of block {}" : "thread {} of block ({})", party.thread, block);
}

std::string Block::element(const Storage& storage, int64_t address) const {
  const Buffer& buffer = storage.buffer;
  if (buffer->rank() == 0) return format("`{}`", buffer->name);
  const int64_t offset = 8 * (address - storage.offset) / buffer->type.bits();
  const std::optional<IndexMap>& map = program_.kernel->placement(buffer).map;
  const auto indices = map ? indices_at(*map, offset) : std::nullopt;
  return format("`{}[{}]`", buffer->name, tw::join(indices.value_or(std::vector{offset})));
}

SimulationError Block::fault(std::string kind, const Party& party, const std::string& deed, std::string remedy) const {
  return {std::move(kind), party.instruction->loc, name(party) + " " + deed, std::move(remedy)};
}

SimulationError Block::race(const Party& party, const Storage& storage, int64_t address, const Party& other,
                            bool in_flight) const {
  // Shared buffers may overlap, so the other party may know the bytes by another name.
  const Storage* theirs = &storage;
  for (const Place& place : other.instruction->places) {
    const Storage& candidate = *place.storage;
    if (place.space == storage.buffer->space && address >= candidate.offset &&
        address < candidate.offset + candidate.bytes) {
      theirs = &candidate;
    }
  }
  const std::string deed = format("{} {}", deed_of(*party.instruction, storage), element(storage, address));
  const char* const work = other.instruction->op == Op::Wgmma ? "a product" : "a copy";
  const std::string_view whose =
      (guest_ && guest_->block != this) || other.instruction->op == Op::RemoteStore ? " of another block" : "";
  SimulationError error =
      in_flight ? fault("async", party, format("{} while {} that uses it may still be in flight", deed, work),
                        "Wait for it first. If another thread does the waiting, a barrier must follow.")
                : fault("race", party, format("{} in a race with thread {}{}", deed, other.thread, whose),
                        "Put a barrier that both threads reach between the two accesses.");
  error.notes.push_back({other.instruction->loc,
                         format("thread {} {} {} here{}", other.thread, deed_of(*other.instruction, *theirs),
                                element(*theirs, address), theirs == &storage ? "" : ", which has the same address")});
  return error;
}

void Block::raise_race(const Party& party, const Storage& storage, int64_t address, const Party& other,
                       bool in_flight) {
  if (in_flight || !launch_.options.on_warning) throw race(party, storage, address, other, in_flight);
  if (launch_.warned.insert(std::minmax(party.instruction, other.instruction)).second) {
    launch_.options.on_warning(race(party, storage, address, other, false));
  }
}

void Block::raise_conflict(const Party& party, const Storage& storage, const Conflict& conflict) {
  if (conflict.kind != Conflict::Kind::Unfenced) {
    return raise_race(party, storage, conflict.address, conflict.other, conflict.in_flight());
  }
  const std::string where = element(storage, conflict.address);
  SimulationError error =
      fault("fence", party,
            format("{} {} with no proxy fence since a thread used it", deed_of(*party.instruction, storage), where),
            "TMA and wgmma follow an ordinary access only after fence_proxy_async: run it in that thread, before the "
            "barrier.");
  error.notes.push_back(
      {conflict.other.instruction->loc,
       format("thread {} {} {} here", conflict.other.thread, deed_of(*conflict.other.instruction, storage), where)});
  throw error;
}

OriginId Block::remember(const Origin& origin) {
  const auto next = static_cast<OriginId>(kFirstOrigin + origins_.size());
  if (origins_.size() >= kDistinctOrigins) {
    const auto [typical, is_new] =
        typical_origins_.try_emplace({origin.kind, origin.reader.instruction, origin.writer.instruction}, next);
    if (!is_new) return typical->second;
  }
  origins_.push_back(origin);
  return next;
}

void Block::raise_unset(OriginId id, const Party& user, std::string_view use) {
  if (!launch_.options.checks) return;
  const Origin& origin = origins_[id - kFirstOrigin];
  if (origin.kind == Origin::Kind::Race) {
    return raise_race(origin.reader, *origin.storage, origin.address, origin.writer, origin.in_flight);
  }
  const auto& warn = launch_.options.on_warning;
  if (rehearsing_ || (warn && !launch_.warned.emplace(origin.reader.instruction, nullptr).second)) return;
  std::string deed = "divides an integer by zero";
  if (origin.kind == Origin::Kind::IdleLane) {
    deed = "shuffles from a lane that takes no part";
  } else if (origin.kind == Origin::Kind::Unwritten) {
    deed = format("reads {}, which nothing has set", element(*origin.storage, origin.address));
  } else if (origin.kind == Origin::Kind::Overlaid) {
    deed = format("reads {}, whose bytes were last set as {}", element(*origin.storage, origin.address),
                  element(*origin.overlay, origin.address));
  }
  SimulationError error = fault("unset", origin.reader, format("{}, and the result {}", deed, use),
                                origin.storage ? "Write it first: memory on the chip does not start as zero." : "");
  error.notes.push_back({user.instruction->loc, format("it {} here, in thread {}", use, user.thread)});
  if (!warn) throw error;
  warn(error);
}

uint64_t Block::uniform(Warp& warp, const Instruction& in, Reg reg, Lanes lanes) {
  const uint64_t value = warp[reg][first_of(lanes)];
  if (reg < 0) return value;
  require_set(warp, in, reg, lanes, "steers a warp's instruction");
  if (const Lanes others = lanes & ~matching(warp[reg], value)) {
    throw fault("divergence", {&in, warp.thread(first_of(others))},
                format("gives {} an operand that differs from the rest of its warp's", info(in.op).name));
  }
  return value;
}

/// After a fault in the running warp: stops it, and sees what the others would still write.
void Block::let_others_run() {
  for (size_t attempt = 0; attempt < warps_.size(); ++attempt) {
    running_->strands.clear();
    try {
      run_rounds();
      return;
    } catch (const SimulationError&) {
      continue;  // Only the first fault is reported.
    }
  }
}

/// Runs the block again with the suspect reads marked as unset, which raises a race if any of them is used.
void Block::judge_suspects() {
  if (suspects_.empty()) return;
  Block rehearsal(launch_, cluster_, rank_);
  rehearsal.start(position_);
  rehearsal.tracking_ = false;
  rehearsal.rehearsing_ = &suspects_;
  try {
    while (rehearsal.run_rounds() == Status::Busy && rehearsal.steps_ < 2 * steps_) {
    }
  } catch (const SimulationError& error) {
    if (error.kind == "race") throw;
  }
  // Global memory has changed since the first run. If that led the rehearsal elsewhere, the read stands accused.
  for (const auto& [key, read] : suspects_) {
    if (!rehearsal.rehearsed_.contains(&read)) raise_race(read.reader, *read.storage, read.address, read.writer, false);
  }
}

std::string Block::awaited_by(Warp& warp, const Strand& strand) {
  const Instruction& in = program_.code[strand.pc];
  if (in.code != Instruction::Code::Call) return "in a loop whose condition nothing can change";
  const int lane = first_of(strand.lanes);
  if (in.op == Op::MbarWait) {
    const Mbarrier& barrier = mbarrier(warp, in, lane);
    const std::string which = element(*in.places[0].storage, shared_address(warp, in, in.places[0], lane, 64, 8));
    return format("for phase {} of the mbarrier {}, which has had {} of its {} arrivals{}", barrier.phase, which,
                  barrier.arrivals - barrier.pending, barrier.arrivals,
                  barrier.bytes == 0  ? ""
                  : barrier.bytes > 0 ? format(" and lacks {} bytes", barrier.bytes)
                                      : format(" and {} bytes more than were announced", -barrier.bytes));
  }
  if (in.op == Op::SyncGrid) {
    return format("for the grid, of whose {} blocks {} have come", program_.block_count(),
                  launch_.grid_arrivals % program_.block_count());
  }
  if (in.op == Op::ClusterWait && strand.lanes == warp.live) return "for the rest of the cluster";
  if (in.op == Op::GrowRegisters && strand.lanes == warp.live) return "for registers that no other warp gives up";
  if (!warp.waiting.barrier) return format("at {} for the rest of the warp", info(in.op).name);
  if (in.op == Op::Wgmma) return "at wgmma for the rest of the warpgroup";
  const uint64_t id = in.op == Op::NamedSync ? warp[in.operands[0]][lane] : 0;
  const Barrier& barrier = barriers_[id];
  return format("at {}, which {} of {} threads have reached",
                in.op == Op::NamedSync ? format("barrier {}", id) : "a block barrier", barrier.arrived,
                barrier.expected == 0 ? live_warps_ * kLanes : barrier.expected);
}

SimulationError Block::deadlock() {
  std::map<std::pair<int, std::string>, std::vector<int>> waits;
  bool divergent = false;
  for (Warp& warp : warps_) {
    const auto waits_for_lanes = [&](const Strand& strand) {
      const Instruction& in = program_.code[strand.pc];
      return in.code == Instruction::Code::Call && in.op != Op::MbarWait;
    };
    divergent |= std::count_if(warp.strands.begin(), warp.strands.end(), waits_for_lanes) > 1;
    for (const Strand& strand : warp.strands) {
      std::vector<int>& threads = waits[{strand.pc, awaited_by(warp, strand)}];
      for (const int lane : each(strand.lanes)) threads.push_back(warp.thread(lane));
    }
  }
  const auto& [first, first_threads] = *waits.begin();
  SimulationError error = fault(divergent ? "divergence" : "deadlock", {&program_.code[first.first], first_threads[0]},
                                format("waits for ever {}", first.second),
                                divergent ? "All lanes of a warp must reach the same barrier or warp operation." : "");
  for (const auto& [wait, threads] : waits) {
    error.notes.push_back({program_.code[wait.first].loc, format("{} {} here {}", list_threads(threads),
                                                                 threads.size() == 1 ? "waits" : "wait", wait.second)});
  }
  std::vector<int> exited;
  for (int thread = 0; thread < program_.kernel->thread_count(); ++thread) {
    if (!has(warps_[thread / kLanes].live, thread % kLanes)) exited.push_back(thread);
  }
  if (!exited.empty()) error.notes.push_back({{}, list_threads(exited) + " had already finished"});
  return error;
}

}  // namespace tw::sim
