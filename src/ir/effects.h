// What a statement reads and writes. Every pass that moves, repeats or drops code asks here.
#pragma once

#include "ir/visit.h"

namespace tw {

struct Effects {
  BufferSet reads;            ///< By storage, never by view.
  BufferSet writes;           ///< Likewise.
  VarSet uses;                ///< Variables bound outside.
  VarSet binds;               ///< Variables that stay bound afterwards.
  bool opaque = false;        ///< Calls code that may touch anything.
  bool synchronizes = false;  ///< Waits for, or signals, other threads.
  bool jumps = false;         ///< May leave by a Jump whose loop is outside.

  bool touches(const Buffer& storage) const { return reads.contains(storage) || writes.contains(storage); }
};

Effects effects_of(const Stmt& s);
Effects effects_of(const Expr& e);

/// Might swapping two neighbouring statements change the program? Distinct buffers are taken not to overlap.
bool conflict(const Effects& a, const Effects& b);

/// The storage whose address reaches code that we cannot see into, so that its layout is observable.
BufferSet escaping_buffers(const Stmt& s);

/// The shared storage that other blocks of the cluster write, at times that only the author's waits order.
BufferSet remote_buffers(const Stmt& s);

/// Does `op` wait for, or signal, other threads?
inline bool is_synchronization(Op op) { return has_trait(op, Trait::Syncs); }
/// Does `s` hold an operation with any of `traits`?
bool contains_trait(const Stmt& s, Trait traits);
/// Must a whole team reach `s` itself?
bool is_collective(const Stmt& s);

}  // namespace tw
