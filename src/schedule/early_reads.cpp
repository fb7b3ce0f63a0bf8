// What a consumer loads for itself takes longer to come than a product takes to run. So it asks before it waits for the
// product's tiles, and keeps the values in registers meanwhile.

#include <algorithm>

#include "arith/speculation.h"
#include "layout/access.h"
#include "layout/indices.h"
#include "layout/tables.h"
#include "schedule/steps.h"

namespace tw {
namespace {

constexpr int kMostRegisters = 4;  ///< For one load.

/// Does every iteration make every load that the body spells?
bool is_straight(const Parallel& loop) {
  const Stmts members = statements_of(loop.body);
  return std::all_of(members.begin(), members.end(), [](const Stmt& s) { return as<Let>(s) || as<Store>(s); }) &&
         !contains_op(loop.body, {Op::Select, Op::And, Op::Or});
}

/// A loop that fills a fragment, and the load of that fragment which can stand for one of global memory.
struct Fetch {
  Stmt fill;
  Expr value;
  TableRef table;
};

/// Gives each thread all that `element` is in its own iterations of `reader`. Empty if that is much.
std::optional<Fetch> fetch_for(const Stmt& reader, const Expr& element, const Expr& thread) {
  const Parallel& loop = *as<Parallel>(reader);
  Exprs vars, shape;
  for (size_t d = 0; d < loop.vars.size(); ++d) {
    if (!uses(element, loop.vars[d])) continue;
    vars.push_back(loop.vars[d]);
    shape.push_back(loop.extents[d]);
  }
  if (vars.empty()) vars = {0}, shape = {1};  // One element serves the whole loop, and a literal indexes it.
  const Buffer held = make_buffer(element->buffer->name + "_early", element->type, Space::Fragment, shape, reader->loc);
  const FragmentAccess access{.storage = held, .element = linearize(vars, shape), .reached = make_bool(true)};
  const Domain domain{loop.vars, as_ints(loop.extents), thread};
  const std::optional<Table> touched = elements_touched(access, domain, *loop.table);
  std::optional<Table> merged = touched ? merge_columns({}, *touched, kMostRegisters) : std::nullopt;
  if (!merged || !register_of(access, domain, *loop.table, *merged, make_var("r"))) return std::nullopt;

  Parallel fill{.extents = shape, .table = share(std::move(*merged))};
  Bindings renamed;
  for (const Expr& var : vars) {
    fill.vars.push_back(make_var("i", var->type));
    if (var->op == Op::Var) renamed[var] = fill.vars.back();
  }
  fill.body = store(reader->loc, held, fill.vars, substitute(element, renamed));
  return Fetch{make_stmt(reader->loc, fill), load(held, vars), fill.table};
}

class Fetcher {
 public:
  Fetcher(Kernel& kernel, const Context& context, const Survey& survey, const Roles& roles)
      : kernel_(kernel), context_(context), survey_(survey), roles_(roles) {}

  Stmt visit(const Stmt& pipelined) {
    Stmts members;
    fetches_.clear();
    for (const Stmt& member : statements_of(as<For>(pipelined)->body)) {
      const Parallel* loop = as<Parallel>(member);
      const Stmt reader =
          loop != nullptr && loop->table && is_straight(*loop) ? move_loads_to(members, member) : member;
      members.push_back(reader);
    }
    if (fetches_.empty()) return pipelined;

    for (const Fetch& fetch : fetches_) kernel_.placements[fetch.value->buffer].table = fetch.table;
    Stmt richer = map_bodies(pipelined, [&](const Stmt&) { return seq(members); });
    if (live_registers_with(pipelined, richer, kernel_) + kWorkingRegisters > roles_.consumer_registers) {
      for (const Fetch& fetch : fetches_) kernel_.placements.erase(fetch.value->buffer);
      context_.report.refused(pipelined->loc, "pipeline", "no register is free for what is read after a product");
      return pipelined;
    }
    for (const Fetch& fetch : fetches_) {
      context_.report.chose(
          fetch.fill->loc, "pipeline",
          format("`{}` holds what this loop reads, from before the product", fetch.value->buffer->name));
    }
    return richer;
  }

 private:
  /// Inserts among `earlier`, ahead of a product, those loads of `reader` that can go there. Returns what is left.
  Stmt move_loads_to(Stmts& earlier, const Stmt& reader) {
    VarSet bound_inside;
    walk_each<Let>(reader, [&](const Stmt&, const Let& let) { bound_inside.insert(let.var); });
    return rewrite_own_exprs(reader, context_.scope(kernel_), [&](const Expr& own, const Scope& inner) {
      return rewrite(own, [&](const Expr& e) {
        if (e->op != Op::Load || e->type != e->buffer->type || e->type.bits() < 8 || !survey_.is_read_only(e->buffer))
          return e;
        const Expr element = map_args(e, [&](const Expr& index) { return inner.facts.expand(index); });
        if (uses_any(element, bound_inside) || !std::all_of(element->args.begin(), element->args.end(), is_speculable))
          return e;
        const Effects effects = effects_of(element);
        const auto place = std::find_if(earlier.rbegin(), earlier.rend(), [&](const Stmt& s) {
                             return conflict(effects_of(s), effects);
                           }).base();
        if (std::none_of(place, earlier.end(), is_wgmma)) return e;
        const std::optional<Fetch> fetch = fetch_for(reader, element, kernel_.thread);
        if (!fetch) return e;
        earlier.insert(place, fetch->fill);
        fetches_.push_back(*fetch);
        return fetch->value;
      });
    });
  }

  Kernel& kernel_;
  const Context& context_;
  const Survey& survey_;
  const Roles& roles_;
  std::vector<Fetch> fetches_;  ///< For the loop at hand.
};

}  // namespace

void read_early(Kernel& kernel, const Context& context, const Survey& survey, const Roles& roles) {
  // Without bounds checks, an assertion may be all that stands before a load.
  if (!context.options.bounds_checks) return;
  Fetcher fetcher(kernel, context, survey, roles);
  kernel.body = rewrite(kernel.body, [&](const Stmt& s) { return is_pipelined(s) ? fetcher.visit(s) : s; });
}

}  // namespace tw
