// The values of one call, and the integer expressions that are computed from them.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "ir/expr.h"

namespace tw::runtime {

/// A parameter, scratch buffer or symbol during a call.
struct Slot {
  int64_t value = 0;  ///< An address, an integer or a float's bits. A kernel takes the low bytes, in place.
  bool bound = false;
  uintptr_t begin = 0;  ///< The bytes that a tensor spans, if any.
  uintptr_t end = 0;

  void* pointer() const { return reinterpret_cast<void*>(value); }
};

struct Frame {
  std::vector<Slot> slots;
  int sm_count = 1;
};

using SlotNumbers = std::map<Expr, int, ByAge>;

/// An expression over the slots of a frame. Most are a literal or one symbol, and cost no walk of a tree.
class Formula {
 public:
  Formula(Expr expr, const SlotNumbers& numbers);

  const Expr& expr() const { return expr_; }
  /// Empty while a variable is unbound, and for an expression that is no integer function of the slots.
  std::optional<int64_t> try_value(const Frame& frame) const {
    if (constant_) return constant_;
    if (symbol_ >= 0) return frame.slots[symbol_].bound ? std::optional(frame.slots[symbol_].value) : std::nullopt;
    return walk_tree(frame);
  }
  int64_t value(const Frame& frame) const;

  /// Binds the one unbound variable, if the formula is linear in it, so as to come nearest to `wanted`.
  /// Returns its slot, or -1 if nothing was bound.
  int solve(Frame& frame, int64_t wanted) const;
  /// Binds each unbound variable to zero.
  void zero_unbound(Frame& frame) const;

 private:
  struct Variable {
    Expr var;
    int slot;
    bool linear;
  };
  std::optional<int64_t> walk_tree(const Frame& frame) const;

  Expr expr_;
  std::optional<int64_t> constant_;
  int symbol_ = -1;
  std::vector<Variable> variables_;
};

using Formulas = std::vector<Formula>;
Formulas make_formulas(const Exprs& exprs, const SlotNumbers& numbers);

}  // namespace tw::runtime
