#include "arith/facts.h"

#include <numeric>

#include "arith/normalizer.h"
#include "ir/number.h"

namespace tw {
namespace {

/// Past this, a definition stays a name, or chains of them would grow exponentially.
constexpr uint32_t kLargestDefinition = 256;

bool is_pure_index(const Expr& e) { return is_index(e->type) && e->purity == Purity::Pure; }

}  // namespace

const Facts::Known* Facts::find(const Expr& atom) const {
  if (atom->touches_memory) return nullptr;
  const Known* known = known_.get();
  while (known != nullptr && (known->atom->hash != atom->hash || !equal(known->atom, atom))) known = known->older.get();
  return known;
}

void Facts::learn(Known known) {
  known.older = known_;
  known_ = std::make_shared<const Known>(std::move(known));
}

void Facts::bind_range(const Expr& var, const Expr& start, const Expr& stop) {
  const int64_t end = range(stop).max;
  learn({var, {range(start).min, end == Range::kHighest ? end : end - 1}});
  if (!as_int(start)) assume(le(start, var));
  if (!as_int(stop)) assume(lt(var, stop));
}

void Facts::define(const Expr& var, const Expr& value) {
  if (!var->type.is_integer() && !var->type.is_bool()) return;
  Known known{var, range(value)};
  const Expr definition = expand(value);
  if (is_timeless(definition) && definition->size <= kLargestDefinition) known.definition = definition;
  try {
    if (is_pure_index(value)) known.multiple = std::max<int64_t>(Normalizer(*this).multiple(sum(value)), 1);
  } catch (const Sum::Overflow&) {
    known.multiple = 1;
  }
  learn(std::move(known));
}

void Facts::assume_nonnegative(const Sum& sum) {
  if (sum.terms().size() > 1) inequalities_ = std::make_shared<const Inequality>(Inequality{sum, inequalities_});
  if (sum.terms().size() != 1) return;
  const auto& [atom, factor] = sum.terms()[0];
  const Known* old = find(atom);
  Known known = old != nullptr ? *old : Known{atom};
  if (factor > 0) known.range.min = std::max(known.range.min, ceil_div(-sum.constant(), factor));
  if (factor < 0) known.range.max = std::min(known.range.max, floor_div(sum.constant(), -factor));
  learn(std::move(known));
}

void Facts::assume(const Expr& condition) {
  const Expr e = condition->op == Op::Var ? expand(condition) : condition;
  if (e->op == Op::And) {
    for (const Expr& part : e->args) assume(part);
  } else if (e->op == Op::Not && e->args[0]->op == Op::Or) {
    for (const Expr& part : e->args[0]->args) assume(negation(part));
  }
  if (info(e->op).typing != Typing::Comparison || !is_index(e->args[0]->type) || !is_timeless(e)) return;
  try {
    const Expr &a = e->args[0], &b = e->args[1];
    if (const int64_t divisor = literal_divisor(a, Op::FloorMod); divisor != 0 && e->op == Op::Eq && is_int(b, 0)) {
      const Sum n = sum(a->args[0]);
      if (n.terms().size() == 1 && n.constant() % divisor == 0) {
        const Known* old = find(n.terms()[0].atom);
        Known known = old != nullptr ? *old : Known{n.terms()[0].atom};
        known.multiple = std::lcm(known.multiple, divisor / std::gcd(divisor, n.terms()[0].factor));
        learn(std::move(known));
        return;
      }
    }
    const Sum slack = sum(b) - sum(a);
    if (e->op != Op::Ne) assume_nonnegative(slack - Sum(e->op == Op::Lt ? 1 : 0));
    if (e->op == Op::Eq) assume_nonnegative(slack * -1);
    if (e->op == Op::Ne) {
      for (const int sign : {1, -1}) {
        if (Normalizer(*this).range(slack * sign).min == 0) assume_nonnegative(slack * sign - Sum(1));
      }
    }
  } catch (const Sum::Overflow&) {
    return;
  }
}

Expr Facts::simplify(const Expr& e) const { return Normalizer(*this).simplify(e); }

Expr Facts::expand(const Expr& e) const {
  if (e->op != Op::Var) return map_args(e, [&](const Expr& arg) { return expand(arg); });
  const Known* known = find(e);
  return known != nullptr && known->definition ? known->definition : e;
}

bool Facts::proves(const Expr& condition) const { return is_int(simplify(expand(condition)), 1); }

Sum Facts::sum(const Expr& e) const {
  try {
    return is_pure_index(e) ? Normalizer(*this).sum(expand(e)) : as_int(e) ? Sum(e->integer) : Sum(e);
  } catch (const Sum::Overflow&) {
    return Sum(e);
  }
}

Range Facts::range(const Expr& e) const {
  const Normalizer normalizer(*this);
  return is_pure_index(e) ? normalizer.range(sum(e)) : normalizer.range(expand(e));
}

bool Facts::divides(int64_t divisor, const Expr& e) const {
  try {
    return Normalizer(*this).multiple(sum(e)) % divisor == 0;
  } catch (const Sum::Overflow&) {
    return divisor == 1;
  }
}

std::optional<int64_t> Facts::constant(const Expr& e) const {
  const Sum value = sum(e);
  return value.is_constant() ? std::optional(value.constant()) : std::nullopt;
}

}  // namespace tw
