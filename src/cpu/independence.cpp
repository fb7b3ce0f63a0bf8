#include <algorithm>

#include "arith/scope.h"
#include "cpu/passes.h"
#include "ir/effects.h"

namespace tw::cpu {
namespace {

constexpr int64_t kUnbounded = Range::kHighest;

/// An index, as a part that only the block and the launch decide, and the range of all else.
struct Index {
  Sum of_block;
  Range rest;
};

/// What all accesses to one tensor have in common.
struct Footprint {
  Buffer view;
  std::vector<std::optional<Index>> indices;         ///< Empty where they differ in the block's part.
  std::array<std::optional<int64_t>, 3> only_block;  ///< Along each axis where conditions leave a single one.
  bool is_only_updated = true;                       ///< By atomics, whose order is free.
};

int64_t width_of(const Range& range) {
  int64_t width = 0;
  return range.bounded() && !__builtin_sub_overflow(range.max, range.min, &width) ? width : kUnbounded;
}

/// `span + factor * width`, saturating.
int64_t widened(int64_t span, int64_t factor, int64_t width) {
  int64_t product = 0;
  const bool overflows =
      __builtin_mul_overflow(factor, width, &product) || __builtin_add_overflow(span, product, &span);
  return overflows ? kUnbounded : span;
}

bool is_among(const Expr& e, const Exprs& known) {
  return std::any_of(known.begin(), known.end(), [&](const Expr& other) { return equal(e, other); });
}

/// Afterwards `known` also holds each value whose quotient and remainder it holds.
void join_digits(Exprs& known, const Facts& facts) {
  for (size_t before = 0; before != known.size();) {
    before = known.size();
    for (size_t i = 0; i < before; ++i) {
      const Expr digit = known[i];
      if (digit->op != Op::FloorMod || is_among(digit->args[0], known)) continue;
      if (is_among(facts.simplify(call(Op::FloorDiv, digit->args)), known)) known.push_back(digit->args[0]);
    }
  }
}

class Prover {
 public:
  Prover(const Stmt& body, const Kernel& kernel, Scope top)
      : kernel_(kernel), top_(std::move(top)), effects_(effects_of(body)) {
    walk(body, top_, [&](const Stmt& s, const Scope& scope) {
      for_own_exprs(s, [&](const Expr& e) { visit(e, false, scope.facts); });
    });
  }

  bool run() const {
    return std::all_of(footprints_.begin(), footprints_.end(),
                       [&](const auto& entry) { return entry.second.is_only_updated || is_private(entry.second); });
  }

 private:
  void visit(const Expr& e, bool is_update, const Facts& facts) {
    if (is_access(e) && e->buffer->space == Space::Global && effects_.writes.contains(storage_of(e->buffer)))
      add(e, is_update, facts);
    for (const Expr& arg : e->args) visit(arg, is_atomic(e->op) && arg->op == Op::Address, facts);
  }

  void add(const Expr& access, bool is_update, const Facts& facts) {
    Footprint own{.view = access->buffer, .is_only_updated = is_update};
    for (const Expr& index : access->args) own.indices.emplace_back(split(index, facts));
    for (size_t axis = 0; axis < own.only_block.size(); ++axis)
      own.only_block[axis] = facts.constant(kernel_.block[axis]);

    Footprint& all = footprints_.try_emplace(storage_of(access->buffer), own).first->second;
    all.is_only_updated &= is_update;
    for (size_t axis = 0; axis < own.only_block.size(); ++axis) {
      if (all.only_block[axis] != own.only_block[axis]) all.only_block[axis].reset();
    }
    if (all.view != own.view) all.indices.clear();
    for (size_t d = 0; d < all.indices.size(); ++d) all.indices[d] = merged(all.indices[d], own.indices[d]);
  }

  std::optional<Index> split(const Expr& index, const Facts& facts) const {
    try {
      const Sum whole = facts.sum(index);
      Sum of_block;
      for (const Term& term : whole.terms()) {
        const auto is_outer = [&](const Expr& var) { return var != kernel_.thread && effects_.uses.contains(var); };
        const auto vars = vars_of(term.atom);
        if (is_timeless(term.atom) && std::all_of(vars.begin(), vars.end(), is_outer)) of_block.add(term);
      }
      return Index{of_block, facts.range((whole - of_block).to_expr(kInt64))};
    } catch (const Sum::Overflow&) {
      return std::nullopt;
    }
  }

  static std::optional<Index> merged(const std::optional<Index>& a, const std::optional<Index>& b) {
    if (!a || !b || !(a->of_block - b->of_block).is_constant()) return std::nullopt;
    return Index{a->of_block, {std::min(a->rest.min, b->rest.min), std::max(a->rest.max, b->rest.max)}};
  }

  /// Do an element's indices tell which block touches it?
  bool is_private(const Footprint& footprint) const {
    Exprs known;
    for (const std::optional<Index>& index : footprint.indices) {
      if (index) read_digits(*index, known);
    }
    join_digits(known, top_.facts);
    for (size_t axis = 0; axis < footprint.only_block.size(); ++axis) {
      if (!footprint.only_block[axis] && !is_among(kernel_.block[axis], known)) return false;
    }
    return true;
  }

  /// Adds the atoms that the index's value shows: from the largest factor down, while each outweighs all below it.
  void read_digits(const Index& index, Exprs& known) const {
    std::vector<Term> digits = index.of_block.terms();
    std::erase_if(digits, [&](const Term& term) {
      const auto is_in_term = [&](const Expr& block) { return uses(term.atom, block); };
      return std::none_of(kernel_.block.begin(), kernel_.block.end(), is_in_term);
    });
    std::sort(digits.begin(), digits.end(),
              [](const Term& a, const Term& b) { return std::abs(a.factor) > std::abs(b.factor); });
    for (auto digit = digits.begin(); digit != digits.end(); ++digit) {
      int64_t below = width_of(index.rest);
      for (auto lower = std::next(digit); lower != digits.end(); ++lower)
        below = widened(below, std::abs(lower->factor), width_of(top_.facts.range(lower->atom)));
      if (below >= std::abs(digit->factor)) return;
      known.push_back(digit->atom);
    }
  }

  const Kernel& kernel_;
  const Scope top_;
  const Effects effects_;
  std::map<Buffer, Footprint, ByAge> footprints_;
};

}  // namespace

bool has_independent_blocks(const Stmt& body, const Kernel& kernel, const Scope& top) {
  return Prover(body, kernel, top).run();
}

}  // namespace tw::cpu
