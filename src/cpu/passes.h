// The steps from a traced kernel to what `emit` prints, in order.
#pragma once

#include "arith/scope.h"
#include "ir/function.h"

namespace tw::cpu {

/// The body as one thread runs it for the whole block: no barriers, no thread index, and every side effect a statement
/// of its own. Throws KernelError for what means nothing without a GPU's threads.
Stmt run_on_one_thread(const Kernel& kernel);

/// Afterwards every value is a scalar.
Stmt split_vectors(const Stmt& body);

/// Afterwards the only tile operation is Parallel, and the only extern calls are to the prelude.
Stmt expand_tile_ops(const Stmt& body);

/// Is it proved that no block of `body`, which has only scalar accesses, touches an element that another writes?
bool has_independent_blocks(const Stmt& body, const Kernel& kernel, const Scope& top);

struct FlatBody {
  Stmt body;
  std::map<Buffer, Buffer, ByAge> buffers;  ///< What stands for each storage that the body mentions.
};

/// Afterwards buffers have rank 0 or 1, every index is an offset that needs no check, and every loop is serial.
FlatBody flatten_accesses(const Stmt& body, const Kernel& kernel, const Facts& facts);

/// Throws the error for `what`, which only a GPU or the simulator can run.
[[noreturn]] void refuse(SourceLoc loc, const std::string& what);

}  // namespace tw::cpu
