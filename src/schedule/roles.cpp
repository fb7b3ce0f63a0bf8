// Decides whether a kernel gets a producer, and shares out registers and shared memory.

#include <algorithm>

#include "schedule/slice.h"
#include "schedule/steps.h"
#include "target/products.h"
#include "target/tma.h"

namespace tw {
namespace {

constexpr int kMostGrownRegisters = 240;
/// Rings hide all the latency that they can once they hold this many tiles and this many bytes.
constexpr int64_t kEnoughStages = 6, kEnoughBytes = 96 << 10, kMostStages = 16;

/// The loads that a producer would take.
struct Candidates {
  BufferSet streamed;  ///< Loaded in a pipelined loop.
  BufferSet others;
  int stages = 0;                ///< The most that such a loop asks for.
  int64_t trips = 0;             ///< The most that such a loop may make.
  std::array<bool, 3> varies{};  ///< Along each axis: blocks may differ in how many tiles they load.
  SourceLoc loc;                 ///< Of the first such loop.
  std::string refusal;           ///< Why one of `streamed` is beyond a producer.
  std::string remedy;

  Depths rings(int depth) const {
    Depths depths;
    for (const Buffer& buffer : others) depths[buffer] = 1;
    for (const Buffer& buffer : streamed) depths[buffer] = depth;
    return depths;
  }
};

Candidates find_candidates(const Kernel& kernel, const Context& context, const Survey& survey) {
  const BufferSet picked = pick_loads(kernel, context, survey);
  // A producer has its own copy of each local buffer, and sees nothing else that the consumers compute.
  BufferSet hidden = survey.escaping;
  walk_exprs(kernel.body, [&](const Expr& e) {
    if (is_access(e) && e->buffer->space != Space::Local && !survey.is_read_only(e->buffer)) {
      hidden.insert(storage_of(e->buffer));
    }
  });
  const Dependence on_consumers(kernel.body, {kernel.thread}, std::move(hidden));
  std::vector<Dependence> on_block;
  for (const Expr& index : kernel.block) on_block.emplace_back(kernel.body, VarSet{index}, BufferSet{});

  Candidates found{.others = picked};
  std::map<Buffer, BulkPlan, ByAge> refusals;
  walk(kernel.body, context.scope(kernel), [&](const Stmt& s, const Scope& scope) {
    if (const Buffer tile = loaded_by(s, picked)) {
      const Copy* copy = as<Copy>(s);
      BulkPlan plan = copy == nullptr           ? BulkPlan{"it is gathered, not a box"}
                      : !copy->allow_bulk       ? BulkPlan{"TMA is turned off for it"}
                      : on_consumers.reaches(s) ? BulkPlan{"it depends on what the block's threads compute"}
                                                : plan_bulk_copy(*copy, scope.facts, kernel, context);
      if (!plan.refusal.empty()) refusals.try_emplace(tile, std::move(plan));
    }
    const bool has_loads = any_stmt(s, [&](const Stmt& node) { return static_cast<bool>(loaded_by(node, picked)); });
    if (!has_loads || loaded_by(s, picked)) return;
    for (size_t axis = 0; axis < on_block.size(); ++axis) found.varies[axis] |= on_block[axis].reaches(s);
    if (!is_pipelined(s)) return;
    const For& loop = *as<For>(s);
    if (found.streamed.empty()) found.loc = s->loc;
    found.stages = std::max(found.stages, loop.factor);
    found.trips = std::max(found.trips, scope.facts.range(loop.stop - loop.start).max);
    walk(s, [&](const Stmt& node) {
      if (const Buffer tile = loaded_by(node, picked)) found.streamed.insert(tile);
    });
  });
  for (const auto& [tile, plan] : refusals) {
    found.others.erase(tile);
    if (!found.streamed.contains(tile)) continue;
    found.refusal = format("TMA cannot load `{}` ahead, as {}", tile->name, plan.refusal);
    found.remedy = plan.remedy;
  }
  return found;
}

std::string why_no_producer(const Kernel& kernel, const Context& context, const Survey& survey) {
  const int threads = kernel.thread_count();
  if (!context.options.warp_specialization || !context.options.tma) return "an option forbids it";
  if (context.restraint >= kNoRings) return "there is no room";
  if (threads != kernel.threads[0] || threads % kWarpGroupSize != 0 || threads + kWarpGroupSize > kMaxThreadsPerBlock) {
    return "the threads are not one row of whole warpgroups, with room for another";
  }
  if (survey.own_barriers || survey.own_async_copies || survey.own_bulk_copies || survey.own_async_products) {
    return "the kernel arranges its own teams, barriers or asynchronous work";
  }
  if (survey.opaque) return "the kernel calls code that may use any thread or barrier";
  if (survey.communicates) return "blocks may wait for one another";
  return {};
}

/// What the consumers ask of the register file.
struct Demand {
  int threads;
  int live;                ///< The most that a thread's tiles take at once.
  int widest_product = 0;  ///< The most that one wgmma instruction accumulates into.
  int products = 0;

