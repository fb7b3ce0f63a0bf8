#include <algorithm>

#include "debug/probes.h"
#include "ir/effects.h"
#include "ir/tile_ops.h"
#include "layout/indices.h"
#include "sim/simulator.h"

namespace tw::debug {
namespace {

Expr as_breakpoint(const Stmt& s) {
  const Expr record = as_call(s, Op::Record);
  return record && record->args[0]->text == kBreakpointRecord ? record : Expr();
}

bool has_static_shape(const Buffer& buffer) {
  return buffer->space != Space::Global && std::all_of(buffer->shape.begin(), buffer->shape.end(), as_int);
}

bool is_parallel(const Stmt& s) { return as<Parallel>(s) != nullptr; }

/// Until it is finalised, a reducer holds nothing that can be read.
BufferSet open_reducers(const Stmt& s) {
  BufferSet reducers;
  walk_exprs(s, [&](const Expr& e) {
    if (e->op == Op::ReducerInit || e->op == Op::ReducerUpdate) reducers.insert(storage_of(e->args[0]->buffer));
  });
  return reducers;
}

class Prober {
 public:
  explicit Prober(Probed& probed) : probed_(probed) {}

  Stmt kernel_body(const Kernel& kernel, const Exprs& launch_values) {
    Exprs given = launch_values;
    given.insert(given.end(), kernel.block.begin(), kernel.block.end());
    for (const HostLoop& loop : kernel.loops) given.push_back(loop.var);
    given.push_back(kernel.thread);
    return body(kernel.body, kernel.loc, given);
  }

 private:
  int add_name(Name name) {
    const int number = static_cast<int>(probed_.names.size());
    if (name.storage < 0) name.storage = number;
    probed_.names.push_back(std::move(name));
    return number;
  }

  /// A buffer stays in scope from its first mention to the kernel's end.
  int name_of(const Buffer& buffer) {
    if (const auto known = buffers_.find(buffer); known != buffers_.end()) return known->second;
    std::vector<int64_t> shape = static_shape(buffer);
    if (buffer->type.lanes > 1) shape.push_back(buffer->type.lanes);
    const int storage = buffer->base ? name_of(buffer->base) : -1;
    return buffers_[buffer] = add_name({buffer->name, buffer->id, buffer->type.element(), std::move(shape), storage,
                                        buffer->space == Space::Local});
  }

  static Stmt record(SourceLoc loc, int name, const Expr& element, const Expr& value) {
    Stmts lanes;
    for (int i = 0; i < value->type.lanes; ++i) {
      lanes.push_back(eval(loc, Op::Record,
                           {make_string(std::string(sim::kValueRecord)), name, element * int{value->type.lanes} + i,
                            value->type.lanes > 1 ? lane(value, i) : value}));
    }
    return seq(std::move(lanes));
  }

  Stmt record_variable(SourceLoc loc, const Expr& var) {
    if (!var || var->type == kPointer) return nothing();
    const std::vector<int64_t> shape(var->type.lanes > 1 ? 1 : 0, var->type.lanes);
    variables_.push_back(add_name({var->text, var->id, var->type.element(), shape, -1, true}));
    return record(loc, variables_.back(), 0, var);
  }

  Stmt record_element(SourceLoc loc, const Buffer& buffer, const Exprs& indices) {
    const auto is_pure = [](const Expr& index) { return index->purity == Purity::Pure; };
    if (!has_static_shape(buffer) || !std::all_of(indices.begin(), indices.end(), is_pure)) return nothing();
    return record(loc, name_of(buffer), linearize(indices, buffer->shape), load(buffer, indices));
  }

  /// By the team, unless each thread has made all of it.
  Stmt record_region(SourceLoc loc, const Region& region, bool by_each_thread) {
    const Exprs extents = varying_extents(region), vars = index_vars(extents);
    const Stmt one = record_element(loc, region.buffer(), element_at(region, vars));
    if (is_empty(one) || vars.empty()) return one;
    return by_each_thread || region.buffer()->space == Space::Local ? loop_nest(loc, vars, extents, one)
                                                                    : make_stmt(loc, Parallel{vars, extents, one});
  }

  Stmt step(SourceLoc loc, std::optional<int> breakpoint = std::nullopt) {
    Step made{loc, breakpoint, variables_};
    for (const auto& [buffer, name] : buffers_) made.names.push_back(name);
    std::sort(made.names.begin(), made.names.end());
    probed_.steps.push_back(std::move(made));
    return line(loc, static_cast<int>(probed_.steps.size()) - 1);
  }

  static Stmt line(SourceLoc loc, int number) {
    return eval(loc, Op::Record, {make_string(std::string(sim::kLineRecord)), number});
  }

  /// `records`, once the team has finished the statement before.
  static Stmt afterwards(SourceLoc loc, Stmt records) {
    if (is_empty(records)) return records;
    return when(loc, extern_call(kBool, std::string(sim::kIsWatched), {}, true),
                seq({line(loc, -1), std::move(records)}));
  }

