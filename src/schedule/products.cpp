// When wgmma products are issued and awaited.

#include <algorithm>

#include "schedule/steps.h"

namespace tw {
namespace {

/// The products of one sequence that are issued and not yet awaited, oldest first. Each is a group of its own.
class InFlight {
 public:
  void add(const Stmt& product) { products_.push_back(product); }

  /// The wait that must precede `s`, if any.
  Stmt wait_before(const Stmt& s) {
    // A product is its whole warp's, so a barrier among those lanes says nothing of it.
    if (products_.empty() || as_call(s, Op::SyncWarp)) return nothing();
    // ptxas gives up overlapping products if one is in flight across a call, or across a branch that issues another.
    if ((!is_wgmma(s) && has_product(s)) || contains_trait(s, Trait::Shows)) return wait_for_all();
    const Effects effects = effects_of(s);
    size_t count = products_.size();
    const auto may_pass = [&](const Stmt& product) {
      return accumulates_after(product, s) ||
             !(conflict(effects_of(product), effects) || may_clobber_operand(*as<Gemm>(product), effects));
    };
    while (count > 0 && may_pass(products_[count - 1])) --count;
    return wait_for(count);
  }

  Stmt wait_for_all() { return wait_for(products_.size()); }

 private:
  /// Where another buffer holds the same values as an operand in registers, ptxas gives both the same registers, and
  /// then updates that one in place even while the product is reading them.
  static bool may_clobber_operand(const Gemm& product, const Effects& effects) {
    const Buffer& operand = product.a.buffer();
    const auto is_alike = [&](const Buffer& written) {
      const bool in_registers = written->space == Space::Fragment || written->space == Space::Local;
      return in_registers && (written->type == operand->type || written->type == storage_of(operand)->type);
    };
    return operand->space == Space::Fragment && std::any_of(effects.writes.begin(), effects.writes.end(), is_alike);
  }

  /// The hardware orders products of one shape on one accumulator.
  static bool accumulates_after(const Stmt& earlier, const Stmt& later) {
    if (!is_wgmma(later)) return false;
    const Gemm &first = *as<Gemm>(earlier), &second = *as<Gemm>(later);
    const Buffer& acc = first.acc.buffer();
    return second.acc.buffer() == acc && equal(first.acc.start(), second.acc.start()) &&
           equal(first.acc.extents, second.acc.extents) && first.a.buffer()->type == second.a.buffer()->type &&
           storage_of(first.a.buffer()) != storage_of(acc) && storage_of(second.a.buffer()) != storage_of(acc);
  }

  Stmt wait_for(size_t count) {
    if (count == 0) return nothing();
    const SourceLoc loc = products_[count - 1]->loc;
    Exprs operands = {static_cast<int>(products_.size() - count)};
    const auto name = [&](const Region& region, Access access) {
      const Buffer& buffer = region.buffer();
      const auto is_same = [&](const Expr& e) { return e->buffer == buffer; };
      if (std::any_of(operands.begin(), operands.end(), is_same)) return;
      operands.push_back(address(buffer, Exprs(buffer->rank(), 0), access));
    };
    for (size_t at = 0; at < count; ++at) name(as<Gemm>(products_[at])->acc, Access::ReadWrite);
    for (size_t at = 0; at < count; ++at) {
      name(as<Gemm>(products_[at])->a, Access::Read);
      name(as<Gemm>(products_[at])->b, Access::Read);
    }
    products_.erase(products_.begin(), products_.begin() + static_cast<ptrdiff_t>(count));
    return eval(loc, Op::WgmmaWait, std::move(operands));
  }

