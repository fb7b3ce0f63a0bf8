// Blocks that are resident together, and may reach one another's shared memory. Usually there is just one.
#pragma once

#include "sim/block.h"

namespace tw::sim {

class Cluster {
 public:
  explicit Cluster(Launch& launch);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;

  void start(int64_t number);
  /// Runs each block for a time slice.
  Block::Status run();
  SimulationError deadlock();

  int size() const { return static_cast<int>(members_.size()); }
  /// Null once that block has finished.
  Block* block(int rank) { return members_[rank].finished ? nullptr : members_[rank].block.get(); }
  /// What the threads knew as they arrived at the cluster's barrier for the `count`th time, in the slots of rank 0.
  Clock& gathered(uint32_t count) { return gathered_[count % 2]; }

 private:
  struct Member {
    std::unique_ptr<Block> block;
    bool finished = false;
  };

  const Program& program_;
  std::vector<Member> members_;
  std::array<Clock, 2> gathered_;
};

}  // namespace tw::sim
