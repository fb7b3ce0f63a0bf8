// The loads that may run ahead of their place in the program, and the rings that hold their tiles meanwhile.
#pragma once

#include "schedule/survey.h"

namespace tw {

/// The box that `element`, an access at the top of a Parallel loop's body, covers with one axis for each variable.
std::optional<Region> box_of(const Expr& element, const Stmt& parallel, const Scope& scope);

/// A serial loop that loads a tile and multiplies becomes pipelined. In pipelined loops, a Parallel loop that only
/// loads a tile becomes a Copy, or else a gather with a single store.
void recognize_loads(Kernel& kernel, const Context& context, const Survey& survey);

/// The shared buffers that only ever hold a tile just loaded: every write is a plain Copy or a gather that fills the
/// buffer from memory that the kernel never changes, and every read follows one in the same sequence, with no jump
/// between.
BufferSet pick_loads(const Kernel& kernel, const Context& context, const Survey& survey);

/// The buffer that `s` fills, if `s` is a load of one of `picked`; else null.
Buffer loaded_by(const Stmt& s, const BufferSet& picked);

/// The life of one tile, as positions in a sequence of statements.
struct Visit {
  Buffer buffer;
  size_t load;
  size_t first_use;
  size_t last_use;
};

/// The visits of `picked` buffers that start among `members` themselves, in the order of their loads.
std::vector<Visit> visits_in(const Stmts& members, const BufferSet& picked);

/// Calls `visitor` with the members of `body`, and then of every body inside it.
void for_each_sequence(const Stmt& body, Callback<void(const Stmts&)> visitor);

/// Makes the bounds of `loop` safe to evaluate again, and returns the bindings that must precede it.
Stmts bind_bounds(SourceLoc loc, For& loop);

/// Room for several of a buffer's tiles.
class Ring {
 public:
  /// Adds the ring's placement to `kernel`. A ring of depth 1 is the buffer itself.
  Ring(const Buffer& tile, int depth, Kernel& kernel);

  /// `s`, with each mention of the tile's buffer made to the ring's slot `slot`.
  Stmt redirect_to(const Expr& slot, const Stmt& s) const;

 private:
  Buffer tile_;
  Buffer slots_;
};

/// How many tiles each ring holds.
using Depths = std::map<Buffer, int, ByAge>;

/// An estimate of the shared memory that `kernel` needs once it has these rings. A buffer that is first used after all
/// the rings' last use may take their bytes, unless the body `repeats`.
int64_t shared_bytes_with(const Depths& rings, const Kernel& kernel, bool repeats);

}  // namespace tw
