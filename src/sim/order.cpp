#include "sim/order.h"

#include <algorithm>

namespace tw::sim {

TW_WIDE void join(Clock& into, const Clock& other) {
  if (into.size() < other.size()) into.resize(other.size());
  for (size_t slot = 0; slot < other.size(); ++slot) into[slot] = std::max(into[slot], other[slot]);
}

void advance(Clock& clock, int slot, Time time) {
  if (clock.size() <= static_cast<size_t>(slot)) clock.resize(slot + 1);
  clock[slot] = std::max(clock[slot], time);
}

Order::Order(int warps, int streams) : threads_(warps * kLanes), streams_(streams) {}

void Order::reset() {
  slots_ = streams_ * threads_;
  own_.assign(slots_, 0);
  std::fill_n(own_.begin(), threads_, 1);
  clocks_.assign(threads_, std::make_shared<const Clock>());
}

Time Order::tick(int warp) {
  const Time past = now(warp);
  std::fill_n(&own_[slot(Stream::Accesses, warp * kLanes)], kLanes, past + 1);
  return past;
}

template <class Visitor>
void Order::for_each_clock(int warp, Lanes lanes, Visitor visit) const {
  const int first = warp * kLanes;
  while (lanes != 0) {
    const ClockRef clock = clocks_[first + first_of(lanes)];
    Lanes sharing = 0;
    for (const int lane : each(lanes)) sharing |= clocks_[first + lane] == clock ? only(lane) : 0;
    lanes &= ~sharing;
    visit(sharing, clock);
  }
}

ClockRef Order::common(int first_warp, int count) const {
  ClockRef least;
  for (int warp = first_warp; warp < first_warp + count; ++warp) {
    for_each_clock(warp, kAllLanes, [&](Lanes, const ClockRef& clock) {
      if (!least || least == clock) {
        least = clock;
        return;
      }
      Clock both(std::min(least->size(), clock->size()));
      std::transform(least->begin(), least->begin() + std::ssize(both), clock->begin(), both.begin(),
                     [](Time a, Time b) { return std::min(a, b); });
      least = std::make_shared<const Clock>(std::move(both));
    });
  }
  return least;
}

void Order::release(int warp, Lanes lanes, Clock& clock) {
  if (clock.size() < own_.size()) clock.resize(own_.size());
  for_each_clock(warp, lanes, [&](Lanes, const ClockRef& known) { join(clock, *known); });
  for (int first = warp * kLanes; first < streams_ * threads_; first += threads_) {
    for (const int lane : each(lanes)) clock[first + lane] = std::max(clock[first + lane], own_[first + lane]);
  }
  tick(warp);
}

void Order::acquire(int warp, Lanes lanes, const ClockRef& clock) {
  if (!clock) return;
  for_each_clock(warp, lanes, [&](Lanes sharing, const ClockRef& known) {
    Clock both = *known;
    join(both, *clock);
    adopt(warp, sharing, std::make_shared<const Clock>(std::move(both)));
  });
}

void Order::adopt(int warp, Lanes lanes, const ClockRef& clock) {
  for (const int lane : each(lanes)) clocks_[warp * kLanes + lane] = clock;
}

void Order::complete(Stream stream, int thread, Time time) {
  if (static_cast<int>(stream) >= streams_) return;
  Time& known = own_[slot(stream, thread)];
  known = std::max(known, time);
}

void Order::fence(int warp, Lanes lanes) {
  if (streams_ <= static_cast<int>(Stream::FencedCopies)) return;
  for (const int lane : each(lanes)) {
    for (const Stream stream : {Stream::Accesses, Stream::Copies}) {
      const int unfenced = slot(stream, warp * kLanes + lane);
      own_[fenced(unfenced)] = own_[unfenced];
    }
  }
  tick(warp);
  // A fence anywhere on the way from a write to its reader serves, so it covers what the lanes know of others too.
  for_each_clock(warp, lanes, [&](Lanes sharing, const ClockRef& known) {
    Clock level = *known;
    if (level.size() < own_.size()) level.resize(own_.size());
    std::copy_n(level.begin(), 2 * threads_, level.begin() + fenced(0));
    adopt(warp, sharing, std::make_shared<const Clock>(std::move(level)));
  });
}

Time Groups::wait(int lane, int left) {
  Time newest = 0;
  for (auto group = groups_.rbegin(); group != groups_.rend(); ++group) {
    if (!has(group->lanes, lane) || left-- > 0) continue;
    newest = std::max(newest, group->time);
    group->lanes &= ~only(lane);
  }
  std::erase_if(groups_, [](const Group& group) { return group.lanes == 0; });
  return newest;
}

}  // namespace tw::sim
