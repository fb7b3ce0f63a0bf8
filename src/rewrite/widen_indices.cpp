#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "rewrite/rewrite.h"

namespace tw {
namespace {

constexpr double kLimit = 0x1p31;  ///< Of int32.
/// Any sum with an unknown term may pass the limit by a little. A value that can pass this is more than that.
constexpr double kFarBeyond = 1.5 * kLimit;

/// The values of an integer over the mathematical integers, and what is known of the int32 steps that lead to it.
struct Reach {
  /// What the bounds rest on. That of an operation is the greatest of its operands'.
  enum class Basis : uint8_t {
    Literals,  ///< So the program does get there.
    Unknowns,  ///< Symbols and data, of which only the type is known.
    LongLoop,  ///< The index of a grid or a loop whose extent comes from a product of symbols.
  };
  double low = 0;
  double high = 0;
  Basis basis = Basis::Literals;
  bool may_overflow = false;
  bool far_beyond = false;
  bool divides_far = false;       ///< A value that may be far beyond is taken apart.
  bool shifts_out = false;        ///< A left shift may lose bits.
  bool overflows = false;         ///< In a call that the author must have meant to allow.
  bool always_overflows = false;  ///< Whatever the arguments.

  double magnitude() const { return std::max(-low, high); }
  void inherit(const Reach& operand) {
    basis = std::max(basis, operand.basis);
    may_overflow |= operand.may_overflow;
    far_beyond |= operand.far_beyond;
    divides_far |= operand.divides_far;
    shifts_out |= operand.shifts_out;
    overflows |= operand.overflows;
    always_overflows |= operand.always_overflows;
  }
};

Reach any_value(Type type) {
  const double values = type.is_bool() ? 2 : std::ldexp(1.0, type.bits()), low = type.is_signed() ? -values / 2 : 0;
  return {low, low + values - 1, Reach::Basis::Unknowns};
}

bool is_ring(Op op) { return op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::Neg; }
bool is_division(Op op) { return op >= Op::FloorDiv && op <= Op::TruncMod; }
bool is_choice(Op op) { return op == Op::Min || op == Op::Max || op == Op::Select; }
bool is_bitwise(Op op) {
  return op == Op::Shl || op == Op::Shr || op == Op::BitAnd || op == Op::BitOr || op == Op::BitXor;
}
bool is_step(const Expr& e) {
  return e->type == kInt32 && (is_ring(e->op) || is_division(e->op) || is_choice(e->op) || is_bitwise(e->op));
}

std::pair<double, double> bounds_of(Op op, const Reach& a, const Reach& b) {
  const auto corners = [&](double low, double high) -> std::pair<double, double> {
    return std::minmax({a.low * low, a.low * high, a.high * low, a.high * high});
  };
  const auto quotients = [&](double least, double most) {
    return std::pair(std::floor(std::min(a.low / least, a.low / most)),
                     std::trunc(std::max(a.high / least, a.high / most)));
  };
  const auto power = [](double exponent) { return std::exp2(std::clamp(exponent, 0.0, 31.0)); };
  const bool natural = a.low >= 0 && b.low >= 0;
  switch (op) {
    case Op::Add: return {a.low + b.low, a.high + b.high};
    case Op::Sub: return {a.low - b.high, a.high - b.low};
    case Op::Neg: return {-a.high, -a.low};
    case Op::Mul: return corners(b.low, b.high);
    case Op::Shl: return corners(power(b.low), power(b.high));
    case Op::Shr: return quotients(power(b.low), power(b.high));
    case Op::FloorDiv:
    case Op::TruncDiv:
      return b.low >= 0 ? quotients(std::max(b.low, 1.0), std::max(b.high, 1.0))
                        : std::pair(-a.magnitude(), a.magnitude());
    case Op::FloorMod:
    case Op::TruncMod: return {natural ? 0 : 1 - b.magnitude(), b.magnitude() - 1};
    case Op::Min: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::Max: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case Op::Select: return {std::min(a.low, b.low), std::max(a.high, b.high)};
    default: {
      if (op == Op::BitAnd && (a.low >= 0 || b.low >= 0)) return {0, b.low >= 0 ? b.high : a.high};
      const double bits = std::exp2(std::ceil(std::log2(std::max({-a.low, -b.low, a.high + 1, b.high + 1}))));
      return {natural ? 0 : -bits, bits - 1};
    }
  }
}

/// The product of those extents that are literals.
double literal_size(const Buffer& tensor) {
  double size = 1;
  for (const Expr& extent : tensor->shape) size *= static_cast<double>(as_int(extent).value_or(1));
  return size;
}

class Widening {
 public:
  Widening(Kernel& kernel, const Function& function) : kernel_(kernel) {
    for (const Expr& symbol : symbols_of(function)) {
      know(symbol, {0, any_value(symbol->type).high, Reach::Basis::Unknowns});
    }
    for (const Param& param : function.params) {
      if (param.tensor) note_long_extents(param.tensor);
    }
    for (const Buffer& scratch : function.scratch) note_long_extents(scratch);
  }

