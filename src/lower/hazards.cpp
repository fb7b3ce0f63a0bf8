#include "lower/hazards.h"

#include <algorithm>

#include "arith/dependents.h"
#include "ir/effects.h"

namespace tw {
namespace {

using Engine = MemoryAccess::Engine;

void synchronize(const Threads& team, const Threads& alive, Pending& pending) {
  if (includes(team, alive)) return pending.accesses.clear();
  for (auto& [access, order] : pending.accesses) {
    if (includes(team, access->step->threads & alive) || (order.followers & team).any()) order.followers |= team;
  }
}

void synchronize_warps(const Threads& team, Pending& pending) {
  for (auto& [access, order] : pending.accesses) order.warps_synced |= includes(team, access->step->threads);
}

/// The barriers that the program has already.
void pass_barrier(const Step& step, Pending& pending) {
  const Stmt& s = step.stmt;
  const Expr named = as_call(s, Op::NamedSync), warp = as_call(s, Op::SyncWarp);
  const auto present = static_cast<int64_t>(step.threads.count());
  // Threads that compute a barrier's id may be going to different ones.
  if (as_call(s, Op::SyncTeam) || (named && as_int(named->args[0]) && is_int(named->args[1], present))) {
    synchronize(step.threads, step.alive, pending);
  } else if (warp && as_int(warp->args[0]) && static_cast<uint32_t>(warp->args[0]->integer) == ~uint32_t{0}) {
    synchronize_warps(step.threads, pending);
  } else if ((named && is_zero(named->args[1])) || (as<Eval>(s) && contains_op(s, {Op::SyncBlock, Op::SyncGrid}))) {
    pending.accesses.clear();
  }
}

/// A wait for products may name the operands that it completes.
bool may_complete(const Expr& wait, const MemoryAccess& access) {
  const Gemm* gemm = as<Gemm>(access.step->stmt);
  if (wait->args.size() == 1 || gemm == nullptr) return true;
  return std::any_of(wait->args.begin() + 1, wait->args.end(), [&](const Expr& operand) {
    const Buffer& named = storage_of(operand->buffer);
    return named == access.storage() || named == storage_of(gemm->acc.buffer());
  });
}

void pass_wait(const Step& step, Pending& pending) {
  const Engine engine = awaited_engine(step.stmt);
  if (engine == Engine::Thread) return;
  const Expr& wait = as<Eval>(step.stmt)->value;
  std::erase_if(pending.in_flight, [&](const MemoryAccess* access) {
    const Threads& issuers = access->step->threads;
    const bool drains = is_int(wait->args[0], 0);
    if (access->engine != engine || (issuers & step.threads).none()) return false;
    if (drains || may_complete(wait, *access)) pending.accesses[access] = {};
    return drains && includes(step.threads, issuers);
  });
}

/// Is `mbarrier` always the same one, and does a phase of it take an arrival from each of `threads`?
bool counts_all(const Expr& mbarrier, const Threads& threads, const Kernel& kernel) {
  if (mbarrier->op != Op::Address || mbarrier->args.size() != 1) return false;
  const std::vector<int>& arrivals = kernel.placement(mbarrier->buffer).arrivals;
  const int64_t index = as_int(mbarrier->args[0]).value_or(-1);
  return index >= 0 && index < std::ssize(arrivals) && static_cast<size_t>(arrivals[index]) >= threads.count();
}

/// Both need the whole team, so a barrier of that team before the second can leave nobody waiting.
bool are_tile_operations_of_one_team(const Step& a, const Step& b) {
  return is_collective(a.stmt) && is_collective(b.stmt) && a.threads == b.threads && b.team == b.threads;
}

}  // namespace

void Pending::merge(const Pending& other) {
  for (const auto& [access, order] : other.accesses) {
    Order& merged = accesses.try_emplace(access, order).first->second;
    merged.followers &= order.followers;
    merged.warps_synced &= order.warps_synced;
    merged.signalled &= order.signalled;
    merged.vouched &= order.vouched;
  }
  in_flight.insert(other.in_flight.begin(), other.in_flight.end());
}

Hazards::Hazards(const Kernel& kernel, const Context& context, const Body& root, std::vector<MemoryAccess> accesses)
    : kernel_(kernel),
      automatic_(context.options.automatic_barriers),
      accesses_(std::move(accesses)),
      collisions_(kernel, context, root) {
  std::erase_if(accesses_, [](const MemoryAccess& access) { return access.kind == MemoryAccess::Kind::Signal; });
  find_horizons();
  if (accesses_.empty() || accesses_.front().storage()->space != Space::Global) return;
  const Dependents varying = thread_dependents(kernel);
  for (const MemoryAccess& access : accesses_) {
    if (varying.governs(access.step->stmt) || varying.holds(access.element)) by_hand_.insert(&access);
  }
}

bool Hazards::is_ours_to_order(const MemoryAccess& a, const MemoryAccess& b) const {
  using Ordering = Placement::Ordering;
  const bool is_shared = a.storage()->space == Space::Shared;
  if (is_shared && a.storage() != b.storage()) return true;
  if (const Ordering ordering = kernel_.placement(a.storage()).ordering; ordering != Ordering::Automatic)
    return ordering == Ordering::Always;
  if (!automatic_) return are_tile_operations_of_one_team(*a.step, *b.step);
  if (is_shared || is_collective(a.step->stmt) || is_collective(b.step->stmt)) return true;
  const bool a_is_by_hand = by_hand_.contains(&a), b_is_by_hand = by_hand_.contains(&b);
  if (a_is_by_hand || b_is_by_hand) return a_is_by_hand != b_is_by_hand;
  // Where every thread makes both of two stores, each ends with the second.
  return a.kind != MemoryAccess::Kind::Write || b.kind != MemoryAccess::Kind::Write;
}

/// Without them, what is pending in a long kernel with few barriers would grow all the way.
void Hazards::find_horizons() {
  struct Lasts {
    int access = -1;
    int write = -1;

    void extend(const Lasts& other) { *this = {std::max(access, other.access), std::max(write, other.write)}; }
  };
  struct Bytes {
    int64_t first = 0;  ///< Of a shared buffer, as is `end`.
    int64_t end = 0;
    Lasts own = {};
    Lasts rivals = {};
  };
  const bool is_shared = !accesses_.empty() && accesses_.front().storage()->space == Space::Shared;
  std::vector<Bytes> buffers;
  std::map<Buffer, size_t, ByAge> numbers;
  for (const MemoryAccess& access : accesses_) {
    const auto [entry, is_new] = numbers.try_emplace(access.storage(), buffers.size());
    const int64_t offset = kernel_.placement(access.storage()).offset;
    if (is_new)
      buffers.push_back(is_shared ? Bytes{offset, offset + storage_bytes(kernel_, access.storage())} : Bytes{});
    const auto loop = std::find_if(access.route.begin(), access.route.end(),
                                   [](const auto& around) { return around.first->is_loop(); });
    const int last = (loop != access.route.end() ? loop->first : access.step)->last;
    buffers[entry->second].own.extend({last, access.kind == MemoryAccess::Kind::Read ? -1 : last});
  }
  for (const auto& [storage, number] : numbers) {
    Bytes& bytes = buffers[number];
    if (kernel_.placement(storage).ordering != Placement::Ordering::Scheduled) bytes.rivals = bytes.own;
    for (const auto& [rival, index] : numbers) {
      const Bytes& other = buffers[index];
      if (index != number &&
          (is_shared ? bytes.first < other.end && other.first < bytes.end : collisions_.overlap(storage, rival)))
        bytes.rivals.extend(other.own);
    }
  }
  for (const MemoryAccess& access : accesses_) {
    const Bytes& bytes = buffers[numbers.at(access.storage())];
    const Lasts& rivals = bytes.rivals;
    horizons_.push_back(access.kind == MemoryAccess::Kind::Read ? rivals.write : rivals.access);
    // The scheduler reads every stage that it loads, so those copies have landed by the last read.
    const bool is_read = access.engine == Engine::CpAsync &&
                         kernel_.placement(access.storage()).ordering == Placement::Ordering::Scheduled;
    landings_.push_back(is_read ? std::min(horizons_.back(), bytes.own.access) : horizons_.back());
  }
}

std::vector<Hazard> Hazards::pass(const Step& step, Pending& pending) {
  found_.clear();
  flow(step, pending);
  return found_;
}

std::vector<Hazard> Hazards::repeat(const Step& loop, Pending& pending) {
  found_.clear();
  flow_loop(loop, pending);
  return found_;
}

Pending Hazards::carried(const Step& loop) { return carried_round(loop); }

/// Remembered, so that a loop is usually gone through once for each time that the one around it is.
const Pending& Hazards::carried_round(const Step& loop) {
  const Barriers inside(barriers.upper_bound(loop.index), barriers.upper_bound(loop.last));
  if (const auto known = carried_.find(loop.index); known != carried_.end() && known->second.first == inside)
    return known->second.second;
  const size_t earlier = found_.size();
  Pending pending;
  const Pending carried = run_loop(loop, pending, {});
  found_.resize(earlier);
  return (carried_[loop.index] = {inside, carried}).second;
}

Pending Hazards::tested(const Step& branch) {
  Pending pending;
  make_accesses(branch, pending);
  return pending;
}

bool Hazards::races_with_itself(const Step& step) {
  const Store* store = as<Store>(step.stmt);
  const std::span<const MemoryAccess> own = accesses_of(step.index, step.index);
  if (store == nullptr || own.empty() || own.back().element != store->target) return false;
  return std::any_of(own.begin(), own.end() - 1,
                     [&](const MemoryAccess& read) { return collision(read, own.back()) != Collision::None; });
}

bool Hazards::has_accesses(const Step& step) const { return !accesses_of(step.index, step.last).empty(); }

void Hazards::flow(const Body& body, Pending& pending) {
  for (const Step& step : body.steps) flow(step, pending);
}

void Hazards::flow(const Step& step, Pending& pending) {
  if (const auto added = barriers.find(step.index); added != barriers.end()) {
    if (added->second == Collision::WithinWarps) synchronize_warps(step.team, pending);
    if (added->second == Collision::AcrossWarps) synchronize(step.team, step.alive, pending);
  }
  if (step.is_loop()) {
    // The outermost loop in which no barrier can stand counts as one access.
    const bool unordered = step.is_unordered_loop() && !in_unordered_;
    if (unordered) check(step.index, step.last, pending);
    const size_t from_outside = found_.size();
    flow_loop(step, pending);
    if (unordered) found_.resize(from_outside);
    return;
  }
  make_accesses(step, pending);
  if (step.is_branch()) {
    Pending otherwise = pending;
    flow(step.bodies[0], pending);
    flow(step.bodies[1], otherwise);
    pending.merge(otherwise);
  } else if (const Jump* jump = as<Jump>(step.stmt)) {
    // What a thread did before it exits still matters to the others.
    if (jump->kind == Jump::Kind::ExitThread) return;
    (jump->kind == Jump::Kind::Break ? jumps_.breaks : jumps_.continues).merge(pending);
    pending = {};
  } else {
    pass_barrier(step, pending);
    pass_wait(step, pending);
    pass_handshake(step, pending);
  }
}

void Hazards::pass_handshake(const Step& step, Pending& pending) {
  const Eval* statement = as<Eval>(step.stmt);
  if (statement == nullptr || pending.accesses.empty()) return;
  const Expr& call = statement->value;
  uint64_t mbarrier = 0;
  if ((call->op == Op::MbarArrive || call->op == Op::MbarWait) && counts_all(call->args[0], step.threads, kernel_)) {
    const auto is_same = [&](const Expr& other) {
      return other->buffer == call->args[0]->buffer && equal(other->args, call->args[0]->args);
    };
    const auto number = std::find_if(mbarriers_.begin(), mbarriers_.end(), is_same) - mbarriers_.begin();
    if (number == std::ssize(mbarriers_)) mbarriers_.push_back(call->args[0]);
    if (number < std::numeric_limits<uint64_t>::digits) mbarrier = uint64_t{1} << number;
  }
  const bool meets = !automatic_ && call->op == Op::NamedSync &&
                     !uses(step.scope.facts.expand(call->args[0]), kernel_.thread) &&
                     step.scope.facts.range(call->args[1]).min >= static_cast<int64_t>(step.threads.count());
  for (auto& [access, order] : pending.accesses) {
    if (!includes(step.threads, access->step->threads)) continue;
    if (call->op == Op::MbarArrive) order.signalled |= mbarrier;
    order.vouched |= meets || (call->op == Op::MbarWait && (order.signalled & mbarrier) != 0);
  }
}

void Hazards::flow_loop(const Step& loop, Pending& pending) { run_loop(loop, pending, carried_round(loop)); }

/// Gives what is pending at the loop's start, which holds `carried` at least.
Pending Hazards::run_loop(const Step& loop, Pending& pending, const Pending& carried) {
  const For* serial = as<For>(loop.stmt);
  const Facts& facts = loop.scope.facts;
  const bool runs = serial != nullptr && facts.proves(lt(serial->start, serial->stop));
  const bool repeats = serial == nullptr || !facts.proves(le(serial->stop, serial->start + 1));
  const Jumps outer = std::exchange(jumps_, {});
  const bool was_unordered = std::exchange(in_unordered_, in_unordered_ || loop.is_unordered_loop());
  if (serial != nullptr) make_accesses(loop, pending);

  Pending at_start = pending, at_end;
  at_start.merge(carried);
  for (bool grew = true; grew;) {
    at_end = at_start;
    if (serial == nullptr) {
      make_accesses(loop, at_end);
      pending.merge(at_end);
    }
    flow(loop.bodies[0], at_end);
    at_end.merge(jumps_.continues);
    const Pending before = at_start;
    if (repeats) at_start.merge(at_end);
    grew = at_start != before;
  }
  if (runs) pending = {};
  pending.merge(at_end);
  pending.merge(jumps_.breaks);
  jumps_ = outer;
  in_unordered_ = was_unordered;
  return at_start;
}

void Hazards::make_accesses(const Step& step, Pending& pending) {
  const auto is_past = [&](const MemoryAccess* access) { return horizons_[access - accesses_.data()] < step.index; };
  std::erase_if(pending.accesses, [&](const auto& entry) { return is_past(entry.first); });
  std::erase_if(pending.in_flight,
                [&](const MemoryAccess* access) { return landings_[access - accesses_.data()] < step.index; });
  check(step.index, step.index, pending);
  for (const MemoryAccess& access : accesses_of(step.index, step.index)) {
    if (access.engine == Engine::BulkLoad) continue;  // Its mbarrier orders what follows.
    pending.accesses[&access] = {};
    if (access.engine != Engine::Thread) pending.in_flight.insert(&access);
  }
}

void Hazards::check(int first, int last, const Pending& pending) {
  for (const MemoryAccess& later : accesses_of(first, last)) {
    for (const auto& [earlier, order] : pending.accesses) {
      if (includes(order.followers, later.step->threads)) continue;
      if (order.vouched && earlier->storage() == later.storage() &&
          kernel_.placement(later.storage()).ordering == Placement::Ordering::Automatic)
        continue;
      const Collision tolerated = order.warps_synced ? Collision::WithinWarps : Collision::None;
      const Collision possible = collision(*earlier, later);
      if (possible > tolerated) found_.push_back({earlier, &later, possible});
    }
  }
}

Collision Hazards::collision(const MemoryAccess& a, const MemoryAccess& b) {
  return !a.in_other_role(b) && is_ours_to_order(a, b) ? collisions_.between(a, b) : Collision::None;
}

std::span<const MemoryAccess> Hazards::accesses_of(int first, int last) const {
  const auto from = [&](int index) {
    return std::partition_point(accesses_.begin(), accesses_.end(),
                                [&](const MemoryAccess& access) { return access.step->index < index; });
  };
  return {from(first), from(last + 1)};
}

}  // namespace tw
