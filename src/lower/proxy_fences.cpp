#include "lower/proxy_fences.h"

#include <algorithm>

#include "ir/effects.h"
#include "lower/shared_accesses.h"

namespace tw {
namespace {

using Engine = SharedAccess::Engine;

class Fences {
 public:
  Fences(const Kernel& kernel, const Body& root) {
    for (const Buffer& buffer : escaping_buffers(root.stmt)) externs_may_read_ |= buffer->space == Space::Shared;
    const std::vector<SharedAccess> accesses = shared_accesses(kernel, root);
    for (const SharedAccess& access : accesses) {
      if (access.by_async_proxy) proxied_.insert(access.storage());
      if (access.engine == Engine::BulkLoad) bulk_loaded_.insert(access.storage());
    }
    BufferSet copied;  // By cp.async, whose writes happen at the wait.
    for (const SharedAccess& access : accesses) {
      if (access.by_async_proxy) readers_.insert(access.step->index);
      const bool changes = access.kind == SharedAccess::Kind::Write || access.kind == SharedAccess::Kind::Atomic;
      if (!changes || access.by_async_proxy || !reaches_proxy(kernel, access.storage())) continue;
      if (access.engine == Engine::CpAsync) {
        copied.insert(access.storage());
      } else {
        writers_.insert(access.step->index);
      }
    }
    if (copied.empty()) return;
    // Copies that signal an mbarrier are never awaited by their writers, so the readers fence instead.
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

  /// One fence serves a run of writes: it comes just before whatever could let the proxy see them.
  Stmt place(const Body& body) const {
    Stmts stmts;
    std::optional<SourceLoc> unfenced;
    const auto fence = [&] {
      if (unfenced) stmts.push_back(eval(*unfenced, Op::FenceProxyAsync));
      unfenced.reset();
    };
    for (const Step& step : body.steps) {
      if (as_call(step.stmt, Op::FenceProxyAsync)) unfenced.reset();
      const bool writes = holds_any(step, writers_), exposes = (unfenced || writes) && may_expose(step);
      if (exposes) fence();
      if (writes && exposes && !step.bodies.empty()) {
        auto inner = step.bodies.begin();
        stmts.push_back(map_bodies(step.stmt, [&](const Stmt&) { return place(*inner++); }));
      } else {
        stmts.push_back(step.stmt);
        if (writes) unfenced = step.stmt->loc;
      }
    }
    fence();
    return seq(std::move(stmts));
  }

 private:
  bool reaches_proxy(const Kernel& kernel, const Buffer& storage) const {
    if (proxied_.contains(storage) && kernel.placement(storage).ordering != Placement::Ordering::Scheduled) return true;
    return std::any_of(bulk_loaded_.begin(), bulk_loaded_.end(),
                       [&](const Buffer& other) { return other != storage && share_bytes(kernel, storage, other); });
  }

  static bool holds_any(const Step& step, const std::set<int>& indices) {
    const auto next = indices.lower_bound(step.index);
    return next != indices.end() && step.holds(*next);
  }

  bool may_expose(const Step& step) const {
    const Effects effects = effects_of(step.stmt);
    return holds_any(step, readers_) || effects.synchronizes || (effects.opaque && externs_may_read_) ||
           effects.jumps || contains_op(step.stmt, {Op::FenceProxyAsync});
  }

  BufferSet proxied_;
  BufferSet bulk_loaded_;
  bool externs_may_read_ = false;
  std::set<int> writers_;  ///< Steps, by index, after which a fence is due.
  std::set<int> readers_;  ///< Steps that use the asynchronous proxy.
};

}  // namespace

Stmt with_proxy_fences(const Kernel& kernel, const Body& root) { return Fences(kernel, root).place(root); }

}  // namespace tw
