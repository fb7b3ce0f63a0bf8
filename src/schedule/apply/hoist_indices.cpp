// A gather reads the same table entries in every trip of its loop. The device compiler hoists those reads only when no
// bounds check guards them, and otherwise each cp.async waits for one.

#include <algorithm>

#include "ir/tile_ops.h"
#include "schedule/analysis/kernel_facts.h"
#include "schedule/analysis/slice.h"
#include "schedule/apply/passes.h"
#include "target/footprint.h"

namespace tw {
namespace {

/// A quarter of the producer's registers: the device compiler will want as many again for each row's address.
constexpr int64_t kMostHeld = kGatherRegisters / 4;

class Hoister {
 public:
  Hoister(const Stmt& main_loop, const KernelFacts& facts) : facts_(facts), changing_(bound_in(main_loop)) {
    walk_each<Alloc>(main_loop, [&](const Stmt&, const Alloc& alloc) { declared_.insert(alloc.buffer); });
  }

  Stmts arrays;
  Stmts fills;

  /// `s` runs once in each trip, inside the unrolled loops `nest`.
  Stmt visit(const Stmt& s, std::vector<For> nest) {
    if (as<Seq>(s) != nullptr) return map_bodies(s, [&](const Stmt& member) { return visit(member, nest); });
    if (const For* inner = as<For>(s)) {
      if (inner->kind != For::Kind::Unrolled || !is_int(inner->start, 0) || as_int(inner->stop).value_or(0) < 1)
        return s;
      nest.push_back(*inner);
      return map_bodies(s, [&](const Stmt& body) { return visit(body, nest); });
    }
    if (as<Let>(s) == nullptr && !as_call(s, Op::CpAsync)) return s;
    return map_own_exprs(s, [&](Expr own) {
      while (const Expr read = find_read(own, nest)) {
        const Expr held = hold(read, nest, s->loc);
        if (!held) break;
        const auto replace = [&](const auto& self, const Expr& e) -> Expr {
          return equal(e, read) ? held : map_args(e, [&](const Expr& arg) { return self(self, arg); });
        };
        own = replace(replace, own);
      }
      return own;
    });
  }

 private:
  /// The first load of an integer, with the selects that guard it, that `e` makes whatever happens and in every trip.
  Expr find_read(const Expr& e, const std::vector<For>& nest) const {
    const auto is_load = [](const Expr& node) { return node->op == Op::Load; };
    const auto changes = [&](const Expr& node) {
      if (is_access(node)) return !facts_.is_read_only(node->buffer) || declared_.contains(storage_of(node->buffer));
      return changing_.contains(node) &&
             std::none_of(nest.begin(), nest.end(), [&](const For& inner) { return inner.var == node; });
    };
    if (!any_node(e, is_load)) return {};
    const bool chooses = e->op == Op::Select || e->op == Op::And || e->op == Op::Or;
    if ((is_load(e) || chooses) && e->type.is_integer() && e->type.lanes == 1 && e->purity == Purity::Pure &&
        !any_node(e, changes))
      return e;
    for (size_t at = 0; at < (chooses ? 1 : e->args.size()); ++at) {
      if (Expr read = find_read(e->args[at], nest)) return read;
    }
    return {};
  }

  /// Null if no registers are left.
  Expr hold(const Expr& read, const std::vector<For>& nest, SourceLoc loc) {
    Expr position = 0;
    int64_t count = 1;
    for (const For& inner : nest) {
      if (!uses(read, inner.var)) continue;
      position = position * inner.stop + inner.var;
      count *= inner.stop->integer;
    }
    if (held_ + count > kMostHeld) return {};
    held_ += count;
    const Buffer array = make_buffer("gathered", read->type, Space::Local, {count}, loc);
    Stmt fill = store(loc, array, {position}, read);
    for (auto inner = nest.rbegin(); inner != nest.rend(); ++inner) {
      if (uses(read, inner->var)) fill = loop(loc, inner->var, inner->stop, fill, For::Kind::Unrolled);
    }
    arrays.push_back(make_stmt(loc, Alloc{array}));
    fills.push_back(with_fresh_vars(fill));
    return load(array, {position});
  }

  const KernelFacts& facts_;
  VarSet changing_;
  BufferSet declared_;
  int64_t held_ = 0;
};

}  // namespace

void hoist_gather_indices(Kernel& kernel, const Context& context, const Schedule& schedule) {
  const auto is_gathered = [](const Channel& one) {
    return one.engine == Channel::Engine::CpAsync && !one.is_self_filled();
  };
  if (std::none_of(schedule.channels.begin(), schedule.channels.end(), is_gathered)) return;
  const KernelFacts facts = KernelFacts::of(kernel, context);
  kernel.body = rewrite_each<For>(kernel.body, [&](const Stmt& s, For main_loop) {
    const Stmts members = statements_of(main_loop.body);
    const auto arrives = [](const Stmt& member) { return static_cast<bool>(as_call(member, Op::CpAsyncArrive)); };
    if (std::none_of(members.begin(), members.end(), arrives) || effects_of(main_loop.body).jumps ||
        contains_trait(s, Trait::AcrossBlocks))
      return s;
    Hoister hoister(s, facts);
    main_loop.body = hoister.visit(main_loop.body, {});
    return seq({seq(hoister.arrays), when(s->loc, lt(main_loop.start, main_loop.stop), seq(hoister.fills)),
                make_stmt(s->loc, std::move(main_loop))});
  });
}

}  // namespace tw