  void run() {
    count(kernel_.thread, 0, kernel_.thread_count());
    for (size_t axis = 0; axis < kernel_.grid.size(); ++axis) count(kernel_.block[axis], 0, kernel_.grid[axis]);
    walk(kernel_.body, [&](const Stmt& s) { learn(s); });
    const Stmt body = backwards(kernel_.body);
    if (body == kernel_.body) return;
    kernel_.body = body;
    // A launch computes the grid exactly, and proofs from its extents must not take it for less.
    for (Expr& extent : kernel_.grid) {
      if (extent->type == kInt32 && is_division(extent->op) && reach(extent).far_beyond)
        extent = cast(kInt32, wide(extent, Use::Index));
    }
  }

 private:
  /// In an index, shifts and masks are arithmetic too. Elsewhere they work on the 32 bits that the language gives them.
  enum class Use : uint8_t { Value, Index };

  // What is known.

  void know(const Expr& e, const Reach& known) { known_.insert_or_assign(e.get(), std::pair(e, known)); }

  Reach reach(const Expr& e) {
    if (e->op == Op::Int) return {static_cast<double>(e->integer), static_cast<double>(e->integer)};
    if (const auto found = known_.find(e.get()); found != known_.end()) return found->second.second;
    if (!is_step(e)) return any_value(e->op == Op::Cast && fits(e->args[0]->type) ? e->args[0]->type : e->type);
    // A hash, or a field's sign: what takes a shifted value apart means the 32 bits that are left of it.
    const bool takes_apart = is_division(e->op) || (is_bitwise(e->op) && e->op != Op::Shl && e->op != Op::BitOr);
    const auto operand = [&](const Expr& arg) {
      const Reach whole = reach(arg);
      return takes_apart && whole.shifts_out ? any_value(kInt32) : whole;
    };
    const Reach a = operand(e->args[e->op == Op::Select ? 1 : 0]), b = operand(e->args.back());
    Reach result = a;
    result.inherit(b);
    std::tie(result.low, result.high) = bounds_of(e->op, a, b);
    result.low = std::max(result.low, -0x1p63), result.high = std::min(result.high, 0x1p63);
    if (result.low < -kLimit || result.high >= kLimit) {
      result.may_overflow = true;
      result.shifts_out |= e->op == Op::Shl;
      result.far_beyond |= result.magnitude() > kFarBeyond;
      result.always_overflows |= result.basis == Reach::Basis::Literals;
      result.overflows |= result.basis != Reach::Basis::Unknowns || is_long_extent(e);
    }
    result.divides_far |= a.far_beyond && (is_division(e->op) || e->op == Op::Shr);
    // A part of a flat index counts along one axis only.
    if (!is_ring(e->op)) result.basis = std::min(result.basis, Reach::Basis::Unknowns);
    know(e, result);
    return result;
  }

  static bool fits(Type type) { return type.is_bool() || (type.is_integer() && type.bits() < 32); }

  /// `var` runs from `start` up to `stop`, within its type.
  void count(const Expr& var, const Expr& start, const Expr& stop) {
    const Reach from = reach(start), to = reach(stop), limits = any_value(var->type);
    const bool is_long = to.far_beyond && is_timeless(stop);
    know(var, {std::max(from.low, limits.low), std::clamp(to.high - 1, std::min(from.low, limits.high), limits.high),
               is_long ? Reach::Basis::LongLoop : std::max(from.basis, to.basis)});
  }

