// Loads, stores and atomics, in global, shared and local memory.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "sim/arithmetic.h"
#include "sim/block.h"
#include "sim/formats.h"

namespace tw::sim {
namespace {

/// What one instruction moves: up to 16 bytes for each lane.
using Packet = std::array<Words, kVectorBytes / 4>;
using LaneBytes = std::array<uint8_t, kVectorBytes>;
using ByteOrigins = std::array<OriginId, kVectorBytes>;

/// memcpy, for the sizes of an access.
void copy_bytes(void* to, const void* from, int bytes) {
  switch (bytes) {
    case 1: std::memcpy(to, from, 1); break;
    case 2: std::memcpy(to, from, 2); break;
    case 4: std::memcpy(to, from, 4); break;
    case 8: std::memcpy(to, from, 8); break;
    default: std::memcpy(to, from, bytes);
  }
}

void put(Packet& packet, int lane, const LaneBytes& bytes) {
  for (size_t word = 0; word < packet.size(); ++word) std::memcpy(&packet[word][lane], &bytes[4 * word], 4);
}

LaneBytes take(const Packet& packet, int lane) {
  LaneBytes bytes;
  for (size_t word = 0; word < packet.size(); ++word) std::memcpy(&bytes[4 * word], &packet[word][lane], 4);
  return bytes;
}

uint16_t chunk_bytes(int address, int bytes) { return ((1 << bytes) - 1) << address % kChunkBytes; }

/// Where a lone 4-bit element lies within its byte.
int nibble_shift(Warp& warp, const Place& place, int lane) { return static_cast<int>(warp[place.index][lane] % 2 * 4); }

const char* verb_for(const Instruction& in) {
  if (in.code == Instruction::Code::Load) return "reads";
  return in.code == Instruction::Code::Store ? "writes" : "accesses";
}

}  // namespace

bool Launch::is_mapped(uint64_t address) {
  static const auto page_size = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  const uint64_t page = address / page_size * page_size;
  if (mapped_pages.contains(page)) return true;
  return msync(std::bit_cast<void*>(page), page_size, MS_ASYNC) == 0 && mapped_pages.insert(page).second;
}

/// The offset of an access of `bits` in its storage, in bytes.
int64_t Block::locate(Warp& warp, const Instruction& in, const Place& place, int lane, int64_t bits,
                      int64_t alignment) {
  const Storage& storage = *place.storage;
  const auto index = static_cast<int64_t>(warp[place.index][lane]);
  const int64_t bit = std::clamp(index, -(int64_t{1} << 52), int64_t{1} << 52) * place.element_bits;
  const uint64_t base =
      place.pointer ? warp[*place.pointer][lane] : std::bit_cast<uint64_t>(storage.data) + storage.offset;
  const bool inside = place.pointer || (bit >= 0 && bit + bits <= 8 * storage.bytes);
  const bool aligned = ((base + (bit >> 3)) & (alignment - 1)) == 0 && (bit % 8 == 0 || bits < 8);
  if (inside && aligned) [[likely]] {
    return bit >> 3;
  }
  const Party party{&in, warp.thread(lane)};
  if (inside) {
    throw fault("misaligned", party,
                format("{} `{}` at element {}, which is not aligned to the {} bytes that the access needs",
                       verb_for(in), place.buffer->name, index, alignment));
  }
  const int64_t count = std::max<int64_t>(bits / place.element_bits, 1);
  throw fault("overrun", party,
              format("{} {} of `{}`, which has {}", verb_for(in),
                     count == 1 ? format("element {}", index) : format("elements {} to {}", index, index + count - 1),
                     place.buffer->name, 8 * storage.bytes / place.element_bits));
}

uint8_t* Block::global_address(Warp& warp, const Instruction& in, const Place& place, int lane, int64_t bits) {
  const int64_t offset = locate(warp, in, place, lane, bits, (bits + 7) / 8);
  if (!place.pointer) return place.storage->data + offset;
  // The pointer may have come from a table, and name a tensor that is no argument.
  require_set(warp, in, *place.pointer, only(lane), "forms an address");
  const uint64_t address = warp[*place.pointer][lane] + offset;
  if (!launch_.is_mapped(address)) {
    throw fault("overrun", {&in, warp.thread(lane)},
                format("{} element {} of `{}`, whose pointer leads to no memory", verb_for(in),
                       static_cast<int64_t>(warp[place.index][lane]), place.buffer->name));
  }
  return std::bit_cast<uint8_t*>(address);
}

int Block::shared_address(Warp& warp, const Instruction& in, const Place& place, int lane, int64_t bits,
                          int alignment) {
  TW_CHECK(place.space == Space::Shared);
  return static_cast<int>(place.storage->offset + locate(warp, in, place, lane, bits, alignment));
}

/// Of registers that a matrix instruction names, which are the same ones in every lane.
int64_t Block::local_address(Warp& warp, const Instruction& in, const Place& place, int bytes) {
  TW_CHECK(place.space == Space::Local);
  uniform(warp, in, place.index, kAllLanes);
  return place.storage->offset + locate(warp, in, place, 0, int64_t{8} * bytes, 4);
}

Touch Block::touch_by(Warp& warp, const Instruction& in, int lane, Stream stream) const {
  return {.instruction = &in,
          .time = order_.now(warp.index),
          .lanes = only(lane),
          .slot = static_cast<uint16_t>(order_.slot(stream, warp.thread(0))),
          .thread = static_cast<uint16_t>(warp.thread(0))};
}

/// Checks a read within one chunk. If any byte is unset, returns true and gives each an origin, or zero.
bool Block::read_shared(const Storage& storage, int address, int bytes, Touch touch, const Viewpoint& from,
                        OriginId* origins) {
  const Party reader{touch.instruction, touch.thread + first_of(touch.lanes)};
  const Op op = touch.instruction->op;
  std::optional<Origin> racing;
  touch.bytes = chunk_bytes(address, bytes);
  if (tracking_) {
    const bool async_proxy = op == Op::Wgmma || op == Op::TmaStore || op == Op::TmaAdd;
    if (const std::optional<Conflict> conflict = shadow_.read(address / kChunkBytes, touch, from, async_proxy)) {
      if (async_proxy) {
        raise_conflict(reader, storage, *conflict);
      } else {
        racing = {Origin::Kind::Race,   reader, &storage, conflict->address, nullptr, conflict->other,
                  conflict->in_flight()};
      }
    }
  } else if (rehearsing_) {
    const auto suspect = rehearsing_->find({reader.instruction, reader.thread, address / kChunkBytes});
    if (suspect != rehearsing_->end() && suspect->second.address >= address &&
        suspect->second.address < address + bytes) {
      racing = suspect->second;
      rehearsed_.insert(&suspect->second);
    }
  }
  if (racing) {
    std::fill_n(origins, bytes, remember(*racing));
    return true;
  }
  const uint32_t* marks = &shared_marks_[address];
  uint32_t foreign = 0;
  for (int i = 0; i < bytes; ++i) foreign |= marks[i] ^ storage.id;
  if (foreign == 0) return false;
  for (int i = 0; i < bytes; ++i) {
    if (i > 0 && marks[i] == marks[i - 1]) {
      origins[i] = origins[i - 1];
    } else if (marks[i] == storage.id || marks[i] >= kFirstOrigin) {
      origins[i] = marks[i] == storage.id ? 0 : marks[i];
    } else {
      const Storage* overlay = marks[i] == 0 ? nullptr : &program_.storages[marks[i] - 1];
      origins[i] = remember(
          {overlay ? Origin::Kind::Overlaid : Origin::Kind::Unwritten, reader, &storage, address + i, overlay});
    }
  }
  return true;
}

/// Within one chunk. `origins` is null if every byte is set.
void Block::write_shared(const Storage& storage, int address, int bytes, const void* data, const OriginId* origins,
                         Touch touch) {
  const Party writer{touch.instruction, touch.thread + first_of(touch.lanes)};
  uint32_t* const marks = &shared_marks_[address];
  const auto* const values = static_cast<const uint8_t*>(data);
  bool changes = false;
  for (int i = 0; i < bytes && !changes; ++i) {
    // One unset value is as good as another.
    const bool is_unset = origins && origins[i] != 0;
    changes = is_unset ? marks[i] < kFirstOrigin : marks[i] != storage.id || values[i] != shared_[address + i];
  }
  for (int i = 0; i < bytes; ++i) marks[i] = origins && origins[i] != 0 ? origins[i] : storage.id;
  copy_bytes(&shared_[address], data, bytes);
  launch_.changes += changes ? 1 : 0;
  if (!tracking_) return;
  touch.bytes = chunk_bytes(address, bytes);
  const bool async_proxy = touch.instruction->op == Op::TmaLoad || touch.instruction->op == Op::TmaMulticast;
  shadow_.write(
      address / kChunkBytes, touch, viewpoint_of(writer.thread), changes, async_proxy, [&](const Conflict& conflict) {
        const Instruction& other = *conflict.other.instruction;
        if (conflict.kind != Conflict::Kind::Read || (other.op != Op::Load && other.op != Op::LoadMatrix)) {
          raise_conflict(writer, storage, conflict);
          return;
        }
        suspects_.try_emplace(
            {&other, conflict.other.thread, address / kChunkBytes},
            Origin{Origin::Kind::Race, conflict.other, other.places.back().storage, conflict.address, nullptr, writer});
      });
}

/// As read_shared.
bool Block::read_spilled_marks(const uint8_t* first, int bytes, OriginId* origins) const {
  if (spilled_marks_.empty()) return false;
  for (int i = 0; i < bytes; ++i) {
    const auto mark = spilled_marks_.find(first + i);
    origins[i] = mark != spilled_marks_.end() ? mark->second : 0;
  }
  return true;
}

/// `origins` is null if every byte is set.
void Block::write_spilled_marks(const uint8_t* first, int bytes, const OriginId* origins) {
  for (int i = 0; i < bytes; ++i) {
    spilled_marks_.erase(first + i);
    if (origins != nullptr && origins[i] != 0) spilled_marks_[first + i] = origins[i];
  }
}

OriginId Block::local_origin(Warp& warp, const Instruction& in, const Storage& storage, int64_t byte, int bytes,
                             int lane) {
  for (const int64_t end = byte + bytes; byte < end; ++byte) {
    if (has(warp.local_unwritten[byte], lane)) {
      return remember({Origin::Kind::Unwritten, {&in, warp.thread(lane)}, &storage, byte});
    }
    if (has(warp.local_unset[byte], lane)) return warp.local_origin(byte, lane);
  }
  return 0;
}

/// Records that `lanes` have written these bytes with a value that has `marks`, or none.
void Block::mark_local(Warp& warp, int64_t byte, int bytes, Lanes lanes, const Marks* marks) {
  const Lanes unset = marks ? marks->lanes & lanes : 0;
  for (const int64_t end = byte + bytes; byte < end; ++byte) {
    warp.local_unwritten[byte] &= ~lanes;
    warp.local_unset[byte] = (warp.local_unset[byte] & ~lanes) | unset;
    for (const int lane : each(unset)) warp.local_origin(byte, lane) = marks->origins[lane];
  }
}

/// Holds an ordinary access to local memory to the rules of wgmma.
void Block::use_local(Warp& warp, const Instruction& in, const Storage& storage, int64_t byte, int bytes,
                      Access access) {
  if (warp.product_uses.empty()) return;
  for (int64_t word = byte / 4; word * 4 < byte + bytes; ++word) {
    ProductUse& use = warp.product_uses[word];
    if (std::max(use.written_by, writes(access) ? use.read_by : 0) > warp.counters.products_awaited &&
        launch_.options.checks) {
      throw race({&in, warp.thread(0)}, storage, std::max(byte, word * 4), {use.product, warp.thread(0)}, true);
    }
    use.access = &in;
    use.fences_at_access = warp.counters.product_fences;
    if (writes(access)) use.fences_at_write = warp.counters.product_fences;
  }
}

void Block::access_local(Warp& warp, const Instruction& in, Lanes lanes) {
  const Place& place = in.places[0];
  const Storage& storage = *place.storage;
  const bool loads = in.code == Instruction::Code::Load;
  const int bits = in.type.element_bits();
  const int size = (bits + 7) / 8;
  const int bytes = (bits * in.type.lanes + 7) / 8;
  while (lanes != 0) {
    const int leader = first_of(lanes);
    const Lanes alike = place.index < 0 ? lanes : lanes & matching(warp[place.index], warp[place.index][leader]);
    lanes &= ~alike;
    const int64_t byte = storage.offset + locate(warp, in, place, leader, int64_t{bits} * in.type.lanes, bytes);
    const int bit = static_cast<int>(byte % 4 * 8) + (bits * in.type.lanes < 8 ? nibble_shift(warp, place, leader) : 0);
    use_local(warp, in, storage, byte, bytes, loads ? Access::Read : Access::Write);
    if (loads) {
      unpack(&warp.local[byte / 4], bit, in.type, &warp[in.result], alike);
    } else if (pack(&warp.local[byte / 4], bit, in, warp.registers(), alike)) {
      ++launch_.changes;
    }
    for (int element = 0; element < in.type.lanes; ++element) {
      const int64_t first = byte + element * bits / 8;
      if (!loads) {
        // Marks are by the byte: that of a 4-bit element would spread to its neighbour.
        mark_local(warp, first, size, alike, bits < 8 ? nullptr : &warp.marks(in.operands[element]));
        continue;
      }
      Marks& marks = warp.marks(in.result + element);
      marks.lanes &= ~alike;
      for (const int lane : each(warp.unset_in(first, size) & alike))
        marks.set(lane, local_origin(warp, in, storage, first, size, lane));
    }
  }
}

void Block::load(Warp& warp, const Instruction& in, Lanes lanes) {
  const Place& place = in.places[0];
  require_set(warp, in, place.index, lanes, "forms an address");
  if (place.space == Space::Local) return access_local(warp, in, lanes);
  const int bits = in.type.bits();
  const int bytes = (bits + 7) / 8;
  for (int element = 0; element < in.type.lanes; ++element) warp.marks(in.result + element).lanes &= ~lanes;
  Packet packet = {};
  for (const int lane : each(lanes)) {
    LaneBytes data = {};
    ByteOrigins origins;
    bool is_marked = false;
    if (place.space == Space::Global) {
      const uint8_t* const source = global_address(warp, in, place, lane, bits);
      copy_bytes(data.data(), source, bytes);
      is_marked = place.storage->is_spill && read_spilled_marks(source, bytes, origins.data());
    } else {
      const int address = shared_address(warp, in, place, lane, bits, bytes);
      copy_bytes(data.data(), &shared_[address], bytes);
      is_marked = read_shared(*place.storage, address, bytes, touch_by(warp, in, lane, Stream::Accesses),
                              order_.viewpoint(warp.thread(lane)), origins.data());
    }
    for (int element = 0; is_marked && element < in.type.lanes; ++element) {
      const OriginId* first = &origins[element * bytes / in.type.lanes];
      warp.marks(in.result + element).set(lane, first_origin(first, in.type.element().bytes()));
    }
    if (bits < 8) data[0] >>= nibble_shift(warp, place, lane);
    put(packet, lane, data);
  }
  unpack(packet.data(), 0, in.type, &warp[in.result], lanes);
}

void Block::store(Warp& warp, const Instruction& in, Lanes lanes) {
  const Place& place = in.places[0];
  require_set(warp, in, place.index, lanes, "forms an address");
  if (place.space == Space::Local) return access_local(warp, in, lanes);
  const int bits = in.type.bits();
  const int bytes = (bits + 7) / 8;
  Packet packet = {};
  pack(packet.data(), 0, in, warp.registers(), lanes);
  Lanes unset = 0;
  for (const Reg operand : in.operands) unset |= warp.marks(operand).lanes;
  for (const int lane : each(lanes)) {
    const bool is_global = place.space == Space::Global;
    const int address = is_global ? 0 : shared_address(warp, in, place, lane, bits, bytes);
    uint8_t* const target = is_global ? global_address(warp, in, place, lane, bits) : &shared_[address];
    LaneBytes data = take(packet, lane);
    if (bits < 8) {
      const int shift = nibble_shift(warp, place, lane);
      data[0] = (*target & ~(0xf << shift)) | data[0] << shift;
    }
    ByteOrigins origins;
    for (int i = 0; i < bytes && has(unset, lane); ++i)
      origins[i] = warp.marks(in.operands[i * in.type.lanes / bytes]).at(lane);
    if (!is_global) {
      write_shared(*place.storage, address, bytes, data.data(), has(unset, lane) ? origins.data() : nullptr,
                   touch_by(warp, in, lane, Stream::Accesses));
      continue;
    }
    if (place.storage->is_spill) {
      write_spilled_marks(target, bytes, has(unset, lane) ? origins.data() : nullptr);
    } else if (const OriginId origin = has(unset, lane) ? first_origin(origins.data(), bytes) : 0) {
      raise_unset(origin, {&in, warp.thread(lane)}, format("is stored to `{}`", place.buffer->name));
    }
    if ((rehearsing_ && !place.storage->is_spill) || std::memcmp(target, data.data(), bytes) == 0) continue;
    copy_bytes(target, data.data(), bytes);
    ++launch_.changes;
  }
}

void Block::atomic(Warp& warp, const Instruction& in, Lanes lanes) {
  const Place& place = in.places[0];
  const Type type = in.op == Op::AtomicLoad ? in.type : in.call->args[1]->type;
  const int size = type.element().bytes();
  const auto order = static_cast<MemoryOrder>(in.literal(in.call->args.size() - 1));
  const bool acquires = order != MemoryOrder::Relaxed && order != MemoryOrder::Release && in.op != Op::AtomicStore;
  const bool releases = order != MemoryOrder::Relaxed && order != MemoryOrder::Acquire && in.op != Op::AtomicLoad;
  TW_CHECK(place.space != Space::Local && type.element_bits() >= 8);
  require_set(warp, in, place.index, lanes, "forms an address");
  for (const Reg operand : in.operands) require_set(warp, in, operand, lanes, "reaches an atomic operation");
  for (const int lane : each(lanes)) {
    const bool is_global = place.space == Space::Global;
    const int address = is_global ? 0 : shared_address(warp, in, place, lane, type.bits(), type.bytes());
    uint8_t* const target = is_global ? global_address(warp, in, place, lane, type.bits()) : &shared_[address];
    if (tracking_ && acquires && released_.contains(target)) order_.acquire(warp.index, only(lane), released_[target]);
    for (int element = 0, offset = 0; element < type.lanes; ++element, offset += size) {
      uint64_t old = 0;
      std::memcpy(&old, target + offset, size);
      old = Width(type)(old);
      const uint64_t next = combine_atomically(in.op, type.element(), old, warp[in.operands[element]][lane]);
      if (!is_global) {
        Touch touch = touch_by(warp, in, lane, Stream::Accesses);
        touch.atomic = true;
        ByteOrigins origins;
        if (in.op != Op::AtomicStore && read_shared(*place.storage, address + offset, size, touch,
                                                    order_.viewpoint(warp.thread(lane)), origins.data())) {
          raise_unset(first_origin(origins.data(), size), {&in, warp.thread(lane)}, "reaches an atomic operation");
        }
        if (in.op != Op::AtomicLoad) write_shared(*place.storage, address + offset, size, &next, nullptr, touch);
      } else if (next != old && (!rehearsing_ || place.storage->is_spill)) {
        std::memcpy(target + offset, &next, size);
        ++launch_.changes;
      }
      if (element < in.type.lanes) warp.set(in.result + element, lane, old);
    }
    if (tracking_ && releases) {
      ClockRef& released = released_[target];
      Clock clock = released ? *released : Clock{};
      order_.release(warp.index, only(lane), clock);
      released = std::make_shared<const Clock>(std::move(clock));
    }
  }
}

void Block::take_address(Warp& warp, const Instruction& in, Lanes lanes) {
  const Place& place = in.places[0];
  for (const int lane : each(lanes)) {
    const uint64_t base = place.pointer ? warp[*place.pointer][lane]
                                        : std::bit_cast<uint64_t>(place.storage->data) + place.storage->offset;
    const int64_t offset = static_cast<int64_t>(warp[place.index][lane] * place.element_bits) >> 3;
    warp.set(in.result, lane, base + offset, warp.marks(place.index).at(lane));
  }
}

}  // namespace tw::sim
