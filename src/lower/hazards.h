// Follows the accesses to shared memory that no barrier has ordered yet.
#pragma once

#include <span>

#include "lower/collisions.h"

namespace tw {

/// What later accesses must allow for, at one point of a kernel.
struct Pending {
  struct Order {
    Threads followers;          ///< Those that a barrier has put after the access.
    bool warps_synced = false;  ///< Within each warp, all lanes are after it.
    bool operator==(const Order&) const = default;
  };
  std::map<const SharedAccess*, Order> accesses;
  std::set<const SharedAccess*> in_flight;  ///< They count again when they are awaited.

  /// Allows for having come by either way.
  void merge(const Pending& other);
  bool operator==(const Pending&) const = default;
};

/// `later` may race with `earlier`.
struct Hazard {
  const SharedAccess* earlier;
  const SharedAccess* later;
  Collision collision;
};

/// The steps, by index, before which a barrier is to be added, and the collisions that each must prevent.
using Barriers = std::map<int, Collision>;

class Hazards {
 public:
  Hazards(const Kernel& kernel, const Context& context, const Body& root);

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
  bool uses_async_proxy() const;
  bool is_certain(const Hazard& hazard) { return collisions_.is_exact(*hazard.earlier, *hazard.later); }

 private:
  /// What is pending at the jumps of the innermost loop.
  struct Jumps {
    Pending breaks;
    Pending continues;
  };

  void flow(const Body& body, Pending& pending);
  void flow(const Step& step, Pending& pending);
  Pending flow_loop(const Step& loop, Pending& pending);
  bool is_ours_to_order(const Buffer& storage) const;
  void find_horizons();
  void make_accesses(const Step& step, Pending& pending);
  void check(int first, int last, const Pending& pending);
  Collision collision(const SharedAccess& a, const SharedAccess& b);
  std::span<const SharedAccess> accesses_of(int first, int last) const;

  const Kernel& kernel_;
  bool automatic_;
  std::vector<SharedAccess> accesses_;
  std::vector<int> horizons_;  ///< Of each access: past this step, nothing can collide with it.
  Collisions collisions_;
  std::vector<Hazard> found_;
  Jumps jumps_;
  bool in_unordered_ = false;
};

}  // namespace tw