  bool needs_wide_counter(const For& loop) {
    const auto is_beyond = [&](const Reach& bound) { return bound.overflows && bound.magnitude() >= kLimit; };
    return loop.var->type == kInt32 && (is_beyond(reach(loop.start)) || is_beyond(reach(loop.stop)));
  }

  void learn(const Stmt& s) {
    if (const Let* let = as<Let>(s); let != nullptr && let->var->type == kInt32) know(let->var, reach(let->value));
    if (const Parallel* loop = as<Parallel>(s)) {
      for (size_t d = 0; d < loop->vars.size(); ++d) count(loop->vars[d], 0, loop->extents[d]);
    }
    const For* loop = as<For>(s);
    if (loop == nullptr) return;
    if (!needs_wide_counter(*loop)) return count(loop->var, loop->start, loop->stop);
    Reach counter = reach(loop->stop);
    counter.inherit(reach(loop->start));
    counter.low = reach(loop->start).low;
    know(loop->var, counter);
  }

  /// May an index along this axis be valid, yet beyond int32? No GPU holds 2^31 rows of more than a few elements.
  bool is_long_axis(const Buffer& tensor, size_t axis) {
    constexpr double kLongestRow = 32;
    const Expr& extent = tensor->shape[axis];
    if (const std::optional<int64_t> length = as_int(extent)) return static_cast<double>(*length) >= kLimit;
    return literal_size(tensor) <= kLongestRow && reach(extent).high > kFarBeyond && extent->type != kUInt32;
  }

  void note_long_extents(const Buffer& tensor) {
    for (size_t axis = 0; axis < tensor->rank(); ++axis) {
      const Expr& extent = tensor->shape[axis];
      if (!is_long_axis(tensor, axis) || !is_step(extent)) continue;
      long_extents_.push_back(extent);
      known_.erase(extent.get());
    }
  }

  bool is_long_extent(const Expr& e) const {
    return std::any_of(long_extents_.begin(), long_extents_.end(),
                       [&](const Expr& long_one) { return equal(long_one, e); });
  }

  // Rewriting.

  bool has_wide_name(const Expr& e) const {
    if (e->op == Op::Var) return twins_.contains({e->id, Use::Index});
    return is_step(e) &&
           std::any_of(e->args.begin(), e->args.end(), [&](const Expr& arg) { return has_wide_name(arg); });
  }

  /// The int32 `e` as an int64, with no step that overflows on the way.
  Expr wide(const Expr& e, Use use) {
    const Reach known = reach(e);
    if (e->type == kInt32 && e->op == Op::Var && known.may_overflow) {
      Expr& twin = twins_[{e->id, use}];
      if (!twin) twin = make_var(e->text, kInt64);
      return twin;
    }
    // Division is dear in 64 bits, so a mere possibility does not widen it.
    const bool is_worthwhile =
        use == Use::Index ? known.overflows || known.far_beyond : known.overflows && !is_bitwise(e->op);
    if (!is_step(e) || !known.may_overflow || !(is_ring(e->op) || is_worthwhile)) return cast(kInt64, exact(e));
    return map_args(e, [&](const Expr& arg) { return arg->type == kInt32 ? wide(arg, use) : exact(arg); });
  }

  Expr exact_access(const Expr& e) {
    Exprs indices = e->args;
    const bool is_huge = literal_size(e->buffer) >= kLimit;
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      Expr& index = indices[axis];
      const Reach known = reach(index);
      const bool widens = is_long_axis(e->buffer, axis) || known.always_overflows || (is_huge && known.divides_far);
      index = widens && index->type == kInt32 ? wide(index, Use::Index) : exact(index);
    }
    return with_args(e, std::move(indices));
  }