  /// What a loop has written on the chip, other than its own cells.
  Stmt record_writes(const Stmt& s) {
    BufferSet written = effects_of(s).writes;
    walk_each<Alloc>(s, [&](const Stmt&, const Alloc& alloc) { written.erase(alloc.buffer); });
    for (const Buffer& reducer : open_reducers(s)) written.erase(reducer);
    Stmts records;
    for (const Buffer& buffer : written) {
      if (has_static_shape(buffer)) records.push_back(record_region(s->loc, whole(buffer), false));
    }
    return afterwards(s->loc, seq(std::move(records)));
  }

  /// What a statement with no body has set.
  Stmt record_results(const Stmt& s) {
    if (const std::vector<const Region*> regions = regions_of(s); !regions.empty()) {
      const Copy* copy = as<Copy>(s);
      const bool by_each = in_parallel_ || is_per_thread(s) || (copy != nullptr && copy->mode == Copy::Mode::Bulk);
      const Stmt records = record_region(s->loc, *regions.back(), by_each);
      return in_parallel_ ? records : afterwards(s->loc, records);
    }
    if (as_call(s, Op::ReducerFinalize)) return record_writes(s);
    Stmts records;
    if (const Store* store = as<Store>(s)) {
      const Expr& target = store->target;
      for (int i = 0; i < store->value->type.lanes / target->buffer->type.lanes; ++i) {
        Exprs indices = target->args;
        if (i > 0) indices.back() = indices.back() + i;
        records.push_back(record_element(s->loc, target->buffer, indices));
      }
    }
    for_own_exprs(s, [&](const Expr& e) {
      if (is_atomic(e->op)) records.push_back(record_element(s->loc, e->args[0]->buffer, e->args[0]->args));
    });
    if (const Let* let = as<Let>(s)) records.push_back(record_variable(s->loc, let->var));
    return seq(std::move(records));
  }

  /// `vars` are those of the Parallel loops around, which are recorded only in the innermost.
  Stmt parallel(const Stmt& s, Exprs vars) {
    Parallel loop = *as<Parallel>(s);
    vars.insert(vars.end(), loop.vars.begin(), loop.vars.end());
    const bool outer = std::exchange(in_parallel_, true);
    const auto inner = [&](const auto& self, const Stmt& part) -> Stmt {
      return is_parallel(part) ? parallel(part, vars) : map_bodies(part, [&](const Stmt& b) { return self(self, b); });
    };
    loop.body = any_stmt(loop.body, &is_parallel) ? inner(inner, loop.body) : body(loop.body, s->loc, vars);
    in_parallel_ = outer;
    return make_stmt(s->loc, std::move(loop));
  }

  Stmt statement(const Stmt& s) {
    if (is_parallel(s)) {
      const bool stops = any_stmt(s, [](const Stmt& part) { return static_cast<bool>(as_breakpoint(part)); });
      return seq({stops ? parallel(s, {}) : s, record_writes(s)});
    }
    if (const For* serial = as<For>(s)) {
      For loop = *serial;
      if (loop.kind == For::Kind::Vectorized) loop.kind = For::Kind::Serial;
      loop.body = body(loop.body, s->loc, {loop.var}, true);
      return make_stmt(s->loc, std::move(loop));
    }
    if (as<If>(s) != nullptr || as<While>(s) != nullptr)
      return map_bodies(s, [&](const Stmt& part) { return body(part, s->loc, {}, as<While>(s) != nullptr); });
    return seq({s, record_results(s)});
  }

  /// `bound` are the variables that the statement at `loc` gives it. A loop comes back to that line, as Python's does.
  Stmt body(const Stmt& s, SourceLoc loc, const Exprs& bound, bool loops = false) {
    const size_t outer = variables_.size();
    Stmts result;
    for (const Expr& var : bound) result.push_back(record_variable(loc, var));
    SourceLoc last;
    for (const Stmt& member : statements_of(s)) {
      if (const Expr marker = as_breakpoint(member)) {
        result.push_back(step(member->loc, marker->args[1]->integer));
        continue;
      }
      const Alloc* alloc = as<Alloc>(member);
      if (alloc != nullptr && has_static_shape(alloc->buffer)) name_of(alloc->buffer);
      const bool acts = alloc == nullptr && as<Comment>(member) == nullptr && !as_call(member, Op::Assume);
      for_own_exprs(member, [&](const Expr& own) {
        walk(own, [&](const Expr& e) {
          if (is_access(e) && has_static_shape(e->buffer)) name_of(e->buffer);
        });
      });
      if (acts && member->loc.known() && std::exchange(last, member->loc) != member->loc)
        result.push_back(step(member->loc));
      result.push_back(acts ? statement(member) : member);
    }
    if (loops) result.push_back(step(loc));
    variables_.resize(outer);
    return seq(std::move(result));
  }

  Probed& probed_;
  std::vector<int> variables_;
  std::map<Buffer, int, ByAge> buffers_;
  bool in_parallel_ = false;
};

}  // namespace

Probed with_line_probes(const Function& traced) {
  Probed probed{traced};
  Exprs launch_values = symbols_of(traced);
  for (const Param& param : traced.params) {
    if (param.scalar) launch_values.push_back(param.scalar);
  }
  for (Kernel& kernel : probed.function.kernels) kernel.body = Prober(probed).kernel_body(kernel, launch_values);
  return probed;
}

}  // namespace tw::debug
