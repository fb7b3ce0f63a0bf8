// Traced programs, with records added for the simulator. They are then lowered like any other.
#pragma once

#include "ir/function.h"

namespace tw::debug {

/// The label of the Op::Record that `breakpoint()` leaves. Its operand is the breakpoint's number.
inline constexpr std::string_view kBreakpointRecord = "breakpoint";

/// Something that a kernel has a name for.
struct Name {
  std::string text;
  uint64_t id = 0;  ///< Of the variable or buffer.
  Type type;        ///< Of one lane.
  std::vector<int64_t> shape;
  int storage = 0;          ///< The name under which it is recorded: its own, unless it is a view.
  bool is_private = false;  ///< Each thread has its own.
};

/// A line that is about to run.
struct Step {
  SourceLoc loc;
  std::optional<int> breakpoint;
  std::vector<int> names;  ///< Those in scope, oldest first.
};

struct Probed {
  Function function;
  std::vector<Name> names;
  std::vector<Step> steps;
};

/// Afterwards a watched block records each line before it runs, and each value that the line has set. A Parallel loop
/// counts as one line, unless it holds a breakpoint.
Probed with_line_probes(const Function& traced);

/// Afterwards each read of a tensor that falls outside it is recorded.
Function with_bounds_probes(const Function& traced);

}  // namespace tw::debug
