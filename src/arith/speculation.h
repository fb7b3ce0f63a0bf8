// What may be evaluated ahead of the conditions that guard it.
#pragma once

#include "arith/facts.h"

namespace tw {

/// May threads evaluate `e` that the program does not ask to?
bool is_speculable(const Expr& e);

/// Is some integer divided by a value that `facts` do not show to be other than zero?
bool may_divide_by_zero(const Expr& e, const Facts& facts);
bool may_divide_by_zero(const Stmt& s, const Facts& facts);

}  // namespace tw
