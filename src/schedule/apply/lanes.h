// One lane speaks for its warp.
#pragma once

#include "ir/function.h"

namespace tw {

inline Expr is_first_lane(const Kernel& kernel) { return eq(kernel.thread % kWarpSize, 0); }
inline Stmt sync_warp(SourceLoc loc) { return eval(loc, Op::SyncWarp, {make_int(0xffffffff, kUInt32)}); }

}  // namespace tw
