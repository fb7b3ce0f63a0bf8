// Who last wrote each byte of shared memory, and who has read it since.
#pragma once

#include <optional>

#include "ir/visit.h"
#include "sim/order.h"
#include "sim/party.h"

namespace tw::sim {

/// An earlier access that the present one is not ordered after.
struct Conflict {
  enum class Kind : uint8_t {
    Write,
    Read,
    Unfenced,  ///< Ordered, but by no proxy fence.
  };
  Kind kind;
  Party other;
  int address;
  bool awaited;  ///< The other thread itself knows its access to be complete.

  bool in_flight() const {
    const Op op = other.instruction->op;
    return !awaited && (op == Op::CpAsync || op == Op::Wgmma || op == Op::TmaLoad || op == Op::TmaMulticast ||
                        op == Op::TmaStore || op == Op::TmaAdd);
  }
};

class Shadow {
 public:
  Shadow(const Order& order, int64_t bytes);
  void reset() { ++generation_; }

  /// `async_proxy`: the reader is TMA or wgmma.
  std::optional<Conflict> read(int chunk, const Touch& touch, const Viewpoint& from, bool async_proxy);
  /// `read`, without recording it.
  std::optional<Conflict> inspect(int chunk, const Touch& touch, const Viewpoint& from, bool async_proxy);
  /// A write that `changes` nothing conflicts with nothing.
  void write(int chunk, const Touch& touch, const Viewpoint& from, bool changes, bool async_proxy,
             Callback<void(const Conflict&)> report);

 private:
  struct History {
    std::vector<Touch> writes;  ///< Several for one byte only if they are atomic or wrote the same value.
    std::vector<Touch> reads;
    uint64_t generation = 0;
  };

  History& history(int chunk);
  /// The lanes of `touch` that are known to be complete, if it had `slot`.
  Lanes known(const Touch& touch, int slot, const Viewpoint& from) const;
  Conflict conflict(Conflict::Kind kind, int chunk, const Touch& other, int lane, uint16_t bytes) const;
  std::optional<Conflict> unseen_write(int chunk, const Touch& touch, const Viewpoint& from, bool fenced);

  const Order& order_;
  std::vector<History> chunks_;
  uint64_t generation_ = 0;
};

}  // namespace tw::sim
