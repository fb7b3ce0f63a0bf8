// Rotates a loop by one product. With H ending in the first product and T in the last,
//
//     for k { H(k); M(k); T(k) }     becomes     H(0); M(0); for k from 1 { H(k); T(k-1); M1(k); M2(k) }; T(last)
//
// where M2 is the part of M that must wait for T. The tensor cores then run T while M1 works on the result of H.

#include <algorithm>

#include "schedule/steps.h"

namespace tw {
namespace {

struct Parts {
  Stmts head;
  Stmts middle;
  Stmts tail;
};

/// `members`, with the last product last if nothing after it minds.
Stmts sink_last_product(Stmts members) {
  const auto last = std::find_if(members.rbegin(), members.rend(), has_product);
  if (last != members.rend() && !conflict(effects_of(*last), effects_of(seq({last.base(), members.end()})))) {
    std::rotate(last.base() - 1, last.base(), members.end());
  }
  return members;
}

/// Empty unless the body is a run of products, other work, and a last product.
std::optional<Parts> split(const Stmts& members, const BufferSet& picked) {
  if (!is_wgmma(members.back())) return std::nullopt;
  const auto last = members.end() - 1;
  auto head_end = last;
  while (head_end != members.begin() && !has_product(head_end[-1])) --head_end;
  if (head_end == members.begin() || head_end == last || !is_wgmma(head_end[-1])) return std::nullopt;

  // A load goes with the last product if nothing else uses its tile, or changes where it comes from.
  Parts parts;
  std::vector<bool> in_tail(members.size());
  for (const Visit& visit : visits_in(members, picked)) {
    const Effects load = effects_of(members[visit.load]);
    in_tail[visit.load] = visit.first_use + 1 == members.size() &&
                          std::none_of(members.begin() + static_cast<ptrdiff_t>(visit.load) + 1, last,
                                       [&](const Stmt& s) { return conflict(load, effects_of(s)); });
  }
  in_tail.back() = true;
  for (auto at = members.begin(); at != members.end(); ++at) {
    (in_tail[at - members.begin()] ? parts.tail : at < head_end ? parts.head : parts.middle).push_back(*at);
  }
  return parts;
}

/// The tail, with its own copy of each binding that it needs. Null if one cannot be computed again later.
Stmt detach_tail(const Parts& parts, const Survey& survey) {
  Stmts earlier = parts.head;
  earlier.insert(earlier.end(), parts.middle.begin(), parts.middle.end());
  Stmt tail = seq(parts.tail);
  for (auto at = earlier.rbegin(); at != earlier.rend(); ++at) {
    const VarSet needed = effects_of(tail).uses;
    if (const Expr assumption = as_call(*at, Op::Assume);
        assumption && is_timeless(assumption->args[0]) && uses_any(assumption, needed))
      tail = seq({*at, tail});
    const Let* let = as<Let>(*at);
    if (let == nullptr || !needed.contains(let->var)) continue;
    const auto may_change = [&](const Expr& e) { return is_access(e) && !survey.is_read_only(e->buffer); };
    if (let->value->purity != Purity::Pure || any_node(let->value, may_change)) return {};
    tail = seq({*at, tail});
  }
  return with_fresh_vars(tail);
}

/// `middle`, with what conflicts with `tail`, and all that depends on that, last. Null if no work on the results of
/// `head` comes first.
Stmt sink_conflicts(const Stmts& middle, const Effects& head, const Effects& tail) {
  Stmts free, blocked;
  std::vector<Effects> blockers = {tail};
  for (const Stmt& s : middle) {
    Effects effects = effects_of(s);
    if (std::any_of(blockers.begin(), blockers.end(), [&](const Effects& other) { return conflict(effects, other); })) {
      blocked.push_back(s);
      blockers.push_back(std::move(effects));
    } else {
      free.push_back(s);
    }
  }
  return conflict(effects_of(seq(free)), head) ? seq({seq(free), seq(blocked)}) : Stmt();
}

class Rotator {
 public:
  Rotator(const Kernel& kernel, const Context& context, const Survey& survey, const Roles& roles)
      : kernel_(kernel), context_(context), survey_(survey), roles_(roles), picked_(buffers_of(roles.rings)) {}

