// Independent iterations in one thread: memory is moved in wide pieces, to and from registers, and the arithmetic in
// between stays scalar, so it may be anything.
#pragma once

#include "lower/transfer.h"

namespace tw {

struct Vectorized {
  Stmt code;
  int width = 1;             ///< Of the widest access to global memory, or to shared if there is none to global.
  bool is_wide = false;      ///< Is any access wider than an element?
  bool is_coalesced = true;  ///< If not, adjacent elements of global memory go one by one, and fewer lanes do better.
  bool loads_are_pinned = false;  ///< A guard or a store keeps the device compiler from making global loads earlier.

  // If the loads were asked for apart:
  Stmt loads = nothing();        ///< Reads of global memory, which must run before `code`.
  std::vector<Buffer> carriers;  ///< The registers that they fill, which the caller declares.
};

/// Runs `body` for each lane. `scope` does not know the lanes' variable.
Vectorized vectorize(SourceLoc loc, const Stmt& body, const Lanes& lanes, const Scope& scope, Memory& memory,
                     bool loads_apart = false);

/// `body` with its integer Lets written out in place, so that indices show how they depend on the loop.
Stmt inline_index_lets(const Stmt& body);

}  // namespace tw
