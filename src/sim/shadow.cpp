#include "sim/shadow.h"

#include <algorithm>
#include <bit>

namespace tw::sim {
namespace {

bool is_spent(const Touch& touch) { return touch.lanes == 0 || touch.bytes == 0; }

/// Drops each lane's accesses to the same bytes, but for its last.
void compact(std::vector<Touch>& touches) {
  const auto key = [](const Touch& touch) { return touch.slot << 16 | touch.bytes; };
  std::sort(touches.begin(), touches.end(),
            [&](const Touch& a, const Touch& b) { return key(a) != key(b) ? key(a) < key(b) : a.time > b.time; });
  Lanes seen = 0;
  for (size_t i = 0; i < touches.size(); ++i) {
    if (i > 0 && key(touches[i]) != key(touches[i - 1])) seen = 0;
    touches[i].lanes &= ~seen;
    seen |= touches[i].lanes;
  }
  std::erase_if(touches, is_spent);
}

void record(std::vector<Touch>& touches, const Touch& touch) {
  constexpr size_t kRecent = 4;
  constexpr size_t kWorthCompacting = 16;
  for (size_t i = touches.size() - std::min(touches.size(), kRecent); i < touches.size(); ++i) {
    Touch& earlier = touches[i];
    if (earlier.slot == touch.slot && earlier.time == touch.time && earlier.bytes == touch.bytes &&
        earlier.instruction == touch.instruction) {
      earlier.lanes |= touch.lanes;
      return;
    }
  }
  if (touches.size() >= kWorthCompacting && touches.size() == touches.capacity()) {
    compact(touches);
    touches.reserve(2 * touches.size());
  }
  touches.push_back(touch);
}

}  // namespace

Shadow::Shadow(const Order& order, int64_t bytes) : order_(order), chunks_((bytes + kChunkBytes - 1) / kChunkBytes) {}

Shadow::History& Shadow::history(int chunk) {
  History& history = chunks_[chunk];
  if (history.generation != generation_) {
    history.writes.clear();
    history.reads.clear();
    history.generation = generation_;
  }
  return history;
}

Lanes Shadow::known(const Touch& touch, int slot, const Viewpoint& from) const {
  Lanes lanes = 0;
  for (const int lane : each(touch.lanes)) {
    if (order_.knows(from, slot + lane, touch.thread + lane, touch.time)) lanes |= only(lane);
  }
  return lanes;
}

Conflict Shadow::conflict(Conflict::Kind kind, int chunk, const Touch& other, int lane, uint16_t bytes) const {
  return {kind,
          {other.instruction, other.thread + lane},
          chunk * kChunkBytes + std::countr_zero(bytes),
          order_.owner_knows(other.slot + lane, other.time)};
}

std::optional<Conflict> Shadow::unseen_write(int chunk, const Touch& touch, const Viewpoint& from, bool fenced) {
  const Conflict::Kind kind = fenced ? Conflict::Kind::Unfenced : Conflict::Kind::Write;
  const std::vector<Touch>& writes = history(chunk).writes;
  // Of plain writes, which all left the same value, it is enough to have seen one. Atomic ones each count.
  uint16_t written = 0;
  uint16_t seen = 0;
  for (const Touch& write : writes) {
    const uint16_t overlap = write.bytes & touch.bytes;
    if (write.atomic ? touch.atomic || overlap == 0 : (overlap & ~seen) == 0) continue;
    const Lanes lanes = known(write, fenced ? order_.fenced(write.slot) : write.slot, from);
    if (write.atomic && lanes != write.lanes)
      return conflict(kind, chunk, write, first_of(write.lanes & ~lanes), overlap);
    if (write.atomic) continue;
    written |= overlap;
    if (lanes != 0) seen |= overlap;
  }
  if (written == seen) return std::nullopt;
  for (const Touch& write : writes) {
    const uint16_t missed = write.bytes & written & ~seen;
    if (missed != 0 && !write.atomic) return conflict(kind, chunk, write, first_of(write.lanes), missed);
  }
  TW_UNREACHABLE();
}

std::optional<Conflict> Shadow::read(int chunk, const Touch& touch, const Viewpoint& from, bool async_proxy) {
  record(history(chunk).reads, touch);
  return inspect(chunk, touch, from, async_proxy);
}

std::optional<Conflict> Shadow::inspect(int chunk, const Touch& touch, const Viewpoint& from, bool async_proxy) {
  const std::optional<Conflict> unseen = unseen_write(chunk, touch, from, async_proxy);
  if (!unseen || !async_proxy) return unseen;
  const std::optional<Conflict> unordered = unseen_write(chunk, touch, from, false);
  return unordered ? unordered : unseen;
}

void Shadow::write(int chunk, const Touch& touch, const Viewpoint& from, bool changes, bool async_proxy,
                   Callback<void(const Conflict&)> report) {
  History& past = history(chunk);
  const auto supersede = [&](std::vector<Touch>& touches, Conflict::Kind kind) {
    for (Touch& earlier : touches) {
      const uint16_t overlap = earlier.bytes & touch.bytes;
      if (overlap == 0 || (earlier.atomic && touch.atomic)) continue;
      const Lanes unknown = earlier.lanes & ~known(earlier, earlier.slot, from);
      for (const int lane : each(changes ? unknown : 0)) report(conflict(kind, chunk, earlier, lane, overlap));
      if (changes && async_proxy) {
        for (const int lane : each(earlier.lanes & ~unknown & ~known(earlier, order_.fenced(earlier.slot), from)))
          report(conflict(Conflict::Kind::Unfenced, chunk, earlier, lane, overlap));
      }
      // Other atomics are not checked against this one, so they must still meet what it follows.
      if (!touch.atomic && (changes || unknown == 0)) earlier.bytes &= ~overlap;
    }
    std::erase_if(touches, is_spent);
  };
  if (touch.atomic) {
    if (const std::optional<Conflict> unseen = unseen_write(chunk, touch, from, false)) report(*unseen);
  } else {
    supersede(past.writes, Conflict::Kind::Write);
  }
  if (changes) supersede(past.reads, Conflict::Kind::Read);
  record(past.writes, touch);
}

}  // namespace tw::sim
