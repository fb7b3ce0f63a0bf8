// The widest instruction that moves the elements of one access, over the lanes of a vector loop.
#pragma once

#include "lower/memory.h"

namespace tw {

/// The iterations that one thread runs together.
struct Lanes {
  Expr var;
  int count = 1;
  Expr valid = make_bool(true);  ///< False for a lane that is no iteration.
  bool whole_warps = false;      ///< Every thread of each warp is here, with a valid iteration in every lane.
  bool stores_in_all = true;     ///< No condition will be put around the stores.
  bool asynchronous = false;     ///< As Parallel::asynchronous.
  bool in_parallel = false;      ///< They are of a Parallel loop, so none touches memory that another writes.
};

struct Transfer {
  enum class Kind : uint8_t { Vector, Matrix, TransposedMatrix };
  Kind kind = Kind::Vector;
  int width = 1;  ///< Lanes to an instruction.
  Expr chunk;     ///< The variable that counts the instructions.
  Expr offset;    ///< What this thread gives instruction `chunk`.
};

/// `element` is a Load; `is_store` says that it will be written too. The width is 1 if nothing wider is proved.
Transfer plan_transfer(const Expr& element, bool is_store, const Lanes& lanes, const Scope& scope,
                       const Memory& memory);

/// An instruction for each lane.
Transfer scalar_transfer(const Expr& element, const Lanes& lanes, const Scope& scope, const Memory& memory);

/// The registers that hold a vector's lanes: `buffer[first + lane]`.
struct Registers {
  Buffer buffer;
  Expr first;

  Expr at(const Expr& lane, int count = 1) const { return load(buffer, {first + lane}, count); }
};

/// Moves every lane of `element` that is valid and in bounds; the others load the safe value.
Stmt emit_transfer(SourceLoc loc, const Transfer& transfer, const Expr& element, bool is_store,
                   const Registers& registers, const Lanes& lanes, const Scope& scope, Memory& memory);
/// The same from global straight to shared memory, by cp.async, with zeros unless `wanted`; null if that cannot be
/// done.
Stmt emit_async_copy(SourceLoc loc, const Expr& from, const Expr& to, const Expr& wanted, const Lanes& lanes,
                     const Scope& scope, Memory& memory);

}  // namespace tw
