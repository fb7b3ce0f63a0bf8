// One resident block. Its handlers are spread over several files, by the part of the machine that they model.
#pragma once

#include <map>
#include <set>
#include <tuple>
#include <unordered_map>

#include "sim/shadow.h"
#include "sim/warp.h"

namespace tw::sim {

class Cluster;
struct Operand;

/// What the blocks of one launch have in common.
struct Launch {
  const Program& program;
  const Options& options;
  uint64_t changes = 0;       ///< Counts changes to any memory. While it stands still, a spinning warp spins on.
  int64_t grid_arrivals = 0;  ///< Blocks that have reached a sync_grid, over all of them.
  std::set<std::pair<const Instruction*, const Instruction*>> warned;
  std::set<uint64_t> mapped_pages;

  /// Has this process any memory at `address`?
  bool is_mapped(uint64_t address);
};

/// Why a value is unset.
struct Origin {
  enum class Kind : uint8_t {
    Unwritten,
    Overlaid,  ///< The bytes belong to `storage`, but were last written as part of `overlay`.
    Race,
    DivisionByZero,
    IdleLane,  ///< Shuffled from a lane that took no part.
  };
  Kind kind;
  Party reader;
  const Storage* storage = nullptr;
  int64_t address = 0;
  const Storage* overlay = nullptr;
  Party writer;
  bool in_flight = false;  ///< Of a race: the writer is asynchronous, and not known to have been awaited.
};

/// Reads that a later write turned out to race with, by instruction, thread and chunk. They are faults only if the
/// value was used, which a rehearsal of the block finds out.
using Suspects = std::map<std::tuple<const Instruction*, int, int>, Origin>;

class Block {
 public:
  enum class Status : uint8_t {
    Finished,
    Busy,     ///< Its time slice ran out.
    Stalled,  ///< Nothing in it can advance until another block acts.
  };

  Block(Launch& launch, Cluster& cluster, int rank);
  void start(int64_t position);
  /// Runs for a time slice. Throws SimulationError.
  Status run();
  /// Says who waits for what in a stalled block.
  SimulationError deadlock();
  /// Have all its warps arrived at the cluster's barrier?
  bool awaits_cluster() const;

 private:
  struct Barrier {
    int arrived = 0;     ///< Threads, in whole warps.
    int expected = 0;    ///< Zero: all that have not exited.
    int count = 0;       ///< For sync_count.
    uint32_t warps = 0;  ///< A bit for each that has arrived.
    Party first;
    Clock clock;
    std::vector<Warp*> sleepers;
  };

  struct Mbarrier {
    int arrivals = 0;
    int pending = 0;
    int64_t bytes = 0;  ///< Announced, less delivered.
    uint32_t phase = 0;
    int slot = 0;
    Time loads = 0;
    Clock gathering;
    ClockRef completed;
  };

  /// A TMA store that has not been awaited, and so has not reached global memory.
  struct BulkStore {
    Party issuer;
    Time time;
    std::vector<int64_t> corner;
    std::vector<uint8_t> box;
  };

  /// Another block of the cluster, while one of its instructions acts on this one.
  struct Guest {
    const Block* block;
    Clock clock;  ///< What its lanes know, in this block's slots.
  };

  // block.cpp: the interpreter. A handler that may block returns the lanes that got through.
  Status run_rounds();
  bool run_warp(Warp& warp);
  bool run_strand(Warp& warp, Strand strand, int meeting);
  bool keeps_turn(Warp& warp);
  void calculate(Warp& warp, const Instruction& in, Lanes lanes);
  Lanes call(Warp& warp, const Instruction& in, Lanes lanes);
  void look_up(Warp& warp, const Instruction& in, Lanes lanes);
  void print(Warp& warp, const Instruction& in, Lanes lanes);
  void retire(Warp& warp, Lanes lanes);

  // memory.cpp
  int64_t locate(Warp& warp, const Instruction& in, const Place& place, int lane, int64_t bits, int64_t alignment);
  uint8_t* global_address(Warp& warp, const Instruction& in, const Place& place, int lane, int64_t bits);
  int shared_address(Warp& warp, const Instruction& in, const Place& place, int lane, int64_t bits, int alignment);
  int64_t local_address(Warp& warp, const Instruction& in, const Place& place, int bytes);
  Touch touch_by(Warp& warp, const Instruction& in, int lane, Stream stream) const;
  bool read_shared(const Storage& storage, int address, int bytes, Touch touch, const Viewpoint& from,
                   OriginId* origins);
  void write_shared(const Storage& storage, int address, int bytes, const void* data, const OriginId* origins,
                    Touch touch);
  bool read_spilled_marks(const uint8_t* first, int bytes, OriginId* origins) const;
  void write_spilled_marks(const uint8_t* first, int bytes, const OriginId* origins);
  OriginId local_origin(Warp& warp, const Instruction& in, const Storage& storage, int64_t byte, int bytes, int lane);
  static void mark_local(Warp& warp, int64_t byte, int bytes, Lanes lanes, const Marks* marks);
  void use_local(Warp& warp, const Instruction& in, const Storage& storage, int64_t byte, int bytes, Access access);
  void access_local(Warp& warp, const Instruction& in, Lanes lanes);
  void load(Warp& warp, const Instruction& in, Lanes lanes);
  void store(Warp& warp, const Instruction& in, Lanes lanes);
  void atomic(Warp& warp, const Instruction& in, Lanes lanes);
  void take_address(Warp& warp, const Instruction& in, Lanes lanes);

