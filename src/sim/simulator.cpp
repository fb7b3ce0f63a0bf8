// Launches: what the driver would refuse, and which blocks are resident.
#include "sim/simulator.h"

#include <algorithm>
#include <cstdio>

#include "ir/evaluate.h"
#include "ir/launches.h"
#include "ir/number.h"
#include "sim/cluster.h"
#include "sim/formats.h"

namespace tw::sim {
namespace {

void check_runnable(const Kernel& kernel, const Target& target) {
  walk(kernel.body, [&](const Stmt& s) {
    for_own_exprs(s, [&](const Expr& root) {
      walk(root, [&](const Expr& e) {
        if (e->op == Op::Extern) {
          throw SimulationError("unsupported", s->loc,
                                format("the simulator cannot run the extern function `{}`", e->text),
                                "Write it with the language's own operations, or run this kernel on a GPU.");
        }
        if (const std::string why = target.lacks(e); !why.empty()) throw SimulationError("illegal", s->loc, why);
      });
    });
  });
  if (kernel.thread_count() < 1 || kernel.thread_count() > kMaxThreadsPerBlock ||
      kernel.shared_bytes > target.shared_bytes_per_block()) {
    throw SimulationError("illegal", kernel.loc,
                          format("{} cannot launch a block of {} threads and {} bytes of shared memory", target.arch(),
                                 kernel.thread_count(), kernel.shared_bytes));
  }
}

/// The most blocks that the GPU could hold at once, whatever registers they turn out to need.
int64_t residency(const Kernel& kernel, const Target& target, const Options& options) {
  return int64_t{options.sm_count} * target.resident_blocks(kernel.thread_count(), kernel.shared_bytes);
}

/// Can one block be waiting for another?
bool may_wait(const Program& program) {
  const auto repeats = [](const Instruction& in) { return in.code == Instruction::Code::Repeat; };
  return program.uses(Op::SyncGrid) || std::any_of(program.code.begin(), program.code.end(), repeats);
}

/// Clusters, which are usually single blocks, start in order. One runs alone to its end, unless it may be waiting for a
/// later one.
void run_clusters(Launch& launch, int64_t resident_blocks) {
  const Program& program = launch.program;
  const int size = program.kernel->cluster_size();
  const int64_t total = program.block_count() / size, capacity = std::max<int64_t>(resident_blocks / size, 1);
  const bool waits = may_wait(program);
  std::vector<std::unique_ptr<Cluster>> resident;
  std::vector<std::unique_ptr<Cluster>> spare;
  for (int64_t started = 0, finished = 0; finished < total;) {
    const uint64_t changes = launch.changes;
    bool busy = false;
    for (std::unique_ptr<Cluster>& cluster : resident) {
      const Block::Status status = cluster->run();
      busy |= status == Block::Status::Busy;
      if (status == Block::Status::Finished) {
        spare.push_back(std::move(cluster));
        ++finished;
      }
      if (launch.options.on_progress) launch.options.on_progress(*program.kernel, finished * size, total * size);
    }
    std::erase(resident, nullptr);
    // Doubling keeps the cost of polling in proportion.
    const int64_t wanted = waits && spare.empty() ? 2 * std::ssize(resident) : 0;
    const int64_t room = std::min(std::clamp<int64_t>(wanted, 1, capacity) - std::ssize(resident), total - started);
    if (!busy && launch.changes == changes && !resident.empty() && room <= 0 && (spare.empty() || started == total)) {
      SimulationError error = resident.front()->deadlock();
      if (waits && started < total) {
        error.notes.push_back({program.kernel->loc, format("only {} of the {} blocks fit on the GPU at once",
                                                           capacity * size, total * size)});
      }
      throw error;
    }
    for (int64_t admitted = 0; started < total && (admitted < room || !spare.empty()); ++admitted) {
      if (spare.empty()) spare.push_back(std::make_unique<Cluster>(launch));
      resident.push_back(std::move(spare.back()));
      spare.pop_back();
      resident.back()->start(started++);
    }
  }
}

void run_kernel(const Kernel& kernel, const Target& target, const Arguments& arguments, const Options& options) {
  std::array<int64_t, 3> grid = {};
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    grid[axis] = kernel.grid[axis] ? launch_value(kernel.grid[axis], arguments, options) : 1;
    if (grid[axis] <= 0) return;
    TW_CHECK(grid[axis] % kernel.cluster[axis] == 0);
  }
  if (grid[0] > INT32_MAX || grid[1] > UINT16_MAX || grid[2] > UINT16_MAX) {
    throw SimulationError("illegal", kernel.loc, format("a GPU cannot launch a grid of ({}) blocks", tw::join(grid)),
                          "Only the first extent may exceed 65535.");
  }
  const Program program = flatten(kernel, grid, arguments, options);
  const int64_t capacity = residency(kernel, target, options);
  if (program.uses(Op::SyncGrid) && program.block_count() > capacity) {
    throw SimulationError("illegal", kernel.loc,
                          format("a grid that synchronises must be resident, but only {} of its {} blocks fit at once",
                                 capacity, program.block_count()));
  }
  Launch launch{program, options};
  run_clusters(launch, capacity);
}

}  // namespace

int64_t launch_value(const Expr& e, const Arguments& arguments, const Options& options) {
  const std::optional<int64_t> value = evaluate(e, [&](const Expr& leaf) -> std::optional<int64_t> {
    if (leaf->op == Op::SmCount) return options.sm_count;
    const auto argument = arguments.scalars.find(leaf);
    if (argument == arguments.scalars.end()) return std::nullopt;
    return static_cast<int64_t>(Width(leaf->type)(argument->second));
  });
  if (!value) throw SimulationError("illegal", {}, format("`{}` has no value for these arguments", e));
  return *value;
}

void run(const Function& lowered, const Target& target, const Arguments& arguments, const Options& options) {
  TW_CHECK(target.kind() == Target::Kind::Cuda && options.sm_count > 0);
  for (const Kernel& kernel : lowered.kernels) check_runnable(kernel, target);
  Arguments now = arguments;
  run_launches(
      lowered, [&](const Expr& bound) { return launch_value(bound, now, options); },
      [&](const Expr& var, int64_t value) { now.scalars[var] = value; },
      [&](size_t index) { run_kernel(lowered.kernels[index], target, now, options); });
}

}  // namespace tw::sim