  explicit Demand(const Kernel& kernel) : threads(kernel.thread_count()), live(live_registers(kernel.body, kernel)) {
    walk_each<Gemm>(kernel.body, [&](const Stmt& s, const Gemm& gemm) {
      if (!is_wgmma(s)) return;
      const int columns = ProductTiling(gemm, {0, threads}).wgmma_columns();
      widest_product = std::max(widest_product, columns / 2 * gemm.acc.buffer()->type.bits() / 32);
      ++products;
    });
  }
};

/// Shares out the registers. Empty if a producer would take those that keep the consumers from spilling.
std::optional<Roles> budget_registers(const Demand& demand, int blocks) {
  const int consumers = demand.threads, live = demand.live;
  const auto round_down = [](int registers) { return registers / kRegisterStep * kRegisterStep; };
  const int groups = consumers / kWarpGroupSize;
  const int at_launch = round_down(kRegistersPerSm / blocks / (consumers + kWarpGroupSize));
  if (at_launch >= kMostRegistersPerThread)
    return Roles{.blocks_per_sm = blocks, .consumer_registers = kMostRegistersPerThread};

  // A producer is comfortable in 40 registers, and makes do with 24 when the consumers may need all they can get.
  constexpr int kComfortable = 40, kLeast = 24;
  // ptxas refuses an instruction that the registers at launch could not hold, whatever the thread has by then.
  if (at_launch <= kComfortable || demand.widest_product + kWorkingRegisters > at_launch) return std::nullopt;
  const int pool = at_launch * (groups + 1);
  const auto left_by = [&](int producer) {
    return std::min(round_down((pool - producer) / groups), kMostGrownRegisters);
  };
  const bool roomy = demand.products <= 1 && live + 2 * kWorkingRegisters <= left_by(kComfortable);
  const int each = left_by(roomy ? kComfortable : kLeast);
  const int without_producer = std::min(kRegistersPerSm / blocks / consumers, kMostRegistersPerThread);
  const int least = live + kWorkingRegisters / 2;
  if (least > each && least <= without_producer) return std::nullopt;
  return Roles{.blocks_per_sm = blocks,
               .producer_registers = std::min(round_down(pool - each * groups), kComfortable),
               .consumer_registers = each};
}

/// Finds what fits in shared memory. Staging and persistence go before the stages that the author asked for.
class RoomPlanner {
 public:
  RoomPlanner(const Candidates& loads, const Kernel& kernel, const Context& context, const Survey& survey)
      : loads_(loads), plain_(kernel), staged_(kernel), context_(context) {
    Report unused;
    const Context trial{context.function, context.target, context.options, unused, context.restraint};
    may_stage_ = context.restraint < kNoStaging;
    if (may_stage_) stage_outputs(staged_, trial, survey);
    const Expr tiles = product(Exprs(kernel.grid.begin(), kernel.grid.end()));
    // Only barrier placement keeps one of the program's blocks clear of the next.
    may_persist_ = context.restraint < kNoPersistence && context.options.automatic_barriers && !survey.exits;
    const std::optional<Slope> slope = find_slope(kernel, context);
    slopes_along_x_ = slope && slope->axis == 0;
    tiles_ = as_int(tiles).value_or(Range::kHighest);
  }

  int wanted_depth() const { return context_.restraint >= kTwoStages ? 2 : std::max(loads_.stages, 2); }
  int64_t tiles() const { return tiles_; }

