#include "lower/vectorize.h"

#include <algorithm>

#include "ir/effects.h"
#include "lower/simplify.h"

namespace tw {
namespace {

/// Each branch that is moved outside the lanes doubles the code.
constexpr int kMostUnswitched = 2;

bool in_memory(const Expr& e) {
  return is_access(e) && (e->buffer->space == Space::Global || e->buffer->space == Space::Shared);
}

/// One element of memory that the body touches in each lane.
struct Stream {
  Expr element;  ///< A Load.
  bool is_read = false;
  bool is_written = false;
  bool is_stored = false;     ///< By an earlier statement.
  bool is_read_back = false;  ///< After that.
  bool is_movable = true;
  Transfer transfer;
  Registers registers;
};

class Vectorizer {
 public:
  Vectorizer(SourceLoc loc, Memory& memory) : loc_(loc), memory_(memory) {}

  int widest_global = 0;
  int widest_shared = 1;

  Stmt run(const Stmt& written, Lanes lanes, Scope scope, int unswitches) {
    const Scope in_lanes = with_lanes(scope, lanes);
    lanes.valid = in_lanes.facts.simplify(lanes.valid);
    if (!uses(lanes.valid, lanes.var) && !is_int(lanes.valid, 1)) {
      const Expr valid = std::exchange(lanes.valid, make_bool(true));
      return when(loc_, valid, run(written, lanes, scope.given(valid), unswitches));
    }
    Stmts body = statements_of(simplified(written, in_lanes)), hoisted;
    hoist_shared_lets(body, hoisted, lanes, scope);
    lanes.whole_warps &= hoisted.empty();
    Stmt code = unswitches < kMostUnswitched ? unswitch(body, lanes, scope, unswitches) : Stmt();
    if (!code) code = stage(body, lanes, scope);
    return seq({seq(hoisted), code});
  }

 private:
  static Scope with_lanes(Scope scope, const Lanes& lanes) {
    scope.facts.bind_range(lanes.var, 0, lanes.count);
    return scope;
  }

  /// Has `e` one value throughout a lane, which is known before the body starts?
  bool is_settled(const Expr& e, const Effects& body, const VarSet& bound) const {
    return e->purity == Purity::Pure && !uses_any(e, bound) && !any_node(e, [&](const Expr& node) {
             return is_access(node) &&
                    (body.opaque || std::any_of(body.writes.begin(), body.writes.end(), [&](const Buffer& written) {
                       return memory_.context().may_overlap(written, node->buffer);
                     }));
           });
  }

  static VarSet bound_in(const Stmt& body) {
    VarSet bound;
    walk_each<Let>(body, [&](const Stmt&, const Let& let) { bound.insert(let.var); });
    walk_each<For>(body, [&](const Stmt&, const For& serial) { bound.insert(serial.var); });
    return bound;
  }

  void hoist_shared_lets(Stmts& body, Stmts& hoisted, const Lanes& lanes, Scope& scope) const {
    if (!is_int(lanes.valid, 1)) return;
    const Effects effects = effects_of(seq(body));
    VarSet bound = bound_in(seq(body));
    bound.insert(lanes.var);
    std::erase_if(body, [&](const Stmt& s) {
      const Let* let = as<Let>(s);
      if (let == nullptr || effects.jumps || !is_settled(let->value, effects, bound)) return false;
      bound.erase(let->var);
      hoisted.push_back(s);
      scope.pass(s);
      return true;
    });
  }