  /// `e`, with each part widened whose whole value matters.
  Expr exact(const Expr& e) {
    if (e->args.empty()) return e;
    if (is_access(e) && e->buffer->space == Space::Global) return exact_access(e);
    const Expr& first = e->args.front();
    const auto widened = [&](Use use) {
      Exprs operands;
      for (const Expr& arg : e->args) operands.push_back(wide(arg, use));
      return call(e->op, std::move(operands));
    };
    if (first->type == kInt32) {
      const auto overflows = [&](const Expr& x) { return reach(x).overflows; };
      const bool extends = e->type == kInt64 || e->type == kUInt64;
      if (e->op == Op::Cast && (extends ? reach(first).may_overflow : e->type.is_float() && overflows(first)))
        return cast(e->type, wide(first, has_wide_name(first) ? Use::Index : Use::Value));
      if (is_division(e->op) && overflows(first)) return cast(kInt32, widened(Use::Value));
      if (info(e->op).typing == Typing::Comparison) {
        if (has_wide_name(first) || has_wide_name(e->args[1])) return widened(Use::Index);
        if (overflows(first) || overflows(e->args[1])) return widened(Use::Value);
      }
    }
    return map_args(e, [&](const Expr& arg) { return exact(arg); });
  }

  /// The wide names of `var`, which are then forgotten.
  std::vector<std::pair<Use, Expr>> take_twins(const Expr& var) {
    std::vector<std::pair<Use, Expr>> twins;
    for (const Use use : {Use::Index, Use::Value}) {
      if (auto twin = twins_.extract({var->id, use})) twins.emplace_back(use, twin.mapped());
    }
    return twins;
  }

  /// Names for `source`: `var`, and each of its twins.
  Stmt aliases(const SourceLoc& loc, const Expr& var, const Expr& source) {
    Stmts lets = {make_stmt(loc, Let{var, cast(kInt32, source)})};
    for (const auto& [use, twin] : take_twins(var)) lets.push_back(make_stmt(loc, Let{twin, source}));
    return seq(std::move(lets));
  }

  Stmt with_twins(const Stmt& s, const Let& let) {
    const bool has_twin = twins_.contains({let.var->id, Use::Index}) || twins_.contains({let.var->id, Use::Value});
    if (has_twin && let.value->purity != Purity::Pure) {
      const Expr whole = make_var(let.var->text, kInt64);
      return seq({make_stmt(s->loc, Let{whole, wide(let.value, Use::Value)}), aliases(s->loc, let.var, whole)});
    }
    // The name keeps its own definition, and with it all that can be proved of its other uses.
    Stmts lets;
    for (const auto& [use, twin] : take_twins(let.var))
      lets.push_back(make_stmt(s->loc, Let{twin, wide(let.value, use)}));
    lets.push_back(map_own_exprs(s, [&](const Expr& e) { return exact(e); }));
    return lets.size() == 1 ? lets[0] : seq(std::move(lets));
  }

  /// From the end, so that a name's uses are known when its definition is reached.
  Stmt backwards(const Stmt& s) {
    if (const Seq* members = as<Seq>(s)) {
      Stmts result = members->stmts;
      for (auto member = result.rbegin(); member != result.rend(); ++member) *member = backwards(*member);
      return result == members->stmts ? s : seq(std::move(result));
    }
    if (const Let* let = as<Let>(s)) return with_twins(s, *let);
    if (const For* loop = as<For>(s); loop != nullptr && needs_wide_counter(*loop)) {
      For longer = *loop;
      const Stmt body = backwards(loop->body);
      longer.var = make_var(loop->var->text, kInt64);
      longer.body = seq({aliases(s->loc, loop->var, longer.var), body});
      longer.start = wide(loop->start, Use::Index);
      longer.stop = wide(loop->stop, Use::Index);
      return make_stmt(s->loc, longer);
    }
    const Stmt inside = map_bodies(s, [&](const Stmt& body) { return backwards(body); });
    return map_own_exprs(inside, [&](const Expr& e) { return exact(e); });
  }

  Kernel& kernel_;
  std::unordered_map<const ExprNode*, std::pair<Expr, Reach>> known_;  ///< Each entry keeps its node alive.
  Exprs long_extents_;
  std::map<std::pair<uint64_t, Use>, Expr> twins_;  ///< By the id of the int32 name.
};

}  // namespace

void widen_indices(Kernel& kernel, const Context& context) { Widening(kernel, context.function).run(); }

}  // namespace tw