  /// Completes `roles` with rings of at least `least_depth`, if they fit.
  std::optional<Roles> fit(Roles roles, int least_depth) const {
    for (int depth = wanted_depth(); depth >= least_depth; --depth) {
      for (const bool staged : {true, false}) {
        for (const bool persistent : {true, false}) {
          if ((staged && !may_stage_) || (persistent && !may_persist(roles.blocks_per_sm))) continue;
          roles.stages_outputs = staged;
          roles.persistent = persistent;
          if (!fits(roles, depth)) continue;
          const int64_t useful = persistent ? useful_depth() : std::min(useful_depth(), loads_.trips);
          while (context_.restraint < kNoExtraStages && depth < useful && fits(roles, depth + 1)) ++depth;
          roles.rings = loads_.rings(depth);
          return roles;
        }
      }
    }
    return std::nullopt;
  }

 private:
  int64_t useful_depth() const {
    int64_t stage_bytes = 0;
    for (const Buffer& tile : loads_.streamed) stage_bytes += shared_bytes(tile, plain_);
    return std::clamp(kEnoughBytes / stage_bytes, kEnoughStages, kMostStages);
  }

  /// Blocks that stay are dealt their work in advance, so it must come in equal pieces.
  bool may_persist(int blocks_per_sm) const {
    const int64_t resident = int64_t{kMostSms} * blocks_per_sm;
    if (!may_persist_ || tiles_ <= resident || loads_.varies[1] || loads_.varies[2]) return false;
    if (!loads_.varies[0]) return true;
    // Pairs are equal but long, so they must leave little of the last wave idle.
    const int64_t pairs = tiles_ / 2, waves = (pairs + resident - 1) / resident;
    return slopes_along_x_ && tiles_ != Range::kHighest && pairs * 20 >= waves * resident * 19;
  }

  bool fits(const Roles& roles, int depth) const {
    return shared_bytes_with(loads_.rings(depth), roles.stages_outputs ? staged_ : plain_, roles.persistent) <=
           context_.target.shared_bytes_per_block(roles.blocks_per_sm);
  }

  const Candidates& loads_;
  const Kernel& plain_;
  Kernel staged_;
  const Context& context_;
  bool may_stage_ = false;
  bool may_persist_ = false;
  bool slopes_along_x_ = false;
  int64_t tiles_ = 0;
};

}  // namespace

std::optional<Roles> plan_roles(const Kernel& kernel, const Context& context, const Survey& survey) {
  if (!context.target.has(Feature::Wgmma) || !any_stmt(kernel.body, &is_pipelined)) return std::nullopt;
  const Candidates loads = find_candidates(kernel, context, survey);
  if (loads.streamed.empty()) return std::nullopt;
  const auto refuse = [&](const std::string& why, const std::string& remedy = {}) {
    context.report.refused(loads.loc, "producer", "no producer warpgroup: " + why, remedy);
    return std::nullopt;
  };
  if (const std::string why = why_no_producer(kernel, context, survey); !why.empty()) return refuse(why);
  if (!loads.refusal.empty()) return refuse(loads.refusal, loads.remedy);

  const Demand demand(kernel);
  const RoomPlanner room(loads, kernel, context, survey);
  // With a single consumer warpgroup, only a second block keeps the tensor cores busy between its products.
  if (demand.threads == kWarpGroupSize && kernel.min_blocks_per_sm < 2 && context.restraint < kNoExtraStages &&
      room.tiles() > kMostSms) {
    const std::optional<Roles> registers = budget_registers(demand, 2);
    if (registers && demand.live + kWorkingRegisters <= registers->consumer_registers) {
      if (std::optional<Roles> roles = room.fit(*registers, std::min(room.wanted_depth(), 3))) return roles;
    }
  }
  const std::optional<Roles> registers = budget_registers(demand, std::max(kernel.min_blocks_per_sm, 1));
  if (!registers)
    return refuse(format("the tiles take {} registers a thread, which leaves too few", demand.live),
                  "use smaller fragments");
  if (std::optional<Roles> roles = room.fit(*registers, 1)) return roles;
  return refuse("its tiles cannot all be in shared memory at once", "use smaller shared tiles");
}

}  // namespace tw