  /// A store under a condition can be wide only where all lanes agree on it.
  Stmt unswitch(const Stmts& body, Lanes lanes, const Scope& scope, int unswitches) {
    const Effects effects = effects_of(seq(body));
    const VarSet bound = bound_in(seq(body));
    const auto found = std::find_if(body.begin(), body.end(), [&](const Stmt& s) {
      const If* branch = as<If>(s);
      return branch != nullptr && is_settled(branch->condition, effects, bound) && any_expr(s, &in_memory) &&
             (is_timeless(branch->condition) || (!uses(branch->condition, lanes.var) && is_int(lanes.valid, 1)));
    });
    // Threads that took different copies of the body would not meet at its shuffles, votes and barriers.
    const auto meets = [](const Expr& e) { return info(e->op).purity == Purity::Ordered || is_synchronization(e->op); };
    if (found == body.end() || any_expr(seq(body), meets)) return {};
    const If& branch = *as<If>(*found);
    const auto taking = [&](const Stmt& arm, const Expr& condition) {
      Stmts chosen = body;
      chosen[found - body.begin()] = arm;
      return run(seq(chosen), lanes, scope.given(condition), unswitches + 1);
    };
    lanes.whole_warps = false;
    if (!uses(branch.condition, lanes.var)) {
      return when(loc_, branch.condition, taking(branch.then_body, branch.condition),
                  taking(branch.else_body, negation(branch.condition)));
    }
    Expr in_all = make_bool(true);
    for (int lane = lanes.count - 1; lane >= 0; --lane)
      in_all = scope.facts.simplify(in_all && substitute(branch.condition, {{lanes.var, lane}}));
    return when(loc_, in_all, taking(branch.then_body, in_all), each_lane(seq(body), lanes));
  }

  Stmt each_lane(const Stmt& body, const Lanes& lanes) const {
    return loop(loc_, lanes.var, lanes.count, when(loc_, lanes.valid, body), For::Kind::Unrolled);
  }

  std::vector<Stream> find_streams(const Stmts& body, const Lanes& lanes, const Scope& scope) const {
    std::vector<Stream> streams;
    const Effects effects = effects_of(seq(body));
    const VarSet bound = bound_in(seq(body));
    const auto note = [&](const Expr& e, bool is_store, bool movable) {
      const Expr element = load(e->buffer, e->args);
      auto stream = std::find_if(streams.begin(), streams.end(),
                                 [&](const Stream& other) { return equal(other.element, element); });
      if (stream == streams.end()) stream = streams.insert(stream, {element});
      (is_store ? stream->is_written : stream->is_read) = true;
      stream->is_read_back |= !is_store && stream->is_stored;
      stream->is_movable &= movable && element->type.lanes == 1 &&
                            std::all_of(e->args.begin(), e->args.end(),
                                        [&](const Expr& index) { return is_settled(index, effects, bound); });
    };
    // A global load may be made early, as its own guard keeps it harmless; nothing else may leave its condition.
    const auto visit = [&](const auto& self, const Expr& e, bool conditional) -> void {
      if (in_memory(e))
        note(e, e->op == Op::Address,
             e->op == Op::Load && e->type.lanes == 1 && (!conditional || e->buffer->space == Space::Global));
      for (const Expr& arg : e->args) self(self, arg, conditional || (is_lazy(e->op) && &arg != &e->args.front()));
    };
    for (const Stmt& top : body) {
      walk(top, [&](const Stmt& s) {
        const Store* write = as<Store>(s);
        if (write == nullptr || !in_memory(write->target))
          return for_own_exprs(s, [&](const Expr& e) { visit(visit, e, s != top); });
        note(write->target, true, s == top && write->value->type.lanes == 1);
        visit(visit, write->value, s != top);
        for (const Expr& index : write->target->args) visit(visit, index, s != top);
      });
      for (Stream& stream : streams) stream.is_stored = stream.is_written;
    }
    const bool unordered = !effects.opaque && !effects.synchronizes && !effects.jumps;
    for (Stream& stream : streams) {
      // A store outside a tensor is dropped, so its value must not come back out of a register.
      if (stream.is_read_back && stream.element->buffer->space == Space::Global)
        stream.is_movable &= is_int(memory_.in_bounds(stream.element, with_lanes(scope, lanes).facts), 1);
      stream.is_movable &= unordered && uses(stream.element, lanes.var) &&
                           std::none_of(streams.begin(), streams.end(), [&](const Stream& other) {
                             return &other != &stream && (other.is_written || stream.is_written) &&
                                    memory_.context().may_overlap(other.element->buffer, stream.element->buffer);
                           });
    }
    return streams;
  }

