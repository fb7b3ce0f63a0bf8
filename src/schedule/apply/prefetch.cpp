#include "schedule/apply/prefetch.h"

#include <algorithm>

#include "schedule/analysis/names.h"
#include "schedule/apply/declarations.h"
#include "schedule/apply/passes.h"

namespace tw {

void prefetch(Kernel& kernel, const Context& context, const Schedule& schedule) {
  if (schedule.prefetches.empty()) return;
  const KernelFacts facts = KernelFacts::of(kernel, context);
  const Names names(kernel);
  const auto wanted_in = [&](Prefetch::Into into) {
    return [&, into](const Buffer& tensor) {
      return std::any_of(schedule.prefetches.begin(), schedule.prefetches.end(), [&](const Prefetch& wish) {
        return wish.into == into && names.buffer(wish.tensor) == storage_of(tensor);
      });
    };
  };
  const std::vector<Prefetched> boxes = prefetch_boxes(kernel, context, facts, wanted_in(Prefetch::Into::Shared));
  std::vector<Prefetched> held = prefetch_registers(kernel, context, facts, wanted_in(Prefetch::Into::Registers));
  for (const Prefetched& one : prefetch_operands(kernel, context, wanted_in(Prefetch::Into::Registers)))
    held.push_back(one);
  const std::vector<Prefetched> hinted = prefetch_lines(kernel, context, wanted_in(Prefetch::Into::L2));
  declare_new_buffers(kernel);

  for (const Prefetch& wish : schedule.prefetches) {
    const std::vector<Prefetched>& made = wish.into == Prefetch::Into::Shared ? boxes
                                          : wish.into == Prefetch::Into::L2   ? hinted
                                                                              : held;
    if (std::none_of(made.begin(), made.end(),
                     [&](const Prefetched& one) { return names.of(one.tensor) == wish.tensor; }))
      throw ScheduleError(kernel.loc, "prefetch " + wish.tensor,
                          "no read of such a tensor can be made ahead in that way");
  }
  const Names with_boxes(kernel);
  for (const Prefetched& box : boxes) {
    const auto carries = [&](const Channel& channel) {
      return !channel.is_self_filled() &&
             std::count(channel.tiles.begin(), channel.tiles.end(), with_boxes.of(box.copy)) != 0;
    };
    if (std::none_of(schedule.channels.begin(), schedule.channels.end(), carries)) {
      throw ScheduleError(box.copy->loc, "prefetch " + names.of(box.tensor),
                          format("no producer's channel carries `{}`", with_boxes.of(box.copy)));
    }
  }
  for (const Prefetched& one : hinted)
    context.report.chose(kernel.loc, "pipeline", format("`{}` is prefetched into L2", one.tensor->name));
  for (const Prefetched& one : held) {
    context.report.chose(one.copy->loc, "pipeline",
                         format("`{}` is prefetched into the registers `{}`", one.tensor->name, one.copy->name));
  }
}

}  // namespace tw
