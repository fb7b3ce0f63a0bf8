// Follows the accesses to shared or to global memory that no barrier has ordered yet.
#pragma once

#include <span>

#include "lower/collisions.h"

namespace tw {

/// What later accesses must allow for, at one point of a kernel.
struct Pending {
  struct Order {
    Threads followers;          ///< Those that a barrier has put after the access.
    bool warps_synced = false;  ///< Within each warp, all lanes are after it.
    // What the author does by hand is taken on trust, for the author's own buffers.
    uint64_t signalled = 0;  ///< The mbarriers, a bit for each, at which all its threads have since arrived.
    bool vouched = false;    ///< All its threads have since met: at one of those, or at a barrier of more threads.
    bool operator==(const Order&) const = default;
  };
  std::map<const MemoryAccess*, Order> accesses;
  std::set<const MemoryAccess*> in_flight;  ///< They count again when they are awaited.

  /// Allows for having come by either way.
  void merge(const Pending& other);
  bool operator==(const Pending&) const = default;
};

/// `later` may race with `earlier`.
struct Hazard {
  const MemoryAccess* earlier;
  const MemoryAccess* later;
  Collision collision;
};

/// The steps, by index, before which a barrier is to be added, and the collisions that each must prevent.
using Barriers = std::map<int, Collision>;

class Hazards {
 public:
  /// The `accesses` are all to one space.
  Hazards(const Kernel& kernel, const Context& context, const Body& root, std::vector<MemoryAccess> accesses);

  Barriers barriers;

  /// Moves `pending` past `step`, and gives the hazards met on the way.
  std::vector<Hazard> pass(const Step& step, Pending& pending);
  /// Likewise for a whole loop, even one in which no barrier can stand.
  std::vector<Hazard> repeat(const Step& loop, Pending& pending);
  /// What is pending when `loop` starts over, having been entered with nothing.
  Pending carried(const Step& loop);
  /// What is pending when an arm of `branch` starts, likewise.
  Pending tested(const Step& branch);

  /// Does a store of `step` collide with what the same statement loads?
  bool races_with_itself(const Step& step);
  bool has_accesses(const Step& step) const;
  bool has_own_accesses(const Step& step) const { return !accesses_of(step.index, step.index).empty(); }
  bool is_certain(const Hazard& hazard) { return collisions_.is_exact(*hazard.earlier, *hazard.later); }

 private:
  /// What is pending at the jumps of the innermost loop.
  struct Jumps {
    Pending breaks;
    Pending continues;
  };

  void flow(const Body& body, Pending& pending);
  void flow(const Step& step, Pending& pending);
  void flow_loop(const Step& loop, Pending& pending);
  const Pending& carried_round(const Step& loop);
  Pending run_loop(const Step& loop, Pending& pending, const Pending& carried);
  void pass_handshake(const Step& step, Pending& pending);
  bool is_ours_to_order(const MemoryAccess& a, const MemoryAccess& b) const;
  void find_horizons();
  void make_accesses(const Step& step, Pending& pending);
  void check(int first, int last, const Pending& pending);
  Collision collision(const MemoryAccess& a, const MemoryAccess& b);
  std::span<const MemoryAccess> accesses_of(int first, int last) const;

  const Kernel& kernel_;
  bool automatic_;
  std::vector<MemoryAccess> accesses_;
  std::vector<int> horizons_;              ///< Of each access: past this step, nothing can collide with it.
  std::vector<int> landings_;              ///< Likewise: past this step, it no longer counts as in flight.
  std::set<const MemoryAccess*> by_hand_;  ///< Those to global memory that the author gives to threads.
  Collisions collisions_;
  std::vector<Hazard> found_;
  Jumps jumps_;
  bool in_unordered_ = false;
  Exprs mbarriers_;  ///< In the order of Order::signalled.
  /// For each loop, by index: what it carries round, and the barriers that it had then.
  std::map<int, std::pair<Barriers, Pending>> carried_;
};

}  // namespace tw