  // synchronization.cpp
  Lanes exchange(Warp& warp, const Instruction& in, Lanes lanes);
  Lanes sync_warp(Warp& warp, const Instruction& in, Lanes lanes);
  Lanes meet(Warp& warp, const Instruction& in, Lanes lanes);
  void open_if_full(Barrier& barrier);
  Lanes sync_grid(Warp& warp, Lanes lanes);
  Lanes set_register_budget(Warp& warp, const Instruction& in, Lanes lanes);
  void init_mbarrier(Warp& warp, const Instruction& in, Lanes lanes);
  Mbarrier& mbarrier(Warp& warp, const Instruction& in, int lane);
  void settle(Mbarrier& barrier);
  void signal_mbarrier(Warp& warp, const Instruction& in, Lanes lanes);
  Lanes await_mbarrier(Warp& warp, const Instruction& in, Lanes lanes);

  // cluster.cpp
  Clock rotated(Clock clock, int from_rank, int to_rank) const;
  Viewpoint viewpoint_of(int thread) const { return guest_ ? Viewpoint{&guest_->clock} : order_.viewpoint(thread); }
  Lanes meet_cluster(Warp& warp, const Instruction& in, Lanes lanes);
  void visit(Warp& warp, const Instruction& in, Lanes lanes, int64_t rank, Callback<void(Block&)> deed);
  void arrive_remotely(Warp& warp, const Instruction& in, Lanes lanes);
  void store_remotely(Warp& warp, const Instruction& in, Lanes lanes);

  // copies.cpp
  void copy_async(Warp& warp, const Instruction& in, Lanes lanes);
  void await_copies(Warp& warp, const Instruction& in, Lanes lanes);
  void copy_bulk(Warp& warp, const Instruction& in, int lane);
  void await_stores(Warp& warp, const Instruction& in, Lanes lanes);
  void land(const BulkStore& store);

  // products.cpp
  void move_matrices(Warp& warp, const Instruction& in);
  void describe(Warp& warp, const Instruction& in, Lanes lanes);
  void gather_fragment(Warp& warp, const Instruction& in, const Place& place, Operand& operand);
  void gather_shared(Warp& warp, const Instruction& in, int side, int first_line, const Viewpoint& from,
                     Operand& operand);
  void accumulate(Warp& warp, const Instruction& in, const Operand& a, const Operand& b, bool keep);
  void multiply(Warp& warp, const Instruction& in);
  Lanes join_product(Warp& warp, const Instruction& in);
  void issue_product(int first_warp, const Instruction& in);
  void claim_registers(Warp& warp, const Instruction& in, const Place& place, int bytes, Access access);
  void await_products(Warp& warp, const Instruction& in);

  // faults.cpp
  std::string name(const Party& party) const;
  std::string element(const Storage& storage, int64_t address) const;
  std::string awaited_by(Warp& warp, const Strand& strand);
  SimulationError fault(std::string kind, const Party& party, const std::string& deed, std::string remedy = {}) const;
  SimulationError race(const Party& party, const Storage& storage, int64_t address, const Party& other,
                       bool in_flight) const;
  void raise_race(const Party& party, const Storage& storage, int64_t address, const Party& other, bool in_flight);
  void raise_conflict(const Party& party, const Storage& storage, const Conflict& conflict);
  OriginId remember(const Origin& origin);
  void raise_unset(OriginId id, const Party& user, std::string_view use);
  void require_set(Warp& warp, const Instruction& in, Reg reg, Lanes lanes, std::string_view use) {
    for (const int lane : each(warp.marks(reg).lanes & lanes))
      raise_unset(warp.marks(reg).at(lane), {&in, warp.thread(lane)}, use);
  }
  uint64_t uniform(Warp& warp, const Instruction& in, Reg reg, Lanes lanes);
  void let_others_run();
  void judge_suspects();

  Launch& launch_;
  const Program& program_;
  Cluster& cluster_;
  int rank_;
  int slots_per_block_;  ///< The most that a block's own events take in a clock.
  std::optional<Guest> guest_;
  bool tracking_;  ///< Are races looked for?
  int64_t position_ = 0;
  std::array<int64_t, 3> index_ = {};
  std::vector<Warp> warps_;
  Warp* running_ = nullptr;
  int live_warps_ = 0;
  int64_t steps_ = 0;
  int64_t turn_ends_ = 0;

  std::vector<uint8_t> shared_;
  /// For each byte: zero if never written, the id of the storage that it was written as, or an origin's.
  std::vector<uint32_t> shared_marks_;
  std::unordered_map<const uint8_t*, OriginId> spilled_marks_;  ///< Of the unset bytes of spilled scratch.
  Order order_;
  Shadow shadow_;
  std::array<Barrier, kNamedBarriers> barriers_;
  std::map<int, Mbarrier> mbarriers_;
  std::unordered_map<const void*, ClockRef> released_;  ///< By the address of an ordered atomic.
  std::vector<int> product_slots_;                      ///< By warpgroup.
  std::vector<BulkStore> bulk_stores_;
  int spare_registers_ = 0;
  uint32_t grid_syncs_ = 0;

  std::vector<Origin> origins_;
  std::map<std::tuple<Origin::Kind, const Instruction*, const Instruction*>, OriginId> typical_origins_;
  Suspects suspects_;
  /// In a rehearsal, which leaves the tensors alone: the reads to mark, and those of them that have been met.
  const Suspects* rehearsing_ = nullptr;
  std::set<const Origin*> rehearsed_;
};

/// Above every storage's id.
inline constexpr OriginId kFirstOrigin = 1 << 24;

/// Where a byte of a tile with rows of `width` bytes really lies. Zero for no swizzle.
inline int swizzled(int address, int width) { return width == 0 ? address : address ^ (address >> 3 & (width - 16)); }

}  // namespace tw::sim