  /// By their variables: the rotated loops, with a test in place of a first trip of its own.
  std::map<Expr, Stmt, ByAge> unpeeled;

  Stmt rotate(const Stmt& s) {
    For loop = *as<For>(s);
    const SourceLoc loc = s->loc;
    const std::optional<Parts> parts = split(sink_last_product(statements_of(loop.body)), picked_);
    if (!parts) return s;
    const auto refuse = [&](const std::string& why) {
      context_.report.refused(loc, "rotation", "the last product is not overlapped with the next iteration: " + why);
      return s;
    };
    const Effects whole = effects_of(loop.body);
    const auto is_global = [](const Buffer& buffer) { return buffer->space == Space::Global; };
    if (whole.jumps || whole.synchronizes || contains_trait(loop.body, Trait::Shows) ||
        std::any_of(whole.writes.begin(), whole.writes.end(), is_global)) {
      return refuse("the loop has a barrier, a jump or an effect outside the block");
    }
    const Stmt head = seq(parts->head), tail = detach_tail(*parts, survey_);
    if (!tail) return refuse("it uses a value that cannot be computed again there");
    const Effects of_head = effects_of(head), of_tail = effects_of(tail);
    const bool shares_tile = std::any_of(picked_.begin(), picked_.end(), [&](const Buffer& tile) {
      return whole.writes.contains(tile) && of_tail.reads.contains(tile) &&
             (!of_tail.writes.contains(tile) || effects_of(seq(parts->middle)).touches(tile));
    });
    if (shares_tile || conflict(of_head, of_tail)) return refuse("it shares a tile with the earlier work");
    const Stmt middle = sink_conflicts(parts->middle, of_head, of_tail);
    if (!middle) return refuse("all the work between the products must wait for it");

    const Stmt bounds = seq(bind_bounds(loc, loop));
    const auto at = [&](const Stmt& part, const Expr& index) {
      return substitute(with_fresh_vars(part), {{loop.var, index}});
    };
    For steady = loop;
    steady.start = loop.start + 1;
    steady.body = seq({head, at(tail, loop.var - 1), middle});
    // The last tail stands apart, so that a tile which only the heads read is released before it.
    const Expr runs = lt(loop.start, loop.stop);
    const Stmt last = when(loc, runs, at(tail, loop.stop - 1));
    const Stmt rotated =
        seq({when(loc, runs, seq({at(seq({head, seq(parts->middle)}), loop.start), make_stmt(loc, steady)})), last});

    const int live = live_registers_with(s, rotated, kernel_);
    // Such a loop computes few addresses, as the producer has them.
    if (live + kWorkingRegisters / 2 > roles_.consumer_registers) {
      return refuse(format("the tiles would take {} of a thread's {} registers", live, roles_.consumer_registers));
    }
    context_.report.chose(loc, "rotation",
                          format("the product into `{}` runs during the next iteration's work",
                                 as<Gemm>(parts->tail.back())->acc.buffer()->name));
    loop.body = seq({head, when(loc, lt(loop.start, loop.var), at(tail, loop.var - 1)), middle});
    unpeeled[loop.var] = seq({bounds, make_stmt(loc, loop), last});
    return seq({bounds, rotated});
  }

 private:
  const Kernel& kernel_;
  const Context& context_;
  const Survey& survey_;
  const Roles& roles_;
  BufferSet picked_;
};

}  // namespace

Stmt rotate_loops(Kernel& kernel, const Context& context, const Survey& survey, const Roles& roles) {
  Rotator rotator(kernel, context, survey, roles);
  const Stmt written = kernel.body;
  kernel.body = rewrite(written, [&](const Stmt& s) { return is_pipelined(s) ? rotator.rotate(s) : s; });
  return rewrite_each<For>(written, [&](const Stmt& s, const For& loop) {
    return rotator.unpeeled.contains(loop.var) ? rotator.unpeeled.at(loop.var) : s;
  });
}

}  // namespace tw
