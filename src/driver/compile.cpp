#include "driver/compile.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

#include "cpu/emit.h"
#include "cuda/emit.h"
#include "driver/assumptions.h"
#include "infer/infer.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "lower/lower.h"
#include "rewrite/rewrite.h"
#include "schedule/schedule.h"

namespace tw {
namespace {

struct Pass {
  std::string_view name;
  void (*run)(Kernel&, const Context&);
};

// What is computed, and where.
constexpr auto kPlanning = std::to_array<Pass>({
    {"expand-reducers", expand_reducers},
    {"widen-reductions", widen_reductions},
    {"split-vectors-at-edges", split_vectors_at_edges},
    {"check-overruns", check_overruns},
    {"prevent-lost-updates", prevent_lost_updates},
    {"demote-large-fragments", demote_large_fragments},
    {"check-limits", check_limits},  // after the overruns, which can make a fragment grow
    {"complete-async-copies", complete_async_copies},
    {"forward-outputs", forward_outputs},  // while the copies are still whole
    {"lift-launch-waits", lift_launch_waits},
    {"spread-scans", spread_scans},
    {"expand-tile-ops", expand_tile_ops},
    {"zero-unset-registers", zero_unset_registers},
    {"split-masks", split_masks},
    {"fold-clears", fold_clears},  // after the masks, which often leave a plain fill
    {"widen-tiles", widen_tiles},
    {"add-warpgroup", add_warpgroup},
    {"merge-blocks", merge_blocks},
    {"guard-overruns", guard_overruns},  // once loops have their extents, and fragments their shapes
    {"settle-annotations", settle_annotations},
    {"choose-products", choose_products},  // first of our layouts: the others follow from the products'
    {"infer-fragment-layouts", infer_fragment_layouts},
    {"choose-shared-layouts", choose_shared_layouts},
    {"order-global-memory", order_global_memory},  // once it is known who runs which iteration
});

// When, and how. These run again, with more restraint, if the kernel does not fit.
constexpr auto kRealizing = std::to_array<Pass>({
    {"schedule", schedule},
    {"restore-launch-wait", restore_launch_wait},
    {"initialize-mbarriers", initialize_mbarriers},
    {"plan-shared-memory", plan_shared_memory},
    {"place-barriers", place_barriers},  // on final addresses, and while each tile operation is one access
    {"spill-scratch", spill_scratch},    // after the barriers, which order global memory just as well
    {"resolve-teams", resolve_teams},
    {"lower-bulk-copies", lower_bulk_copies},
    {"test-pointers", test_pointers},
    {"lower-tiles", lower_tiles},
    {"group-divisions", group_divisions},
    {"pair-halves", pair_halves},
    {"finish", finish},
});

void run(const Pass& pass, Kernel& kernel, const Context& context) {
  try {
    pass.run(kernel, context);
  } catch (KernelError& error) {
    if (!error.loc.known()) error.loc = kernel.loc;
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    throw InternalError(format("in pass {}, on the kernel at {}: {}", pass.name, kernel.loc, error.what()));
  }
  const char* wanted = std::getenv("TILEWRIGHT_PRINT_AFTER");
  if (wanted != nullptr && (pass.name == wanted || std::string_view(wanted) == "all")) {
    std::fputs(format("# after {}\n{}\n", pass.name, print(kernel.body)).c_str(), stderr);
  }
}

Kernel realize(const Kernel& planned, Context context) {
  const size_t earlier_remarks = context.report.remarks.size();
  for (;; ++context.restraint) {
    try {
      Kernel kernel = planned;
      for (const Pass& pass : kRealizing) run(pass, kernel, context);
      return kernel;
    } catch (const OutOfRoom&) {
      if (context.restraint == kMostRestraint) throw;
      context.report.remarks.resize(earlier_remarks);
    }
  }
}

/// If nothing that the scheduler can give up makes room, tiles and threads go back to what the author wrote, and
/// our own scratch may leave shared memory for `scratch`.
Kernel lower(const Kernel& written, Context context, std::vector<Buffer>& scratch, std::vector<Kernel>& plans) {
  const size_t earlier_remarks = context.report.remarks.size();
  for (;; context.restraint = kMostRestraint, context.spills = &scratch) {
    Kernel planned = written;
    for (const Pass& pass : kPlanning) run(pass, planned, context);
    try {
      Kernel lowered = realize(planned, context);
      plans.push_back(std::move(planned));
      return lowered;
    } catch (const OutOfRoom&) {
      if (context.restraint == kMostRestraint) throw;
      context.report.remarks.resize(earlier_remarks);
    }
  }
}

/// The driver finds a kernel by this name, so it must be a distinct identifier in ASCII.
std::string entry_name(std::string name, const std::vector<Kernel>& earlier) {
  std::replace_if(
      name.begin(), name.end(), [](unsigned char c) { return c > 127 || std::isalnum(c) == 0; }, '_');
  if (name.empty() || std::isalpha(name.front()) == 0) name.insert(0, "k");
  while (std::any_of(earlier.begin(), earlier.end(), [&](const Kernel& other) { return other.name == name; }))
    name += '_';
  return name;
}

Compiled compile_for_cuda(Function function, const Target& target, const Options& options) {
  Compiled result;
  const Context context{function, target, options, result.report};
  assume_addresses(function, options);
  for (Kernel& kernel : function.kernels) {
    if (kernel.thread_count() < 1 || kernel.thread_count() > kMaxThreadsPerBlock) {
      throw KernelError(kernel.loc,
                        format("a block has 1 to {} threads, not {}", kMaxThreadsPerBlock, kernel.thread_count()));
    }
    if (kernel.cluster_size() > 1 && !target.has(Feature::Clusters)) {
      throw KernelError(kernel.loc, format("clusters need sm_90 or later, but the target is {}", target.arch()),
                        "compile for sm_90a");
    }
    run({"split-wide-fragments", split_wide_fragments}, kernel, context);
    run({"normalize", normalize}, kernel, context);
  }
  verify(function, Level::Tile);
  make_assumptions(function, target, options);

  std::vector<Kernel> lowered;
  for (Kernel kernel : function.kernels) {
    kernel.name = entry_name(kernel.name, lowered);
    lowered.push_back(lower(kernel, context, function.scratch, result.planned));
  }
  result.program = function;
  result.program.kernels = std::move(lowered);
  try {
    verify(result.program, Level::Thread);
  } catch (const KernelError& error) {
    throw InternalError(format("lowering {} left, at {}: {}", function.name, error.loc, error.what()));
  }
  result.source = cuda::emit(result.program, target, options);
  return result;
}

Compiled compile_for_c(Function function, const Context& context) {
  constexpr auto kPasses = std::to_array<Pass>({
      {"hoist-declarations", hoist_declarations},
      {"expand-reducers", expand_reducers},
      {"widen-reductions", widen_reductions},
      {"split-vectors-at-edges", split_vectors_at_edges},
      {"check-overruns", check_overruns},
      {"guard-overruns", guard_overruns},
  });
  for (Kernel& kernel : function.kernels) {
    for (const Pass& pass : kPasses) run(pass, kernel, context);
  }
  verify(function, Level::Scoped);
  auto [plan, source] = cpu::emit(function, context.options);
  return {std::move(plan), std::move(source)};
}

}  // namespace

Compiled compile(const Function& function, const Target& target, const Options& options) {
  Function ordered = function;
  share_scratch_layouts(ordered);
  Report unused;
  const Context context{function, target, options, unused};
  for (Kernel& kernel : ordered.kernels) {
    run({"settle-sync-threads", settle_sync_threads}, kernel, context);
    run({"follow-chip-pointers", follow_chip_pointers}, kernel, context);
    run({"reload-polled-memory", reload_polled_memory}, kernel, context);
    run({"order-evaluation", order_evaluation}, kernel, context);
    run({"spell-safe-values", spell_safe_values}, kernel, context);
    run({"pool-shared-memory", pool_shared_memory}, kernel, context);
    run({"widen-indices", widen_indices}, kernel, context);
    run({"separate-products", separate_products}, kernel, context);
  }
  if (target.kind() == Target::Kind::Cuda) return compile_for_cuda(std::move(ordered), target, options);
  return compile_for_c(std::move(ordered), context);
}

}  // namespace tw