  /// The registers that `e` names, if they are in lane order and aligned for `width`.
  std::optional<Registers> in_lane_order(const Expr& e, int width, const Lanes& lanes, const Scope& scope) const {
    if (!is_access(e) || e->buffer->space != Space::Local || e->args.empty()) return std::nullopt;
    const Facts facts = with_lanes(scope, lanes).facts;
    const Expr offset = memory_.offset(e, facts), first = substitute(offset, {{lanes.var, 0}});
    if (!is_timeless(offset) || facts.constant(offset - first - lanes.var) != 0 || !facts.divides(width, first))
      return std::nullopt;
    return Registers{memory_.flat(e->buffer), first};
  }

  void note_width(const Expr& element, int width) {
    int& widest = element->buffer->space == Space::Global ? widest_global : widest_shared;
    widest = std::max(widest, width);
  }

  Stmt transfer(const Stream& stream, bool is_store, const Lanes& lanes, const Scope& scope) {
    return emit_transfer(loc_, stream.transfer, stream.element, is_store, stream.registers, lanes, scope, memory_);
  }

  /// A body that only moves an element needs no arithmetic between the transfers, and often no registers of its own.
  Stmt plain_move(const Store& move, std::vector<Stream>& streams, const Lanes& lanes, const Scope& scope) {
    if (move.value->op != Op::Load || move.value->type != move.target->buffer->type) return {};
    const bool from_memory = equal(streams.back().element, move.value);
    const bool to_memory = equal(streams.front().element, load(move.target->buffer, move.target->args));
    if (streams.size() == 2 && from_memory && to_memory) {
      streams[0].registers = streams[1].registers;
      return seq({make_stmt(loc_, Alloc{streams[1].registers.buffer}), transfer(streams[1], false, lanes, scope),
                  transfer(streams[0], true, lanes, scope)});
    }
    if (streams.size() != 1 || from_memory == to_memory || !is_int(lanes.valid, 1)) return {};
    const std::optional<Registers> direct =
        in_lane_order(to_memory ? move.value : move.target, streams[0].transfer.width, lanes, scope);
    if (!direct) return {};
    streams[0].registers = *direct;
    return transfer(streams[0], to_memory, lanes, scope);
  }

  Stmt stage(const Stmts& body, const Lanes& lanes, const Scope& scope) {
    std::vector<Stream> streams = find_streams(body, lanes, scope);
    const Store* move = body.size() == 1 ? as<Store>(body[0]) : nullptr;
    if (lanes.asynchronous && move != nullptr) {
      const bool or_zero = move->value->op == Op::Select && is_zero(move->value->args[2]);
      const Expr from = or_zero ? move->value->args[1] : move->value,
                 wanted = or_zero ? move->value->args[0] : make_bool(true);
      const bool is_move =
          from->op == Op::Load && from->buffer->space == Space::Global && from->type == move->target->buffer->type;
      if (Stmt copy =
              is_move ? emit_async_copy(loc_, from, streams[0].element, wanted, lanes, scope, memory_) : Stmt()) {
        note_width(from, lanes.count);
        return copy;
      }
    }
    for (Stream& stream : streams) {
      if (stream.is_movable) stream.transfer = plan_transfer(stream.element, stream.is_written, lanes, scope, memory_);
      if (uses(stream.element, lanes.var)) note_width(stream.element, stream.transfer.width);
    }
    std::erase_if(streams, [](const Stream& stream) { return stream.transfer.width == 1; });
    if (streams.empty()) return each_lane(seq(body), lanes);
    for (Stream& stream : streams) {
      stream.registers = {memory_.registers(stream.element->buffer->name + "_vec", stream.element->type, lanes.count),
                          0};
    }
    if (move != nullptr) {
      if (Stmt code = plain_move(*move, streams, lanes, scope)) return code;
    }

    Stmts before, after;
    for (const Stream& stream : streams) {
      before.push_back(make_stmt(loc_, Alloc{stream.registers.buffer}));
      if (stream.is_read) before.push_back(transfer(stream, false, lanes, scope));
      if (stream.is_written) after.push_back(transfer(stream, true, lanes, scope));
    }
    const auto to_registers = [&](const auto& self, const Expr& e) -> Expr {
      const auto stream = std::find_if(streams.begin(), streams.end(), [&](const Stream& s) {
        return s.element->buffer == e->buffer && equal(s.element->args, e->args);
      });
      if (stream != streams.end()) return redirect(e, stream->registers.buffer, {lanes.var});
      return map_args(e, [&](const Expr& arg) { return self(self, arg); });
    };
    const Stmt arithmetic = rewrite(seq(body), [&](const Stmt& s) {
      return map_own_exprs(s, [&](const Expr& e) { return to_registers(to_registers, e); });
    });
    return seq({seq(before), each_lane(arithmetic, lanes), seq(after)});
  }

