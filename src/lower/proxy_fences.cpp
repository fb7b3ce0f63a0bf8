#include "lower/proxy_fences.h"

#include <algorithm>

#include "ir/effects.h"
#include "lower/accesses.h"

namespace tw {
namespace {

using Engine = MemoryAccess::Engine;
using Kind = MemoryAccess::Kind;

/// What the asynchronous proxy does with each buffer.
class ProxyUses {
 public:
  ProxyUses(const Kernel& kernel, const std::vector<MemoryAccess>& accesses) : kernel_(kernel) {
    BufferSet written;
    for (const MemoryAccess& access : accesses) {
      const Buffer& storage = access.storage();
      if (access.by_async_proxy) touched_.insert(storage);
      if (access.engine == Engine::BulkLoad) loaded_.insert(storage);
      if (access.kind == Kind::Read) continue;
      const bool repeats = std::any_of(access.route.begin(), access.route.end(),
                                       [](const auto& around) { return around.first->is_loop(); });
      if (!written.insert(storage).second || repeats) rewritten_.insert(storage);
    }
  }

  bool may_follow_write(const Buffer& storage) const {
    const bool is_scheduled = kernel_.placement(storage).ordering == Placement::Ordering::Scheduled;
    return (touched_.contains(storage) && !is_scheduled) || lies_under_a_load(storage);
  }

  bool may_overwrite(const Buffer& storage) const {
    return (loaded_.contains(storage) && rewritten_.contains(storage)) || lies_under_a_load(storage);
  }

 private:
  bool lies_under_a_load(const Buffer& storage) const {
    return std::any_of(loaded_.begin(), loaded_.end(),
                       [&](const Buffer& other) { return other != storage && share_bytes(kernel_, storage, other); });
  }

  const Kernel& kernel_;
  BufferSet touched_;
  BufferSet loaded_;
  BufferSet rewritten_;  ///< Written more than once, by whatever means.
};

/// The latest ordinary accesses that still await a fence.
struct Unfenced {
  std::optional<SourceLoc> write;
  std::optional<SourceLoc> read;
};

class Fences {
 public:
  Fences(const Kernel& kernel, const Body& root) {
    for (const Buffer& buffer : escaping_buffers(root.stmt)) externs_may_copy_ |= buffer->space == Space::Shared;
    const std::vector<MemoryAccess> accesses = shared_accesses(kernel, root);
    const ProxyUses uses(kernel, accesses);
    bool copies = false;  // By cp.async, whose writes happen at the wait.
    for (const MemoryAccess& access : accesses) {
      const int index = access.step->index;
      if (access.by_async_proxy) {
        proxy_users_.insert(index);
        if (access.engine == Engine::BulkLoad) bulk_loads_.insert(index);
      } else if (access.kind == Kind::Read) {
        if (uses.may_overwrite(access.storage())) readers_.insert(index);
      } else if (access.kind != Kind::Signal && uses.may_follow_write(access.storage())) {
        copies |= access.engine == Engine::CpAsync;
        if (access.engine != Engine::CpAsync) writers_.insert(index);
      }
    }
    if (copies) note_landings(root);
  }

  /// One fence serves a run of accesses: it comes just before whatever could let the proxy at their bytes.
  Stmt place(const Body& body, Unfenced unfenced = {}) const {
    Stmts stmts;
    const auto fence = [&] {
      const std::optional<SourceLoc> loc = unfenced.write ? unfenced.write : unfenced.read;
      if (loc) stmts.push_back(eval(*loc, Op::FenceProxyAsync));
      unfenced = {};
    };
    for (const Step& step : body.steps) {
      if (as_call(step.stmt, Op::FenceProxyAsync)) unfenced = {};
      if ((unfenced.write && exposes_writes(step)) || (unfenced.read && exposes_reads(step))) fence();
      const bool writes = holds_any(step, writers_), reads = holds_any(step, readers_);
      if (!step.bodies.empty() && ((writes && exposes_writes(step)) || (reads && exposes_reads(step)))) {
        Unfenced by_test;
        if (readers_.contains(step.index)) unfenced.read = by_test.read = step.stmt->loc;
        auto inner = step.bodies.begin();
        stmts.push_back(map_bodies(step.stmt, [&](const Stmt&) { return place(*inner++, by_test); }));
      } else {
        stmts.push_back(step.stmt);
        if (writes) unfenced.write = step.stmt->loc;
        if (reads) unfenced.read = step.stmt->loc;
      }
    }
    fence();
    return seq(std::move(stmts));
  }

 private:
  /// Copies that signal an mbarrier are never awaited by their writers, so the readers fence instead.
  void note_landings(const Body& root) {
    BufferSet signalled;
    walk_exprs(root.stmt, [&](const Expr& e) {
      if (e->op == Op::CpAsyncArrive) signalled.insert(storage_of(e->args[0]->buffer));
    });
    walk(root, [&](const Step& step) {
      const Expr wait = as_call(step.stmt, Op::MbarWait);
      const bool lands =
          wait ? signalled.contains(storage_of(wait->args[0]->buffer)) : awaited_engine(step.stmt) == Engine::CpAsync;
      if (lands) writers_.insert(step.index);
    });
  }

  static bool holds_any(const Step& step, const std::set<int>& indices) {
    const auto next = indices.lower_bound(step.index);
    return next != indices.end() && step.holds(*next);
  }

  bool exposes_writes(const Step& step) const {
    return holds_any(step, proxy_users_) || contains_op(step.stmt, {Op::MbarWait}) || exposes_reads(step);
  }

  /// A wait tells nobody that a tile is free.
  bool exposes_reads(const Step& step) const {
    const Effects effects = effects_of(step.stmt);
    const auto signals = [](const Expr& e) {
      return (is_synchronization(e->op) && e->op != Op::MbarWait) || e->op == Op::FenceProxyAsync ||
             (is_atomic(e->op) && !is_zero(e->args.back()));
    };
    return holds_any(step, bulk_loads_) || effects.jumps || (effects.opaque && externs_may_copy_) ||
           any_expr(step.stmt, signals);
  }

  bool externs_may_copy_ = false;
  // Steps, by index.
  std::set<int> writers_;  ///< A fence is due after these,
  std::set<int> readers_;  ///< and these.
  std::set<int> proxy_users_;
  std::set<int> bulk_loads_;
};

}  // namespace

Stmt with_proxy_fences(const Kernel& kernel, const Body& root) { return Fences(kernel, root).place(root); }

}  // namespace tw
