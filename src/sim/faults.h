// A block's faults: whether something suspicious is one, and saying so in the author's names.
#pragma once

#include <tuple>

#include "sim/launch.h"
#include "sim/shadow.h"

namespace tw::sim {

/// Above every storage's id.
inline constexpr OriginId kFirstOrigin = 1 << 24;

/// "`name[i, j]`", for an address as Origin has it.
std::string element_name(const Kernel& kernel, const Storage& storage, int64_t address);

class Faults {
 public:
  Faults(Launch& launch, int rank);
  void start(const BlockIndex& index);

  /// The block of the program that `thread` is working for.
  BlockId block_of(int thread) const { return blocks_[thread]; }
  void set_block(int thread, BlockId block) { blocks_[thread] = block; }

  std::string element(const Storage& storage, int64_t address) const {
    return element_name(*program_.kernel, storage, address);
  }
  SimulationError fault(std::string kind, const Party& party, const std::string& deed,
                        std::string_view remedy = {}) const;
  SimulationError race(const Party& party, const Storage& storage, int64_t address, const Rival& other) const;
  /// Of an access ahead of the wait for the kernel before.
  SimulationError early(const Party& party, const Storage& storage, int64_t address) const;

  // These return if the fault is only to be a warning.
  void raise_race(const Party& party, const Storage& storage, int64_t address, const Rival& other);
  void raise_conflict(const Party& party, const Storage& storage, const Conflict& conflict);
  void raise_unset(OriginId id, const Party& user, std::string_view use);

  OriginId remember(const Origin& origin);
  const Origin& origin(OriginId id) const { return origins_[id - kFirstOrigin]; }
  /// Zero if `result` is finite, or is only an infinity that was passed in.
  OriginId blame_nonfinite(const Party& party, const std::array<double, 3>& operands, double result);

  /// Those of another block of the cluster, while one of its instructions acts on this one.
  const Faults* guest = nullptr;

 private:
  std::string name(BlockId block) const;
  std::string name(const Party& party) const;
  SimulationError unset(const Origin& origin, std::string_view use) const;

  Launch& launch_;
  const Program& program_;
  int rank_;
  std::vector<BlockId> blocks_;
  std::vector<Origin> origins_;
  std::map<std::tuple<Origin::Kind, const Instruction*, const Instruction*>, OriginId> typical_origins_;
};

}  // namespace tw::sim
