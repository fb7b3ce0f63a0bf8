// Runs thread IR as a GPU would, and reports what a GPU would get wrong in silence.
#pragma once

#include <functional>
#include <map>

#include "ir/function.h"
#include "target/target.h"

namespace tw::sim {

/// Host memory that stands for a tensor: from its first element to the end of its last.
struct Memory {
  void* data = nullptr;
  size_t bytes = 0;
  bool is_bare = false;  ///< Only an address was given. Any of the process's memory may be reached from it.
};

struct Arguments {
  std::map<Buffer, Memory, ByAge> tensors;  ///< Every tensor parameter and scratch buffer.
  /// Every scalar parameter and symbol, as the bits of a value of its type; higher bits are ignored.
  std::map<Expr, uint64_t, ByAge> scalars;
};

/// A fault in the running program. `loc` is the statement that met it; the notes name the other parties.
class SimulationError : public KernelError {
 public:
  SimulationError(std::string fault_kind, SourceLoc where, const std::string& message, std::string way_out = {})
      : KernelError(where, message, std::move(way_out)), kind(std::move(fault_kind)) {}

  /// A stable word: "race", "async", "fence", "unset", "overrun", "misaligned", "divergence", "deadlock", "assert",
  /// "illegal" or "unsupported".
  std::string kind;
};

struct Options {
  int sm_count = 132;
  /// Look for races, missing waits and fences, and unset values. Faults that would stop a GPU are always errors.
  bool checks = true;
  /// If set, receives each distinct race and unset value, which then do not stop the run.
  std::function<void(const SimulationError&)> on_warning;
  /// Receives the output of Op::Print. If unset, it goes to stdout.
  std::function<void(const std::string&)> on_print;
  /// Called many times a second with the blocks that have finished. It may throw to end the run.
  std::function<void(const Kernel&, int64_t finished, int64_t blocks)> on_progress;
};

/// Runs the kernels of `lowered`, which must be legal at Level::Thread, in order. Throws SimulationError; for a program
/// that calls extern code, before anything has run.
void run(const Function& lowered, const Target& target, const Arguments& arguments, const Options& options = {});

}  // namespace tw::sim
