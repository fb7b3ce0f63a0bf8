// What in a kernel limits the liberties that may be taken with it.
#pragma once

#include "ir/effects.h"
#include "target/context.h"
#include "target/footprint.h"

namespace tw {

struct Survey {
  static Survey of(const Kernel& kernel, const Context& context);

  /// Does nothing in the kernel change what `buffer`, a global one, holds?
  bool is_read_only(const Buffer& buffer) const { return read_only.contains(storage_of(buffer)); }

  BufferSet read_only;
  BufferSet escaping;
  bool communicates = false;  ///< Blocks may wait for one another.
  bool opaque = false;        ///< Some code may read the hardware's indices, and use any barrier.
  bool exits = false;         ///< Threads may leave early.

  // What the author manages by hand, whose counts anything that we add would disturb.
  bool own_barriers = false;  ///< Teams, mbarriers, named barriers, votes of the block or register budgets.
  bool own_async_copies = false;
  bool own_bulk_copies = false;
  bool own_async_products = false;
};

bool is_wgmma(const Stmt& s);
bool has_product(const Stmt& s);
bool is_pipelined(const Stmt& s);

}  // namespace tw
