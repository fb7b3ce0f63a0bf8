#include "rewrite/threads.h"

#include <algorithm>

#include "ir/buffer_uses.h"
#include "ir/effects.h"
#include "rewrite/rewrite.h"
#include "target/footprint.h"
#include "target/products.h"

namespace tw {
namespace {

/// Is each iteration's effect the same whichever thread runs it, and whatever that thread ran before?
bool is_anonymous(const Stmt& s, const Parallel& loop) {
  const BufferSet written = outer_writes(s);
  const auto is_local = [](const Buffer& buffer) { return buffer->space == Space::Local; };
  return !loop.table && !loop.asynchronous && std::none_of(written.begin(), written.end(), is_local) &&
         !effects_of(s).synchronizes && !any_expr(s, [](const Expr& e) {
           return info(e->op).purity != Purity::Pure && e->op != Op::AtomicAdd && e->op != Op::Assume;
         });
}

/// Does `s` do the same on any number of threads?
bool hides_threads(const Stmt& s) {
  if (const Parallel* loop = as<Parallel>(s)) return is_anonymous(s, *loop);
  if (const Eval* call = as<Eval>(s)) return call->value->op == Op::SyncBlock || call->value->op == Op::Assume;
  if (const Copy* copy = as<Copy>(s); copy != nullptr && copy->mode != Copy::Mode::Plain) return false;
  // Every thread runs any other statement, so it may change only that thread's own variables.
  if (const Store* write = as<Store>(s); write != nullptr && write->target->buffer->space != Space::Local) return false;
  bool hidden = as<While>(s) == nullptr;
  for_own_exprs(s, [&](const Expr& own) {
    hidden = hidden && !any_node(own, [](const Expr& e) { return info(e->op).purity != Purity::Pure; });
  });
  for_bodies(s, [&](const Stmt& body) { hidden = hidden && hides_threads(body); });
  return hidden;
}

}  // namespace

std::vector<Gemm> products_with_hidden_threads(const Kernel& kernel, const Context& context) {
  const Options& options = context.options;
  if (!options.wgmma || !options.warp_specialization || !options.automatic_barriers || options.source_is_edited ||
      context.restraint > 0 || kernel.min_blocks_per_sm > 1 || kernel.cluster_size() > 1 ||
      kernel.threads[0] != kernel.thread_count() || kernel.thread_count() % kWarpGroupSize != 0) {
    return {};
  }
  std::vector<Gemm> products;
  walk_each<Gemm>(kernel.body, [&](const Stmt&, const Gemm& gemm) { products.push_back(gemm); });
  const auto suits = [&](const Gemm& gemm) { return suits_wgmma(gemm, context.target) && !gemm.asynchronous; };
  const auto is_pinned = [](const auto& entry) { return static_cast<bool>(entry.second.table); };
  const bool hidden = !products.empty() && std::all_of(products.begin(), products.end(), suits) &&
                      std::none_of(kernel.placements.begin(), kernel.placements.end(), is_pinned) &&
                      !effects_of(kernel.body).uses.contains(kernel.thread) && escaping_buffers(kernel.body).empty() &&
                      hides_threads(kernel.body);
  return hidden ? products : std::vector<Gemm>();
}

int threads_for(const std::vector<Gemm>& products, const Kernel& kernel) {
  const bool divides = std::all_of(products.begin(), products.end(), [](const Gemm& gemm) {
    return shape_of(gemm).m % (2 * ProductTiling::kWgmmaRows) == 0;
  });
  return divides ? std::max(kernel.thread_count(), 2 * kWarpGroupSize) : kernel.thread_count();
}

void add_warpgroup(Kernel& kernel, const Context& context) {
  const std::vector<Gemm> products = products_with_hidden_threads(kernel, context);
  if (products.empty() || threads_for(products, kernel) == kernel.thread_count()) return;
  // One warpgroup keeps the tensor cores busy with a lone product, so an SM that runs only one block gains nothing.
  constexpr int kMostLive = kMostRegistersPerThread - 2 * kWorkingRegisters;
  const std::optional<int64_t> blocks = as_int(product({kernel.grid.begin(), kernel.grid.end()}));
  if (products.size() == 1 && blocks && *blocks <= kMostSms && live_registers(kernel.body, kernel) <= kMostLive) return;
  const int own = std::exchange(kernel.threads[0], threads_for(products, kernel));
  context.report.chose(kernel.loc, "threads",
                       format("{} threads share the tiles, not {}: the program cannot tell", kernel.threads[0], own));
}

}  // namespace tw