  SourceLoc loc_;
  Memory& memory_;
};

/// The call, if `s` adds a scalar atomically, unordered, to an element of global memory.
Expr plain_addition(const Stmt& s) {
  const Expr add = as_call(s, Op::AtomicAdd);
  const bool is_plain = add && is_zero(add->args[2]) && add->type.lanes == 1 && add->args[0]->op == Op::Address &&
                        add->args[0]->buffer->space == Space::Global;
  return is_plain ? add : Expr();
}

/// The tensors that `body` mentions just once, to add to in a type whose vectors the target can add atomically.
BufferSet only_added_to(const Stmt& body, const Context& context) {
  BufferSet sums;
  walk(body, [&](const Stmt& s) {
    const Expr add = plain_addition(s);
    if (!add) return;
    const bool has_vectors = add->type == kFloat16 || (context.target.has(Feature::WideAtomics) &&
                                                       (add->type == kBFloat16 || add->type == kFloat32));
    const Buffer& tensor = storage_of(add->args[0]->buffer);
    int mentions = 0;
    walk_exprs(body, [&](const Expr& e) { mentions += is_access(e) && storage_of(e->buffer) == tensor ? 1 : 0; });
    if (has_vectors && mentions == 1) sums.insert(tensor);
  });
  return sums;
}

}  // namespace

Vectorized vectorize(SourceLoc loc, const Stmt& body, const Lanes& lanes, const Scope& scope, Memory& memory) {
  Vectorizer vectorizer(loc, memory);
  // Atomic additions are widened as stores would be, and then become additions again.
  const BufferSet sums = only_added_to(body, memory.context());
  const Stmt stores = rewrite(body, [&](const Stmt& s) {
    const Expr add = plain_addition(s);
    const bool is_sum = add && sums.contains(storage_of(add->args[0]->buffer));
    return is_sum ? make_stmt(s->loc, Store{add->args[0], add->args[1]}) : s;
  });
  Stmt code = rewrite_each<Store>(vectorizer.run(stores, lanes, scope, 0), [&](const Stmt& s, const Store& store) {
    if (!sums.contains(storage_of(store.target->buffer))) return s;
    const Expr target = address(store.target->buffer, store.target->args, Access::ReadWrite);
    return eval(s->loc, Op::AtomicAdd, {target, store.value, static_cast<int>(MemoryOrder::Relaxed)});
  });
  const int global = vectorizer.widest_global, shared = vectorizer.widest_shared;
  return {std::move(code), global > 0 ? global : shared, std::max(global, shared) > 1};
}

Stmt inline_index_lets(const Stmt& body) {
  constexpr uint32_t kLargestInlined = 256;
  Bindings values;
  const auto visit = [&](const auto& self, const Stmt& s) -> Stmt {
    if (const Let* let = as<Let>(s)) {
      const Expr value = substitute(let->value, values);
      if ((value->type.is_integer() || value->type.is_bool()) && is_timeless(value) && value->size <= kLargestInlined) {
        values[let->var] = value;
        return nothing();
      }
      values.erase(let->var);
    }
    return map_parts(
        s, [&](const Expr& e) { return substitute(e, values); }, [&](const Stmt& inner) { return self(self, inner); });
  };
  return visit(visit, body);
}

}  // namespace tw
