// Expanding a loop whose statements are in stages.
#pragma once

#include "schedule/analysis/loop_graph.h"

namespace tw {

/// A trip of the pipelined loop runs `stmt` for the iteration `stage` before its own: at most one before, or any number
/// after. One that runs ahead must itself test that its iteration exists.
struct Staged {
  Stmt stmt;
  int stage = 0;
  bool is_steady_only = false;  ///< It belongs only in trips that run every stage.
};

/// `loop` with `statements` for its body, in that order, and with the prologue and epilogue that its stages need. No
/// stage uses another's variables.
Stmt expand_pipeline(SourceLoc loc, For loop, const std::vector<Staged>& statements);

/// The loop of `graph`, as `schedule` has it.
Stmt pipelined(const Stmt& loop, const LoopGraph& graph, const LoopSchedule& schedule, const Kernel& kernel);

/// What the consumer does once, at its start, so that ping-pong can begin.
Stmt first_turn(const Kernel& kernel, const Schedule& schedule);

}  // namespace tw
