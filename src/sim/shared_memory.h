// A block's shared memory, and the checks on it.
#pragma once

#include "sim/faults.h"

namespace tw::sim {

/// No access crosses a chunk.
class SharedMemory {
 public:
  SharedMemory(Launch& launch, const Order& order, Faults& faults);
  void start(int64_t position);

  const uint8_t* at(int address) const { return &bytes_[address]; }
  /// Checks a read. If any byte is unset, returns true and gives each an origin, or zero.
  bool read(const Storage& storage, int address, int bytes, Touch touch, const Viewpoint& from, OriginId* origins);
  /// `origins` is null if every byte is set.
  void write(const Storage& storage, int address, int bytes, const void* data, const OriginId* origins, Touch touch,
             const Viewpoint& from);
  /// Checks a use of an mbarrier, which must follow its setting up but races with no other use.
  void use_mbarrier(const Storage& storage, int address, Touch touch, const Viewpoint& from);

 private:
  std::optional<Origin> racing_write(const Storage& storage, int address, const Touch& touch, const Viewpoint& from);
  void explain_marks(const Storage& storage, int address, int bytes, const Party& reader, OriginId* origins);

  Launch& launch_;
  Faults& faults_;
  bool is_checked_;
  int64_t position_ = 0;
  std::vector<uint8_t> bytes_;
  /// For each byte: zero if never written, the id of the storage that it was written as, or an origin's.
  std::vector<uint32_t> marks_;
  Shadow shadow_;
  const Hindsight::SharedReads* overtaken_ = nullptr;  ///< This block's, if an earlier attempt found any.
};

/// Where a byte of a tile with rows of `width` bytes really lies. Zero for no swizzle.
inline int swizzled(int address, int width) { return width == 0 ? address : address ^ (address >> 3 & (width - 16)); }

}  // namespace tw::sim
