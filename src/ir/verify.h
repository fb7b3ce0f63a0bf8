// What is legal at each level, beyond what the constructors check.
#pragma once

#include "ir/function.h"

namespace tw {

enum class Level {
  /// Variables and buffers are used only where they are bound, and never bound again there; a Break or Continue has
  /// a loop. This is all that a block of one thread needs.
  Scoped,
  /// Also: a Parallel loop holds no collective operation, and no Break leaves one.
  Tile,
  /// Also: no tile operation, fragment or other construct marked "tile IR only"; every buffer that is accessed has rank
  /// 0 or 1, and every index is a physical offset that needs no check; every shared buffer has its offset.
  Thread,
};

/// Throws KernelError at the first statement that is not legal at `level`.
void verify(const Function& function, Level level);

}  // namespace tw
