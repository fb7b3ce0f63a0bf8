#include "ir/launches.h"

namespace tw {
namespace {

/// Of the kernels from `first` up to `last`, which share `depth` loops.
void walk_range(const std::vector<Kernel>& kernels, size_t first, size_t last, size_t depth,
                Callback<void(const HostLoop&, Callback<void()>)> on_loop, Callback<void(size_t)> on_kernel) {
  while (first < last) {
    if (kernels[first].loops.size() == depth) {
      on_kernel(first++);
      continue;
    }
    const HostLoop& loop = kernels[first].loops[depth];
    size_t end = first;
    while (end < last && kernels[end].loops.size() > depth && kernels[end].loops[depth].var == loop.var) ++end;
    on_loop(loop, [&] { walk_range(kernels, first, end, depth + 1, on_loop, on_kernel); });
    first = end;
  }
}

}  // namespace

void walk_launches(const Function& function, Callback<void(const HostLoop&, Callback<void()>)> on_loop,
                   Callback<void(size_t)> on_kernel) {
  walk_range(function.kernels, 0, function.kernels.size(), 0, on_loop, on_kernel);
}

void run_launches(const Function& function, Callback<int64_t(const Expr&)> value_of,
                  Callback<void(const Expr&, int64_t)> bind, Callback<void(size_t)> launch) {
  const auto repeat = [&](const HostLoop& loop, Callback<void()> body) {
    const int64_t stop = value_of(loop.stop);
    for (int64_t value = value_of(loop.start); value < stop; ++value) {
      bind(loop.var, value);
      body();
    }
  };
  walk_launches(function, repeat, launch);
}

}  // namespace tw
