// The private state of a warp: where its lanes are, their registers and their local memory.
#pragma once

#include <memory>
#include <utility>

#include "sim/order.h"
#include "sim/origin.h"

namespace tw::sim {

/// The lanes in which a register is unset, and why.
struct Marks {
  Lanes lanes = 0;
  std::array<OriginId, kLanes> origins;  ///< Meaningful only in `lanes`.

  OriginId at(int lane) const { return has(lanes, lane) ? origins[lane] : 0; }
  void set(int lane, OriginId origin) {
    lanes = origin != 0 ? lanes | only(lane) : lanes & ~only(lane);
    origins[lane] = origin;
  }
};

/// Lanes that are at the same instruction. The one furthest behind runs, so they meet again after a branch.
struct Strand {
  int pc = 0;
  Lanes lanes = 0;
  bool parked = false;  ///< Has had its turn in this round.
};

/// What wgmma requires of one word of local memory.
struct ProductUse {
  Time written_by = 0;  ///< The last product, by number, that has it as its accumulator,
  Time read_by = 0;     ///< or as its first operand.
  const Instruction* product = nullptr;
  uint32_t fences_at_write = 0;
  uint32_t fences_at_access = 0;
  const Instruction* access = nullptr;
};

class Warp {
 public:
  Warp(const Program& program, int position);
  void start(const Program& program, const BlockIndex& block);

  int thread(int lane) const { return index * kLanes + lane; }
  Values* registers() { return values_.data() + constants_; }
  Values& operator[](Reg reg) { return values_[constants_ + reg]; }
  Marks& marks(Reg reg) { return marks_[constants_ + reg]; }
  void set(Reg reg, int lane, uint64_t value, OriginId origin = 0) {
    (*this)[reg][lane] = value;
    marks(reg).set(lane, origin);
  }

  /// The lanes in which any of these bytes of local memory is unset.
  Lanes unset_in(int64_t byte, int bytes) const;
  /// Makes a byte of local memory unset, unless `origin` is zero.
  void mark_byte(int64_t byte, int lane, OriginId origin);
  /// Ends the wait at a barrier or product, if the others have come.
  bool wake();

  /// Of a byte of local memory. A lane that has never written it has no origin yet.
  OriginId& local_origin(int64_t byte, int lane) { return local_origins_[byte * kLanes + lane]; }

  int index;
  Lanes live = 0;
  std::vector<Strand> strands;

  std::vector<Words> local;
  std::vector<Lanes> local_unset;      ///< By byte.
  std::vector<Lanes> local_unwritten;  ///< By byte; within `local_unset`.

  struct Waiting {
    const Instruction* barrier = nullptr;  ///< A barrier or product at which the whole warp has arrived.
    bool passed = false;                   ///< The others have too.
    Lanes in_sync = 0;                     ///< Lanes at any sync_warp,
    Lanes synced = 0;                      ///< and those of them that may go on.
    Lanes let_go = 0;                      ///< Lanes that may pass the line at which a Watcher held them.
  } waiting;

  Groups copies;
  Groups stores;
  Groups stores_written;
  Groups products;
  std::vector<ProductUse> product_uses;  ///< By word; empty in a kernel without wgmma.

  struct Counters {
    Time products_issued = 0;
    Time products_awaited = 0;
    uint32_t product_fences = 0;
    uint32_t fences_at_commit = 0;
    uint32_t grid_syncs = 0;
    uint32_t cluster_arrivals = 0;
    uint32_t cluster_waits = 0;
    int register_budget = 0;
    int idle_laps = 0;  ///< Laps of While loops since any memory changed.
    uint64_t changes_seen = 0;
  } counters;

 private:
  ptrdiff_t constants_;
  std::vector<Values> values_;
  std::vector<Marks> marks_;
  std::unique_ptr<OriginId[]> local_origins_;  ///< Uninitialised, and rarely touched.
};

}  // namespace tw::sim
