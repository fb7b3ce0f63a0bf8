// Whether a buffer on the chip is written before it is read.
#pragma once

#include "arith/scope.h"

namespace tw {

struct UnsetRead {
  SourceLoc loc;
  bool certain = false;  ///< No write can have come before it.
};

/// The first read in `s` that is not proved to follow a write, within `s`, of the elements that it reads.
std::optional<UnsetRead> find_unset_read(const Stmt& s, const Buffer& storage, const Scope& scope);

}  // namespace tw
