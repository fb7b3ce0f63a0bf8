// Which outputs are worth staging.

#include <algorithm>

#include "layout/indices.h"
#include "schedule/analysis/outputs.h"
#include "schedule/propose/parts.h"

namespace tw {
namespace {

/// The trip through shared memory costs about as much as writing each sector twice.
constexpr double kPoorCoalescing = 0.5;

int64_t bytes_of(const Output& output) {
  return product(as_ints(output.parallel().extents)) * output.tensor()->type.bytes();
}

bool gains_by_shared(const Output& output, const Context& context) {
  // With less than two vectors for each thread, waiting for the round trip costs more than the stores.
  return bytes_of(output) >= int64_t{2} * kVectorBytes * output.scope.team.count &&
         coalescing_of(output, context) <= kPoorCoalescing;
}

void report_other_stores(const Kernel& kernel, const std::vector<Output>& outputs, Report& report) {
  BufferSet boxed;
  for (const Output& output : outputs) boxed.insert(storage_of(output.tensor()));
  walk_each<Parallel>(kernel.body, [&](const Stmt& s, const Parallel& loop) {
    for (const Buffer& tensor : loop.table&& loop.vars.size() == 2 ? effects_of(s).writes : BufferSet()) {
      if (tensor->space != Space::Global || boxed.contains(tensor)) continue;
      report.refused(s->loc, "output",
                     format("`{}` is stored from registers, as this loop does not end by storing all of one box of it",
                            tensor->name));
    }
  });
}

}  // namespace

std::vector<EpilogueOffer> offer_epilogues(const Kernel& kernel, const Context& context, const KernelFacts& facts) {
  // Without a gemm, layouts follow the rows of global memory if anything does.
  const bool tries_tma = context.target.has(Feature::Tma) && has_gemm(kernel.body);
  const std::vector<Output> outputs = find_outputs(kernel, context);
  if (tries_tma) report_other_stores(kernel, outputs, context.report);
  if (outputs.empty()) return {};
  const Names names(kernel);
  std::vector<EpilogueOffer> offers;
  const auto offer = [&](const Output& output, Epilogue::Path path) -> EpilogueOffer& {
    const Epilogue epilogue{names.of(output.tensor()), path};
    const auto found = std::find_if(offers.begin(), offers.end(),
                                    [&](const EpilogueOffer& one) { return one.epilogue.tensor == epilogue.tensor; });
    return found != offers.end() ? *found : offers.emplace_back(EpilogueOffer{epilogue, storage_of(output.tensor())});
  };
  std::set<std::string> stagings;
  std::vector<const Output*> others;
  for (const Output& output : outputs) {
    const std::string why = tries_tma ? why_no_tma_epilogue(output, kernel, context, facts) : "";
    if (tries_tma && why.empty()) {
      const WarpBoxes cut = cut_into_boxes(output).value();
      const bool is_new = stagings.insert(cut.tma_staging_key(output)).second;
      offer(output, Epilogue::Path::Tma).bytes += is_new ? cut.staging_bytes(output, cut.tma_buffers()) : 0;
      continue;
    }
    // The other arm of a branch may be the one that TMA takes.
    if (tries_tma && !(output.has_twin && !offers.empty() && offers.back().tensor == storage_of(output.tensor()))) {
      context.report.refused(output.loop->loc, "output",
                             format("no TMA epilogue for `{}`, as {}", output.tensor()->name, why));
    }
    others.push_back(&output);
  }
  for (const Output* output : others) {
    if (!gains_by_shared(*output, context) || !why_not_through_shared(*output, facts).empty()) continue;
    EpilogueOffer& made = offer(*output, Epilogue::Path::Shared);
    const std::optional<WarpBoxes> cut = cut_into_boxes(*output);
    if (made.epilogue.path == Epilogue::Path::Shared)
      made.bytes = std::max(made.bytes, cut ? cut->staging_bytes(*output, 1) : bytes_of(*output));
  }
  return offers;
}

}  // namespace tw
