// Normal forms for whole statements.
#pragma once

#include "arith/scope.h"

namespace tw {

/// `s` with every expression simplified, without the branches that are never taken and the loops that run once.
Stmt simplified(const Stmt& s, const Scope& scope);

}  // namespace tw
