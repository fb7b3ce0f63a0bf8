// cp.async and TMA. Bytes reach shared memory at once, but count as in flight until a wait says otherwise.
#include <algorithm>
#include <cstring>

#include "sim/arithmetic.h"
#include "sim/block.h"
#include "sim/formats.h"

namespace tw::sim {
namespace {

/// The part of one row of a box that lies inside the tensor. All in bytes.
struct Run {
  int64_t in_box;
  int64_t in_tensor;
  int64_t size;
};

std::vector<Run> runs_of(const BoundMap& bound, const std::vector<int64_t>& corner) {
  const std::vector<int>& box = bound.map->box;
  const int64_t size = bound.strides[0];
  const int64_t first = std::max<int64_t>(corner[0], 0);
  const int64_t last = std::min(corner[0] + box[0], bound.extents[0]);
  std::vector<Run> runs;
  for (int64_t row = 0; row * box[0] * size < bound.box_bytes && first < last; ++row) {
    Run run{(row * box[0] + first - corner[0]) * size, first * size, (last - first) * size};
    bool inside = true;
    int64_t rest = row;
    for (size_t axis = 1; axis < box.size(); rest /= box[axis++]) {
      const int64_t at = corner[axis] + rest % box[axis];
      inside = inside && at >= 0 && at < bound.extents[axis];
      run.in_tensor += inside ? at * bound.strides[axis] : 0;
    }
    if (inside) runs.push_back(run);
  }
  return runs;
}

void add_elements(Type type, uint8_t* to, const uint8_t* from, int64_t bytes) {
  const int size = type.bytes();
  for (int64_t at = 0; at < bytes; at += size) {
    uint64_t sum = 0;
    uint64_t term = 0;
    std::memcpy(&sum, to + at, size);
    std::memcpy(&term, from + at, size);
    sum = combine_atomically(Op::AtomicAdd, type, sum, term);
    std::memcpy(to + at, &sum, size);
  }
}

}  // namespace

BoundMap bind_map(const TensorMap& map, const Storage& tensor, const Arguments& arguments, const Options& options) {
  const auto require = [&](bool holds, std::string_view rule) {
    if (holds) return;
    throw SimulationError("illegal", map.tensor->loc,
                          format("the driver would refuse the tensor map of `{}`: {}", map.tensor->name, rule));
  };
  const size_t rank = map.extents.size();
  require(rank >= 1 && rank <= 5 && map.box.size() == rank && map.byte_strides.size() == rank - 1,
          "it needs 1 to 5 dimensions, each with an extent, a box extent and, but for the first, a stride");
  require(map.type.bits() >= 8 && map.type.bits() <= 64, "its elements must take 1 to 8 bytes");
  require(std::bit_cast<uint64_t>(tensor.data) % 16 == 0, "the tensor must start on 16 bytes");
  BoundMap bound{.map = &map, .tensor = &tensor, .strides = {map.type.bytes()}, .box_bytes = map.type.bytes()};
  for (size_t axis = 0; axis < rank; ++axis) {
    const int64_t extent = bound.extents.emplace_back(launch_value(map.extents[axis], arguments, options));
    require(extent >= 1 && extent <= int64_t{1} << 32, format("an extent of {} is not from 1 to 2^32", extent));
    require(map.box[axis] >= 1 && map.box[axis] <= 256,
            format("a box extent of {} is not from 1 to 256", map.box[axis]));
    bound.box_bytes *= map.box[axis];
    if (axis == 0) continue;
    const int64_t stride = bound.strides.emplace_back(launch_value(map.byte_strides[axis - 1], arguments, options));
    require(stride >= 0 && stride % 16 == 0 && stride < int64_t{1} << 40,
            format("a stride of {} bytes is no multiple of 16 below 2^40", stride));
  }
  const int row = map.box[0] * map.type.bytes();
  const int width = map.swizzle_bytes;
  require(width == 0 || width == 32 || width == 64 || width == 128, format("there is no swizzle of {} bytes", width));
  require(row % 16 == 0, format("a box row of {} bytes is no multiple of 16", row));
  require(width == 0 || row <= width, format("a box row of {} bytes is wider than its swizzle of {}", row, width));
  return bound;
}

void Block::copy_async(Warp& warp, const Instruction& in, Lanes lanes) {
  static constexpr std::array<uint8_t, kVectorBytes> kZeros = {};
  const int bytes = in.literal(2);
  if (bytes != 4 && bytes != 8 && bytes != 16) {
    throw fault("illegal", {&in, warp.thread(first_of(lanes))},
                format("copies {} bytes by cp.async, not 4, 8 or 16", bytes));
  }
  require_set(warp, in, in.operands[1], lanes, "decides a copy");
  const Lanes valid = lanes & nonzero(warp[in.operands[1]]);
  require_set(warp, in, in.places[0].index, lanes, "forms an address");
  require_set(warp, in, in.places[1].index, valid, "forms an address");
  const int bits = 8 * bytes;
  for (const int lane : each(lanes)) {
    const uint8_t* source = has(valid, lane) ? global_address(warp, in, in.places[1], lane, bits) : kZeros.data();
    write_shared(*in.places[0].storage, shared_address(warp, in, in.places[0], lane, bits, bytes), bytes, source,
                 nullptr, touch_by(warp, in, lane, Stream::Copies));
  }
}

void Block::await_copies(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    order_.complete(Stream::Copies, warp.thread(lane), warp.copies.wait(lane, in.literal(0)));
  }
}

