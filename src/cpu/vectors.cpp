#include "cpu/passes.h"

namespace tw::cpu {
namespace {

Type unsigned_of(int bits) {
  switch (bits) {
    case 4: return {Scalar::UInt4};
    case 8: return kUInt8;
    case 16: return {Scalar::UInt16};
    case 32: return kUInt32;
    default: return kUInt64;
  }
}

class Splitter {
 public:
  Stmt statement(const Stmt& s) {
    loc_ = s->loc;
    Stmts lanes;
    if (const Let* let = as<Let>(s); let != nullptr && let->var->type.lanes > 1) {
      vars_[let->var] = bind_lanes(let->var->text, let->value, lanes);
    } else if (const Store* write = as<Store>(s); write != nullptr && write->value->type.lanes > 1) {
      // All the lanes are read before any is written.
      const Exprs values = bind_lanes("lane", write->value, lanes);
      for (int i = 0; i < std::ssize(values); ++i) {
        lanes.push_back(store(loc_, write->target->buffer, indices_of(write->target, i), values[i]));
      }
    } else if (const Eval* call = as<Eval>(s);
               call != nullptr && is_atomic(call->value->op) && call->value->type.lanes > 1) {
      const Expr& target = call->value->args[0];
      const Exprs values = bind_lanes("lane", call->value->args[1], lanes);
      for (int i = 0; i < std::ssize(values); ++i) {
        const Expr element = address(target->buffer, indices_of(target, i), target->access);
        lanes.push_back(eval(loc_, call->value->op, {element, values[i], call->value->args[2]}));
      }
    } else {
      return map_parts(
          s, [&](const Expr& e) { return lane_of(e, 0); }, [&](const Stmt& body) { return statement(body); });
    }
    return seq(std::move(lanes));
  }

 private:
  Exprs bind_lanes(const std::string& name, const Expr& vector, Stmts& lets) {
    Exprs vars;
    for (int i = 0; i < vector->type.lanes; ++i) {
      vars.push_back(make_var(name + std::to_string(i), vector->type.element()));
      lets.push_back(make_stmt(loc_, Let{vars.back(), lane_of(vector, i)}));
    }
    return vars;
  }

  Exprs indices_of(const Expr& access, int lane) {
    if (access->buffer->type.lanes > 1) refuse(loc_, format("`{}`, whose elements are vectors", access->buffer->name));
    Exprs indices;
    for (const Expr& index : access->args) indices.push_back(lane_of(index, 0));
    if (lane > 0) indices.back() = indices.back() + lane;
    return indices;
  }

  /// A scalar has the same value in every lane.
  Expr lane_of(const Expr& e, int lane) {
    const bool is_vector = e->type.lanes > 1;
    if (!is_vector) lane = 0;
    if (is_vector && e->purity == Purity::Effectful) refuse(loc_, "an atomic whose result is a vector");
    switch (e->op) {
      case Op::Var: return is_vector ? vars_.at(e)[lane] : e;
      case Op::Load: return load(e->buffer, indices_of(e, lane));
      case Op::Address: return redirect(e, e->buffer, indices_of(e, 0));
      case Op::Pack: return lane_of(e->args[lane], 0);
      case Op::Lane: return lane_of(e->args[0], static_cast<int>(as_int(e->args[1]).value_or(0)));
      case Op::Cast: return cast(e->type.element(), lane_of(e->args[0], lane));
      case Op::Bitcast: return regroup_bits(e->args[0], e->type.element(), lane);
      default: return map_args(e, [&](const Expr& arg) { return lane_of(arg, lane); });
    }
  }

  /// One lane of `source`, seen as a vector of `type`.
  Expr regroup_bits(const Expr& source, Type type, int lane) {
    const int from = source->type.element_bits();
    const int to = type.bits();
    if (from == to) return bitcast(type, lane_of(source, lane));
    const auto piece = [&](int index) { return cast(kUInt64, bitcast(unsigned_of(from), lane_of(source, index))); };
    const int first = lane * to / from;
    Expr bits = call(Op::Shr, {piece(first), make_int(lane * to % from, kUInt64)});
    for (int i = 1; i * from < to; ++i) {
      bits = call(Op::BitOr, {bits, call(Op::Shl, {piece(first + i), make_int(int64_t{i} * from, kUInt64)})});
    }
    return bitcast(type, cast(unsigned_of(to), bits));
  }

  SourceLoc loc_;
  std::map<Expr, Exprs, ByAge> vars_;
};

}  // namespace

Stmt split_vectors(const Stmt& body) { return Splitter().statement(body); }

}  // namespace tw::cpu
