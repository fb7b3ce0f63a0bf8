// Running the `c` target.
#include <atomic>
#include <cstdlib>

#include "cpu/emit.h"
#include "ir/number.h"
#include "runtime/executable.h"
#include "runtime/library.h"
#include "runtime/thread_pool.h"

namespace tw::runtime {
namespace {

/// The calling thread's own memory for a block's tiles, or null if there is not that much.
void* workspace(int64_t bytes) {
  struct Workspace {
    void* memory = nullptr;
    int64_t bytes = -1;
    ~Workspace() { std::free(memory); }
  };
  thread_local Workspace own;
  if (own.bytes < bytes) {
    std::free(own.memory);
    own.memory = std::aligned_alloc(cpu::kWorkspaceAlignment, round_up(bytes + 1, cpu::kWorkspaceAlignment));
    own.bytes = own.memory != nullptr ? bytes : -1;
  }
  return own.memory;
}

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(Plan launch_plan, const std::string& path)
      : Executable(std::move(launch_plan), Device{}, 1), library_(path) {
    for (const Kernel& kernel : plan().function().kernels) library_.find(entries_.emplace_back(), kernel.name);
  }
  ~CpuExecutable() override { library_.unload(); }

  void run(const Frame& frame, void* /*stream*/) const override {
    plan().for_each_launch(frame, [&](size_t index, const Frame& now) {
      if (const auto grid = plan().grid(index, now)) launch(index, *grid, now);
    });
  }

 private:
  void launch(size_t index, const std::array<int64_t, 3>& grid, const Frame& frame) const {
    const int64_t bytes = plan().shared_bytes(index, frame);
    const Plan::Launch& slots = plan().launches()[index];
    std::vector<void*> args;
    for (int slot : slots.buffer_slots) args.push_back(frame.slots[slot].pointer());
    for (int slot : slots.scalar_slots) args.push_back(const_cast<int64_t*>(&frame.slots[slot].value));

    std::atomic<const char*> failure = nullptr;
    const auto run_blocks = [&](int64_t first, int64_t last) {
      if (failure != nullptr) return;
      void* tiles = workspace(bytes);
      const char* message =
          tiles != nullptr ? entries_[index](args.data(), grid.data(), first, last, tiles) : "no memory for its tiles";
      if (message != nullptr) failure = message;
    };
    const int64_t blocks = grid[0] * grid[1] * grid[2];
    plan().function().kernels[index].cooperative ? run_blocks(0, blocks) : parallel_ranges(blocks, run_blocks);
    if (failure != nullptr) throw CallError(format("kernel {} failed: {}", plan().function().name, failure.load()));
  }

  Library library_;
  std::vector<cpu::Entry> entries_;
};

}  // namespace

ExecutableRef load_on_cpu(Plan plan, const std::string& library) {
  return std::make_shared<CpuExecutable>(std::move(plan), library);
}

}  // namespace tw::runtime
