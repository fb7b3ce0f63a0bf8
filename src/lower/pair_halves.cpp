#include <algorithm>

#include "lower/lower.h"

namespace tw {
namespace {

/// Iterations 2p and 2p + 1 of one loop, as a single one.
class Pairing {
 public:
  Pairing(const For& loop, const Scope& scope) : pair(make_var(loop.var->text)), var_(loop.var), facts_(scope.facts) {
    facts_.bind_range(pair, 0, loop.stop->integer / 2);
  }

  Expr pair;
  bool gains = false;

  /// Null unless the store is of narrow floats, to adjacent registers.
  Stmt paired(const Stmt& s) {
    const Store& write = *as<Store>(s);
    const Expr target = write.value->type.bits() <= 16 && write.value->type.is_float()
                            ? adjacent(load(write.target->buffer, write.target->args))
                            : Expr();
    return target ? make_stmt(s->loc, Store{target, both(write.value)}) : Stmt();
  }

 private:
  Expr in_lane(const Expr& e, int lane) const { return facts_.simplify(substitute(e, {{var_, pair * 2 + lane}})); }

  Expr adjacent(const Expr& element) const {
    if (element->op != Op::Load || element->buffer->space != Space::Local || element->args.empty()) return {};
    const Expr first = in_lane(element->args[0], 0);
    const bool is_pair = facts_.constant(in_lane(element->args[0], 1) - first) == 1 && facts_.divides(2, first);
    return is_pair ? load(element->buffer, {first}, 2) : Expr();
  }

  Expr both(const Expr& e) {
    if (Expr registers = adjacent(e)) return registers;
    const bool has_paired_form = e->op == Op::Add || e->op == Op::Sub || e->op == Op::Mul || e->op == Op::Min ||
                                 e->op == Op::Max || e->op == Op::Neg || e->op == Op::Abs || e->op == Op::Fma;
    if (has_paired_form && e->type.is_half()) {
      gains = true;
      return map_args(e, [&](const Expr& arg) { return both(arg); });
    }
    if (e->op == Op::Cast && e->args[0]->type == kFloat32) {
      gains = true;
      return cast(e->type.with_lanes(2), pack({in_lane(e->args[0], 0), in_lane(e->args[0], 1)}));
    }
    return pack({in_lane(e, 0), in_lane(e, 1)});
  }

  Expr var_;
  Facts facts_;
};

/// Only stores of scalars to registers, none of which another iteration touches.
bool is_elementwise(const For& loop) {
  const Stmts body = statements_of(loop.body);
  return std::all_of(body.begin(), body.end(), [&](const Stmt& s) {
    const Store* write = as<Store>(s);
    if (write == nullptr || write->value->type.lanes != 1 || write->value->purity != Purity::Pure) return false;
    const Expr& target = write->target;
    return target->buffer->space == Space::Local && uses(target, loop.var) && is_timeless(target->args[0]) &&
           !any_expr(loop.body, [&](const Expr& e) {
             return is_access(e) && storage_of(e->buffer) == storage_of(target->buffer) &&
                    (e->buffer != target->buffer || !equal(e->args, target->args));
           });
  });
}

/// The registers that products read as whole words. Storing half of one would keep its old value alive.
BufferSet product_operands(const Stmt& body) {
  BufferSet operands;
  walk_exprs(body, [&](const Expr& e) {
    if (e->op != Op::Mma && e->op != Op::Wgmma) return;
    for (const Expr& arg : e->args) {
      if (arg->op == Op::Address) operands.insert(storage_of(arg->buffer));
    }
  });
  return operands;
}

}  // namespace

void pair_halves(Kernel& kernel, const Context& context) {
  const BufferSet operands = product_operands(kernel.body);
  kernel.body = rewrite(kernel.body, context.scope(kernel), [&](const Stmt& s, const Scope& scope) -> Stmt {
    const For* serial = as<For>(s);
    if (serial == nullptr || serial->kind != For::Kind::Unrolled || !is_int(serial->start, 0) ||
        as_int(serial->stop).value_or(1) % 2 != 0 || !is_elementwise(*serial))
      return {};
    Pairing pairing(*serial, scope);
    Stmts body = statements_of(serial->body);
    for (Stmt& member : body) {
      member = pairing.paired(member);
      if (!member) return s;
      pairing.gains |= operands.contains(storage_of(as<Store>(member)->target->buffer));
    }
    return pairing.gains ? loop(s->loc, pairing.pair, serial->stop / 2, seq(body), For::Kind::Unrolled) : s;
  });
}

}  // namespace tw
