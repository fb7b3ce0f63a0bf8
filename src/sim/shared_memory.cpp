#include "sim/shared_memory.h"

#include <algorithm>

#include "ir/number.h"

namespace tw::sim {
namespace {

bool all_are(const uint32_t* marks, int count, uint32_t wanted) {
  uint32_t others = 0;
  if (count == kChunkBytes) {
    for (int i = 0; i < kChunkBytes; ++i) others |= marks[i] ^ wanted;
  } else {
    for (int i = 0; i < count; ++i) others |= marks[i] ^ wanted;
  }
  return others == 0;
}

bool is_tma_load(const Touch& touch) {
  return touch.instruction->op == Op::TmaLoad || touch.instruction->op == Op::TmaMulticast;
}

}  // namespace

SharedMemory::SharedMemory(Launch& launch, const Order& order, Faults& faults)
    : launch_(launch),
      faults_(faults),
      is_checked_(launch.options.checks),
      bytes_(round_up(launch.program.kernel->shared_bytes, kChunkBytes)),
      marks_(bytes_.size()),
      shadow_(order, std::ssize(bytes_)) {}

void SharedMemory::start(int64_t position) {
  position_ = position;
  std::fill(bytes_.begin(), bytes_.end(), 0xff);
  std::fill(marks_.begin(), marks_.end(), 0);
  shadow_.reset();
  const auto found = launch_.hindsight.shared_reads.find(position);
  overtaken_ = found != launch_.hindsight.shared_reads.end() ? &found->second : nullptr;
}

std::optional<Origin> SharedMemory::racing_write(const Storage& storage, int address, const Touch& touch,
                                                 const Viewpoint& from) {
  const Party reader = touch.party();
  const Op op = touch.instruction->op;
  const bool async_proxy = op == Op::Wgmma || op == Op::TmaStore || op == Op::TmaAdd;
  if (const std::optional<Conflict> conflict = shadow_.read(address / kChunkBytes, touch, from, async_proxy)) {
    if (!async_proxy)
      return Origin{Origin::Kind::Race, reader,  &storage,
                    conflict->address,  nullptr, {conflict->other, conflict->in_flight()}};
    faults_.raise_conflict(reader, storage, *conflict);
  }
  if (overtaken_ == nullptr) return std::nullopt;
  const auto found = overtaken_->find({reader.instruction, reader.thread, address / kChunkBytes});
  if (found == overtaken_->end() || !has(touch.bytes, static_cast<int>(found->second.address % kChunkBytes)))
    return std::nullopt;
  return found->second;
}

bool SharedMemory::read(const Storage& storage, int address, int bytes, Touch touch, const Viewpoint& from,
                        OriginId* origins) {
  touch.bytes = chunk_bytes(address, bytes);
  if (is_checked_) {
    if (const std::optional<Origin> race = racing_write(storage, address, touch, from)) {
      std::fill_n(origins, bytes, faults_.remember(*race));
      return true;
    }
  }
  if (all_are(&marks_[address], bytes, storage.id)) return false;
  explain_marks(storage, address, bytes, touch.party(), origins);
  return true;
}

void SharedMemory::explain_marks(const Storage& storage, int address, int bytes, const Party& reader,
                                 OriginId* origins) {
  const uint32_t* marks = &marks_[address];
  for (int i = 0; i < bytes; ++i) {
    if (i > 0 && marks[i] == marks[i - 1]) {
      origins[i] = origins[i - 1];
    } else if (marks[i] == storage.id || marks[i] >= kFirstOrigin) {
      origins[i] = marks[i] == storage.id ? 0 : marks[i];
    } else {
      const Storage* overlay = marks[i] == 0 ? nullptr : &launch_.program.storages[marks[i] - 1];
      origins[i] = faults_.remember(
          {overlay ? Origin::Kind::Overlaid : Origin::Kind::Unwritten, reader, &storage, address + i, overlay});
    }
  }
}

void SharedMemory::write(const Storage& storage, int address, int bytes, const void* data, const OriginId* origins,
                         Touch touch, const Viewpoint& from) {
  uint32_t* const marks = &marks_[address];
  bool changes = false;
  if (origins == nullptr) {
    const bool was_set = all_are(marks, bytes, storage.id);
    changes = !was_set || !same_bytes(&bytes_[address], data, bytes);
    if (!was_set) std::fill_n(marks, bytes, storage.id);
  } else {
    const auto* const values = static_cast<const uint8_t*>(data);
    for (int i = 0; i < bytes; ++i) {
      // One unset value is as good as another.
      changes |= origins[i] != 0 ? marks[i] < kFirstOrigin : marks[i] != storage.id || values[i] != bytes_[address + i];
      marks[i] = origins[i] != 0 ? origins[i] : storage.id;
    }
  }
  copy_bytes(&bytes_[address], data, bytes);
  launch_.changes += changes ? 1 : 0;
  if (!is_checked_) return;
  touch.bytes = chunk_bytes(address, bytes);
  shadow_.write(address / kChunkBytes, touch, from, changes, is_tma_load(touch), [&](const Conflict& conflict) {
    const Instruction& other = *conflict.other.instruction;
    if (conflict.kind != Conflict::Kind::Read || (other.op != Op::Load && other.op != Op::LoadMatrix))
      return faults_.raise_conflict(touch.party(), storage, conflict);
    launch_.require_order();
    const Origin read{Origin::Kind::Race, conflict.other, other.places.back().storage,
                      conflict.address,   nullptr,        {touch.party()}};
    Hindsight& hindsight = launch_.hindsight;
    hindsight.has_grown |= hindsight.shared_reads[position_]
                               .try_emplace({&other, conflict.other.thread, address / kChunkBytes}, read)
                               .second;
  });
}

void SharedMemory::use_mbarrier(const Storage& storage, int address, Touch touch, const Viewpoint& from) {
  if (!is_checked_) return;
  touch.bytes = chunk_bytes(address, 8);
  if (const auto conflict = shadow_.inspect(address / kChunkBytes, touch, from, is_tma_load(touch)))
    faults_.raise_conflict(touch.party(), storage, *conflict);
}

}  // namespace tw::sim
