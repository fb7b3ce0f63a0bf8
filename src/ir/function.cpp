#include "ir/function.h"

#include "ir/visit.h"

namespace tw {

const Placement& Kernel::placement(const Buffer& buffer) const {
  static const Placement unplaced;
  const auto found = placements.find(storage_of(buffer));
  return found == placements.end() ? unplaced : found->second;
}

Exprs symbols_of(const Function& function) {
  VarSet seen;
  for (const Param& param : function.params) {
    if (param.scalar) seen.insert(param.scalar);
  }
  Exprs symbols;
  for (const Param& param : function.params) {
    if (!param.tensor) continue;
    for (const Exprs* list : {&param.tensor->shape, &param.tensor->strides}) {
      for (const Expr& e : *list) {
        walk(e, [&](const Expr& node) {
          if (node->op == Op::Var && seen.insert(node).second) symbols.push_back(node);
        });
      }
    }
  }
  return symbols;
}

}  // namespace tw
