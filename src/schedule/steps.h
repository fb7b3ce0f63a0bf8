// The scheduler's steps, in the order in which they run. Each leaves a correct program. While they run, the body
// declares no buffer at its top, so a step makes new ones freely.
#pragma once

#include "schedule/loads.h"

namespace tw {

/// The levels of Context::restraint from which each liberty is given up.
inline constexpr int kNoExtraStages = 1, kNoStaging = 2, kNoPersistence = 3, kTwoStages = 4, kNoRings = kMostRestraint;

/// How a block is divided between a producer, which only loads, and the author's threads, which consume.
struct Roles {
  Depths rings;
  int blocks_per_sm = 1;
  int producer_registers = 0;  ///< 0 if both roles keep what they are launched with.
  int consumer_registers = 0;
  bool stages_outputs = false;
  bool persistent = false;
};

/// Changes nothing. Empty if the kernel cannot have a producer.
std::optional<Roles> plan_roles(const Kernel& kernel, const Context& context, const Survey& survey);

/// The producer also brings the small boxes that the work in and after a pipelined loop reads from global memory, if
/// that costs `roles` nothing that matters.
void stream_small_loads(Kernel& kernel, const Context& context, const Survey& survey, Roles& roles);

/// Each warp sends its part of an output tile through shared memory and TMA. Returns whether any does, in which case
/// `await_outputs` must follow.
bool stage_outputs(Kernel& kernel, const Context& context, const Survey& survey);

/// An axis of the grid along which a pipelined loop gets longer or shorter.
struct Slope {
  int axis;
  bool rises;
};
std::optional<Slope> find_slope(const Kernel& kernel, const Context& context);

/// Chooses which of the program's blocks each hardware block runs. Unless `resident` is 0, that many blocks stay on
/// each SM and share out the program's.
void order_blocks(Kernel& kernel, const Context& context, const Survey& survey, int resident);

/// No thread leaves while TMA still reads its staged output.
void await_outputs(Kernel& kernel);

/// Without a producer: the team of a pipelined loop issues its own loads some iterations early.
void pipeline_loops(Kernel& kernel, const Context& context, const Survey& survey);

/// Without a producer: tiles that are loaded once go by cp.async, which takes no registers and so can have them all on
/// their way at once. They are awaited by the first statement that needs one.
void start_loads_together(Kernel& kernel, const Context& context, const Survey& survey);

/// A product moves ahead of the work on the one before, if it does not need that work and the registers allow.
void issue_early(Kernel& kernel, const Context& context, const Roles& roles);

/// Where work after a product reads a few elements of global memory in each thread, they are loaded before it.
void read_early(Kernel& kernel, const Context& context, const Survey& survey, const Roles& roles);

/// The last product of a pipelined loop moves into the next iteration, where the work between products hides it.
/// Returns a body with the same loads in the same order, in which no first trip stands apart.
Stmt rotate_loops(Kernel& kernel, const Context& context, const Survey& survey, const Roles& roles);

/// Each wgmma product becomes asynchronous, and is awaited by the first statement that needs it to be complete.
void delay_waits(Kernel& kernel);

/// Where a loop overlaps products with other work, one warpgroup at a time issues its products.
void take_turns(Kernel& kernel, const Context& context, const Survey& survey, const Roles& roles);

/// An added warpgroup fills the rings by TMA, with the loads of `loading_order`; the author's threads wait for each
/// tile and release it.
void specialize(Kernel& kernel, const Context& context, const Roles& roles, const Stmt& loading_order);

inline BufferSet buffers_of(const Depths& rings) {
  BufferSet buffers;
  for (const auto& [buffer, depth] : rings) buffers.insert(buffer);
  return buffers;
}

inline Expr is_first_lane(const Kernel& kernel) { return eq(kernel.thread % kWarpSize, 0); }
inline Stmt sync_warp(SourceLoc loc) { return eval(loc, Op::SyncWarp, {make_int(0xffffffff, kUInt32)}); }

}  // namespace tw