void Block::copy_bulk(Warp& warp, const Instruction& in, int lane) {
  const bool multicasts = in.op == Op::TmaMulticast, loads = multicasts || in.op == Op::TmaLoad;
  TW_CHECK(in.map && in.operands.size() == in.map->extents.size() + (multicasts ? 1 : 0));
  const BoundMap& bound = *in.map;
  const Storage& tile = *in.places[0].storage;
  const Party issuer{&in, warp.thread(lane)};
  const std::string& tensor_name = bound.map->tensor->name;
  std::vector<int64_t> corner;
  require_set(warp, in, in.places[0].index, only(lane), "forms an address");
  for (const Reg operand : std::span(in.operands).first(bound.extents.size())) {
    require_set(warp, in, operand, only(lane), "forms an address");
    corner.push_back(static_cast<int32_t>(warp[operand][lane]));
    if (corner.back() < 0 && !loads) {
      throw fault("illegal", issuer, format("starts a TMA store to `{}` at coordinate {}", tensor_name, corner.back()));
    }
  }
  if (corner[0] * bound.strides[0] % 16 != 0) {
    throw fault(
        "misaligned", issuer,
        format("starts a TMA copy at column {} of `{}`, which is no multiple of 16 bytes", corner[0], tensor_name));
  }
  const int start = shared_address(warp, in, in.places[0], lane, 8 * bound.box_bytes, 128);
  const auto address_of = [&](int64_t offset) {
    const int address = swizzled(start + static_cast<int>(offset), bound.map->swizzle_bytes);
    if (address + kChunkBytes > tile.offset + tile.bytes) {
      throw fault("overrun", issuer, format("makes a TMA copy whose swizzle leads outside `{}`", tile.buffer->name));
    }
    return address;
  };
  const std::vector<Run> runs = runs_of(bound, corner);
  for (const Run& run : runs) {
    const uint64_t first = std::bit_cast<uint64_t>(bound.tensor->data) + run.in_tensor;
    if (bound.tensor->is_bare ? launch_.is_mapped(first) && launch_.is_mapped(first + run.size - 1)
                              : run.in_tensor + run.size <= bound.tensor->bytes) {
      continue;
    }
    throw fault("overrun", issuer, format("makes a TMA copy whose map reaches past the end of `{}`", tensor_name));
  }
  std::vector<uint8_t> box(bound.box_bytes);

  const auto deliver = [&](Block& host) {
    Mbarrier& barrier = host.mbarrier(warp, in, lane);
    const Touch touch{&in, ++barrier.loads, 1, static_cast<uint16_t>(barrier.slot),
                      static_cast<uint16_t>(issuer.thread)};
    for (int64_t at = 0; at < bound.box_bytes; at += kChunkBytes) {
      host.write_shared(tile, address_of(at), kChunkBytes, &box[at], nullptr, touch);
    }
    advance(barrier.gathering, barrier.slot, barrier.loads);
    barrier.bytes -= bound.box_bytes;
    host.settle(barrier);
  };
  if (loads) {
    for (const Run& run : runs) std::memcpy(&box[run.in_box], bound.tensor->data + run.in_tensor, run.size);
    if (!multicasts) return deliver(*this);
    require_set(warp, in, in.places[1].index, only(lane), "forms an address");
    for (const int rank : each(in.literal(in.call->args.size() - 1))) visit(warp, in, only(lane), rank, deliver);
    return;
  }

  // What falls outside the tensor is dropped, whatever it holds, but only in whole chunks.
  if (std::any_of(runs.begin(), runs.end(), [](const Run& run) { return run.size % kChunkBytes != 0; })) {
    throw fault("overrun", issuer,
                format("makes a TMA store that writes past a row of `{}`, up to the next 16 bytes", tensor_name));
  }
  const Touch touch = touch_by(warp, in, lane, Stream::Stores);
  for (const Run& run : runs) {
    for (int64_t at = run.in_box; at < run.in_box + run.size; at += kChunkBytes) {
      const int bytes = static_cast<int>(std::min<int64_t>(kChunkBytes, run.in_box + run.size - at));
      std::array<OriginId, kChunkBytes> origins;
      if (read_shared(tile, address_of(at), bytes, touch, order_.viewpoint(issuer.thread), origins.data())) {
        raise_unset(first_origin(origins.data(), bytes), issuer, format("is stored to `{}`", tensor_name));
      }
      std::memcpy(&box[at], &shared_[address_of(at)], bytes);
    }
  }
  if (!rehearsing_) bulk_stores_.push_back({issuer, touch.time, std::move(corner), std::move(box)});
}

void Block::await_stores(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    const Time time = warp.stores.wait(lane, in.literal(0));
    order_.complete(Stream::Stores, warp.thread(lane), time);
    const auto is_done = [&](const BulkStore& store) {
      return store.issuer.thread == warp.thread(lane) && store.time <= time;
    };
    for (const BulkStore& store : bulk_stores_) {
      if (is_done(store)) land(store);
    }
    std::erase_if(bulk_stores_, is_done);
  }
}

void Block::land(const BulkStore& store) {
  const Instruction& in = *store.issuer.instruction;
  for (const Run& run : runs_of(*in.map, store.corner)) {
    uint8_t* const target = in.map->tensor->data + run.in_tensor;
    if (in.op == Op::TmaAdd) {
      add_elements(in.map->map->type, target, &store.box[run.in_box], run.size);
    } else {
      std::memcpy(target, &store.box[run.in_box], run.size);
    }
  }
  ++launch_.changes;
}

}  // namespace tw::sim
