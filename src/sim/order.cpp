#include "sim/order.h"

#include <algorithm>

namespace tw::sim {

void join(Clock& into, const Clock& other) {
  join(into.times, other.times);
  into.acquired.join(other.acquired);
  into.observed.join(other.observed);
  into.fenced.join(other.fenced);
}

void advance(Clock& clock, int slot, Time time) {
  if (clock.times.size() <= static_cast<size_t>(slot)) clock.times.resize(slot + 1);
  clock.times[slot] = std::max(clock.times[slot], time);
}

Order::Order(int warps, int streams) : threads_(warps * kLanes), streams_(streams) {}

void Order::reset(int64_t position) {
  position_ = position;
  common_.clear();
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

const ClockRef& Order::common(int first_warp, int count) {
  ClockRef& least = common_[{first_warp, count}];
  if (least) return least;
  for (int warp = first_warp; warp < first_warp + count; ++warp) {
    for_each_clock(warp, kAllLanes, [&](Lanes, const ClockRef& clock) {
      if (!least || least == clock) {
        least = clock;
        return;
      }
      Times both(std::min(least->times.size(), clock->times.size()));
      std::transform(least->times.begin(), least->times.begin() + std::ssize(both), clock->times.begin(), both.begin(),
                     [](Time a, Time b) { return std::min(a, b); });
      least = std::make_shared<const Clock>(Clock{std::move(both)});
    });
  }
  return least;
}

void Order::release(int warp, Lanes lanes, Clock& clock) {
  Times& times = clock.times;
  if (times.size() < own_.size()) times.resize(own_.size());
  for_each_clock(warp, lanes, [&](Lanes, const ClockRef& known) { join(clock, *known); });
  for (int first = warp * kLanes; first < streams_ * threads_; first += threads_) {
    for (const int lane : each(lanes)) times[first + lane] = std::max(times[first + lane], own_[first + lane]);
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
  for (auto& [warps, known] : common_) {
    if (warp >= warps.first && warp < warps.first + warps.second) known.reset();
  }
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
    if (level.times.size() < own_.size()) level.times.resize(own_.size());
    std::copy_n(level.times.begin(), 2 * threads_, level.times.begin() + fenced(0));
    adopt(warp, sharing, std::make_shared<const Clock>(std::move(level)));
  });
}

std::array<Time, kStreams> Order::own_times(int thread) const {
  std::array<Time, kStreams> times = {};
  for (int stream = 0; stream < streams_; ++stream) times[stream] = own_[stream * threads_ + thread];
  return times;
}

Horizon Order::publish(int warp, Lanes lanes, bool is_ordered) {
  Clock known;
  if (!is_ordered) {
    for_each_clock(warp, lanes, [&](Lanes, const ClockRef& clock) { known.fenced.join(clock->fenced); });
    return known.fenced;
  }
  release(warp, lanes, known);
  export_times(known);
  return known.acquired;
}

void Order::take_in(Clock& clock, const Horizon& horizon) const {
  clock.acquired.join(horizon);
  if (const Times* own = horizon.of(position_)) join(clock.times, *own);
}

void Order::observe(int warp, Lanes lanes, const Horizon& horizon, bool is_ordered) {
  for_each_clock(warp, lanes, [&](Lanes sharing, const ClockRef& known) {
    const Horizon& had = is_ordered ? known->acquired : known->observed;
    Horizon both = had;
    both.join(horizon);
    if (both == had) return;
    Clock clock = *known;
    if (is_ordered) {
      take_in(clock, both);
    } else {
      clock.observed = both;
    }
    adopt(warp, sharing, std::make_shared<const Clock>(std::move(clock)));
  });
}

void Order::fence_memory(int warp, Lanes lanes) {
  for_each_clock(warp, lanes, [&](Lanes sharing, const ClockRef& known) {
    Clock clock = *known;
    take_in(clock, known->observed);
    clock.fenced = publish(warp, sharing, true);
    clock.fenced.join(clock.acquired);
    adopt(warp, sharing, std::make_shared<const Clock>(std::move(clock)));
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
