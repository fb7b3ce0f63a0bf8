// Multi-buffering: room for several of a buffer's tiles.
#pragma once

#include "ir/function.h"

namespace tw {

class MultiBuffer {
 public:
  /// Adds its placement to `kernel`. One of depth 1 is the buffer itself.
  MultiBuffer(const Buffer& tile, int depth, Kernel& kernel);

  const Buffer& slots() const { return slots_; }
  /// `s`, with each mention of the tile's buffer made to the slot `slot`.
  Stmt redirect_to(const Expr& slot, const Stmt& s) const;

 private:
  Buffer tile_;
  Buffer slots_;
};

}  // namespace tw
