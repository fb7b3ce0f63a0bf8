// What happens before what in a block: vector clocks, with an entry for each thread that lanes share while they can.
//
// A clock has a *slot* for each stream of events: a thread's ordinary accesses, its cp.async copies, its TMA stores,
// a warpgroup's products, the TMA loads of an mbarrier. An access is stamped with a slot and a time as it is issued.
// Ordinary ones are complete at once, and asynchronous ones only for whoever waits. Barriers spread that knowledge.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "sim/horizon.h"
#include "sim/lanes.h"

namespace tw::sim {

/// What a thread knows to be complete, and passes on to those that it synchronises with.
struct Clock {
  Times times;  ///< Of its own block, and of the rest of its cluster.
  Horizon acquired;
  Horizon observed;  ///< What its relaxed atomics have read, and a memory fence would acquire.
  Horizon fenced;    ///< What it knew at its last memory fence, and a relaxed atomic would release.
};
using ClockRef = std::shared_ptr<const Clock>;

void join(Clock& into, const Clock& other);
void advance(Clock& clock, int slot, Time time);

/// The slots that every thread has. The fenced ones trail the first two: a proxy fence brings them level. A TMA
/// store is in two, since it may have read its source and not yet have written its destination.
enum class Stream : uint8_t { Accesses, Copies, FencedAccesses, FencedCopies, Stores, StoresWritten };
inline constexpr int kStreams = static_cast<int>(Stream::StoresWritten) + 1;

/// What one thread, or all of a group, knows to be complete.
struct Viewpoint {
  const Clock* clock = nullptr;
  int thread = -1;  ///< Of a single thread, which also knows its own slots.
};

class Order {
 public:
  /// `streams`: how many of the Streams, from the first, the kernel needs.
  Order(int warps, int streams);
  /// For the block at `position` in the grid.
  void reset(int64_t position);

  int slot(Stream stream, int thread) const { return static_cast<int>(stream) * threads_ + thread; }
  int new_slot() { return slots_++; }
  /// The slot that says whether `slot`'s accesses are ordered before those of TMA and wgmma.
  int fenced(int slot) const { return slot < 2 * threads_ ? slot + 2 * threads_ : slot; }

  Time now(int warp) const { return own_[static_cast<size_t>(warp) * kLanes]; }
  /// Ends the present moment of `warp`, and returns it.
  Time tick(int warp);

  Viewpoint viewpoint(int thread) const { return {clocks_[thread].get(), thread}; }
  const ClockRef& clock(int thread) const { return clocks_[thread]; }
  /// What all threads of `count` warps know.
  const ClockRef& common(int first_warp, int count);

  /// `owner` is the thread behind the event.
  bool knows(const Viewpoint& from, int slot, int owner, Time time) const {
    if (has_reached(from.clock->times, slot, time)) return true;
    return owner == from.thread && owner_knows(slot, time);
  }
  bool owner_knows(int slot, Time time) const { return has_reached(own_, slot, time); }
  /// What `thread` itself knows of each of its streams.
  std::array<Time, kStreams> own_times(int thread) const;
  /// The stream of a thread's slot. Past the last for a slot of any other kind.
  int stream_of(int slot) const { return slot < streams_ * threads_ ? slot / threads_ : kStreams; }

  /// Adds what `lanes` know to `clock`.
  void release(int warp, Lanes lanes, Clock& clock);
  void acquire(int warp, Lanes lanes, const ClockRef& clock);
  /// `acquire`, for a clock into which the lanes have just released.
  void adopt(int warp, Lanes lanes, const ClockRef& clock);
  /// `thread` has waited for its own `stream` up to `time`.
  void complete(Stream stream, int thread, Time time);
  void fence(int warp, Lanes lanes);

  // Between blocks, by the rules of PTX: a release is an atomic write that says so or follows a memory fence, and an
  // acquire is an atomic read that says so or is followed by one. A barrier may stand between the two halves of either.

  /// What an atomic write by `lanes` releases.
  Horizon publish(int warp, Lanes lanes, bool is_ordered);
  /// An atomic read by `lanes` has met the release of `horizon`.
  void observe(int warp, Lanes lanes, const Horizon& horizon, bool is_ordered);
  void fence_memory(int warp, Lanes lanes);
  /// Makes `clock`, into which lanes have released, fit to leave the block.
  void export_times(Clock& clock) const { clock.acquired.join(Horizon(position_, clock.times)); }

 private:
  /// Calls `visit(lanes, clock)` for each distinct clock among `lanes`.
  template <class Visitor>
  void for_each_clock(int warp, Lanes lanes, Visitor visit) const;

  void take_in(Clock& clock, const Horizon& horizon) const;

  int threads_;
  int streams_;
  int slots_ = 0;
  int64_t position_ = 0;
  Times own_;  ///< By slot: what its thread knows of it, kept apart so that lanes can share a clock.
  std::vector<ClockRef> clocks_;
  /// What `common` has answered, by its arguments, since those warps last learnt anything.
  std::map<std::pair<int, int>, ClockRef> common_;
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
