// What happens before what in a block: vector clocks, with an entry for each thread that lanes share while they can.
//
// A clock has a *slot* for each stream of events: a thread's ordinary accesses, its cp.async copies, its TMA stores,
// a warpgroup's products, the TMA loads of an mbarrier. An access is stamped with a slot and a time as it is issued.
// Ordinary ones are complete at once, and asynchronous ones only for whoever waits. Barriers spread that knowledge.
#pragma once

#include <memory>
#include <vector>

#include "sim/lanes.h"

namespace tw::sim {

using Time = uint32_t;
using Clock = std::vector<Time>;  ///< Missing entries are zero.
using ClockRef = std::shared_ptr<const Clock>;

void join(Clock& into, const Clock& other);
void advance(Clock& clock, int slot, Time time);

/// The slots that every thread has. The fenced ones trail the first two: a proxy fence brings them level.
enum class Stream : uint8_t { Accesses, Copies, FencedAccesses, FencedCopies, Stores };

/// What one thread, or all of a group, knows to be complete.
struct Viewpoint {
  const Clock* clock = nullptr;
  int thread = -1;  ///< Of a single thread, which also knows its own slots.
};

class Order {
 public:
  /// `streams`: how many of the Streams, from the first, the kernel needs.
  Order(int warps, int streams);
  void reset();

  int slot(Stream stream, int thread) const { return static_cast<int>(stream) * threads_ + thread; }
  int new_slot() { return slots_++; }
  /// The slot that says whether `slot`'s accesses are ordered before those of TMA and wgmma.
  int fenced(int slot) const { return slot < 2 * threads_ ? slot + 2 * threads_ : slot; }

  Time now(int warp) const { return own_[static_cast<size_t>(warp) * kLanes]; }
  /// Ends the present moment of `warp`, and returns it.
  Time tick(int warp);

  Viewpoint viewpoint(int thread) const { return {clocks_[thread].get(), thread}; }
  /// What all threads of `count` warps know.
  ClockRef common(int first_warp, int count) const;

  /// `owner` is the thread behind the event.
  bool knows(const Viewpoint& from, int slot, int owner, Time time) const {
    if (static_cast<size_t>(slot) < from.clock->size() && (*from.clock)[slot] >= time) return true;
    return owner == from.thread && owner_knows(slot, time);
  }
  bool owner_knows(int slot, Time time) const { return static_cast<size_t>(slot) < own_.size() && own_[slot] >= time; }

  /// Adds what `lanes` know to `clock`.
  void release(int warp, Lanes lanes, Clock& clock);
  void acquire(int warp, Lanes lanes, const ClockRef& clock);
  /// `acquire`, for a clock into which the lanes have just released.
  void adopt(int warp, Lanes lanes, const ClockRef& clock);
  /// `thread` has waited for its own `stream` up to `time`.
  void complete(Stream stream, int thread, Time time);
  void fence(int warp, Lanes lanes);

 private:
  /// Calls `visit(lanes, clock)` for each distinct clock among `lanes`.
  template <class Visitor>
  void for_each_clock(int warp, Lanes lanes, Visitor visit) const;

  int threads_;
  int streams_;
  int slots_ = 0;
  std::vector<Time> own_;  ///< By slot: what its thread knows of it, kept apart so that lanes can share a clock.
  std::vector<ClockRef> clocks_;
};

/// Asynchronous work that lanes commit in groups and wait for by count.
class Groups {
 public:
  void clear() { groups_.clear(); }
  void commit(Lanes lanes, Time time) { groups_.push_back({lanes, time}); }
  /// Completes all but `lane`'s newest `left` groups. Returns the time of the last of them, or zero.
  Time wait(int lane, int left);

 private:
  struct Group {
    Lanes lanes;
    Time time;
  };
  std::vector<Group> groups_;
};

}  // namespace tw::sim