  Stmts products_;
};

/// Where work follows two products and needs only the second, that one goes first, so the other runs during the work.
Stmts needed_first(Stmts members) {
  for (size_t at = 2; at < members.size(); ++at) {
    if (!is_wgmma(members[at - 2]) || !is_wgmma(members[at - 1]) || is_wgmma(members[at])) continue;
    const Effects first = effects_of(members[at - 2]), second = effects_of(members[at - 1]);
    const Effects work = effects_of(seq({members.begin() + static_cast<ptrdiff_t>(at), members.end()}));
    const auto is_needed = [&](const Stmt& product) {
      return work.touches(storage_of(as<Gemm>(product)->acc.buffer()));
    };
    if (!conflict(first, second) && !is_needed(members[at - 2]) && is_needed(members[at - 1]))
      std::swap(members[at - 2], members[at - 1]);
  }
  return members;
}

Stmt delay_waits_in(const Stmt& body) {
  if (!any_stmt(body, &is_wgmma)) return body;
  InFlight in_flight;
  Stmts members;
  for (const Stmt& member : needed_first(statements_of(body))) {
    members.push_back(in_flight.wait_before(member));
    if (!is_wgmma(member)) {
      members.push_back(map_bodies(member, &delay_waits_in));
      continue;
    }
    Gemm product = *as<Gemm>(member);
    product.asynchronous = true;
    members.push_back(make_stmt(member->loc, std::move(product)));
    in_flight.add(member);
  }
  members.push_back(in_flight.wait_for_all());
  return seq(std::move(members));
}

/// `members`, with the product at `at` right after the product before it, along with the loads and bindings that it
/// needs. Empty if other work is in its way, or if nothing would be gained.
Stmts hoisted(const Stmts& members, size_t at, const BufferSet& picked) {
  size_t after = at;
  while (after > 0 && !has_product(members[after - 1])) --after;
  if (after == 0 || !is_wgmma(members[after - 1])) return {};
  Stmt moved = members[at], passed = nothing();
  for (size_t i = at; i-- > after;) {
    const Stmt& s = members[i];
    const Effects effects = effects_of(s);
    if (!conflict(effects, effects_of(moved))) {
      passed = seq({s, passed});
    } else if ((as<Let>(s) != nullptr && is_timeless(as<Let>(s)->value)) || loaded_by(s, picked)) {
      moved = seq({s, moved});
    } else {
      return {};
    }
  }
  if (!conflict(effects_of(passed), effects_of(members[after - 1]))) return {};
  const auto position = [&](size_t index) { return members.begin() + static_cast<ptrdiff_t>(index); };
  return statements_of(
      seq({seq({members.begin(), position(after)}), moved, passed, seq({position(at + 1), members.end()})}));
}

}  // namespace

void issue_early(Kernel& kernel, const Context& context, const Roles& roles) {
  const BufferSet picked = buffers_of(roles.rings);
  kernel.body = rewrite(kernel.body, [&](const Stmt& s) {
    if (!is_pipelined(s)) return s;
    Stmt best = s;
    Stmts members = statements_of(as<For>(s)->body);
    for (size_t at = 0; at < members.size(); ++at) {
      Stmts trial = is_wgmma(members[at]) ? hoisted(members, at, picked) : Stmts();
      if (trial.empty()) continue;
      const Stmt loop = map_bodies(s, [&](const Stmt&) { return seq(trial); });
      if (live_registers_with(s, loop, kernel) + kWorkingRegisters > roles.consumer_registers) continue;
      context.report.chose(members[at]->loc, "overlap", "this product starts before the work on the previous one");
      members = std::move(trial);
      best = loop;
    }
    return best;
  });
}

void delay_waits(Kernel& kernel) { kernel.body = delay_waits_in(kernel.body); }

void take_turns(Kernel& kernel, const Context& context, const Survey& survey, const Roles& roles) {
  const int groups = kernel.thread_count() / kWarpGroupSize;
  if (groups < 2 || groups > 3 || survey.exits) return;
  // Each warpgroup has a barrier, at which it meets the one before. The turn goes round for the whole kernel.
  const Expr group = kernel.thread / kWarpGroupSize;
  const auto meet = [&](SourceLoc loc, Op op, const Expr& owner) {
    return eval(loc, op, {(kNamedBarriers - 1) - owner, 2 * kWarpGroupSize});
  };

  const Stmt body = rewrite_each<For>(kernel.body, [&](const Stmt& s, For loop) {
    if (loop.kind != For::Kind::Pipelined) return s;
    Stmts members = statements_of(loop.body);
    const auto first = std::find_if(members.begin(), members.end(), is_wgmma);
    const auto wait = std::find_if(first, members.end(), [](const Stmt& m) { return as_call(m, Op::WgmmaWait); });
    if (wait == members.end() || is_int(as_call(*wait, Op::WgmmaWait)->args[0], 0)) return s;
    // A barrier of the team, which other shared memory would need, must not fall within a turn. And only a loop with
    // loads is known to make the same trips in every warpgroup.
    const Effects effects = effects_of(loop.body);
    const auto is_ring = [&](const Buffer& buffer) { return roles.rings.contains(buffer); };
    const bool shares = any_expr(loop.body, [&](const Expr& e) {
      return is_access(e) && e->buffer->space == Space::Shared && !is_ring(e->buffer);
    });
    if (shares || effects.synchronizes || std::none_of(effects.writes.begin(), effects.writes.end(), is_ring)) return s;

    loop.body = seq({seq({members.begin(), first}), meet(s->loc, Op::NamedSync, group), seq({first, wait}),
                     meet(s->loc, Op::NamedArrive, (group + 1) % groups), seq({wait, members.end()})});
    context.report.chose(s->loc, "turns", format("{} warpgroups take turns to issue their products", groups));
    return make_stmt(s->loc, std::move(loop));
  });
  if (body == kernel.body) return;
  const SourceLoc loc = kernel.loc;
  kernel.body = seq({when(loc, eq(group, groups - 1), meet(loc, Op::NamedArrive, 0)), body});
}

}  // namespace tw
