// Who makes an access, and to which bytes.
#pragma once

#include <cstring>

#include "sim/horizon.h"
#include "sim/lanes.h"
#include "sim/program.h"

namespace tw::sim {

/// No access of one lane crosses a chunk.
inline constexpr int kChunkBytes = 16;

/// A bit for each of these bytes of their chunk.
inline uint16_t chunk_bytes(int address, int bytes) { return ((1 << bytes) - 1) << address % kChunkBytes; }

/// memcpy, for the sizes of an access.
inline void copy_bytes(void* to, const void* from, int bytes) {
  switch (bytes) {
    case 1: std::memcpy(to, from, 1); break;
    case 2: std::memcpy(to, from, 2); break;
    case 4: std::memcpy(to, from, 4); break;
    case 8: std::memcpy(to, from, 8); break;
    case 16: std::memcpy(to, from, 16); break;
    default: std::memcpy(to, from, bytes);
  }
}

inline bool same_bytes(const void* a, const void* b, int bytes) {
  switch (bytes) {
    case 1: return std::memcmp(a, b, 1) == 0;
    case 2: return std::memcmp(a, b, 2) == 0;
    case 4: return std::memcmp(a, b, 4) == 0;
    case 8: return std::memcmp(a, b, 8) == 0;
    case 16: return std::memcmp(a, b, 16) == 0;
    default: return std::memcmp(a, b, bytes) == 0;
  }
}

/// One of the program's blocks. Where blocks persist or are reordered, it is not the hardware's block that runs it.
struct BlockId {
  uint32_t x : 31;
  bool is_announced : 1;  ///< By Op::BeginBlock. Until then the indices are the hardware's.
  uint16_t y;
  uint16_t z;

  static BlockId at(const BlockIndex& index, bool announced) {
    return {static_cast<uint32_t>(index[0]), announced, static_cast<uint16_t>(index[1]),
            static_cast<uint16_t>(index[2])};
  }
  BlockIndex index() const { return {x, y, z}; }
  bool operator==(const BlockId&) const = default;
};

/// One side of a fault.
struct Party {
  const Instruction* instruction = nullptr;
  int thread = 0;
};

/// An access to one chunk. Lane `l` is thread `thread + l`, and has slot `slot + l`.
struct Touch {
  const Instruction* instruction;
  Time time;
  Lanes lanes;
  uint16_t slot;
  uint16_t thread;
  uint16_t bytes;  ///< A bit for each byte of the chunk.
  bool atomic = false;

  Party party() const { return {instruction, thread + first_of(lanes)}; }
};

}  // namespace tw::sim
