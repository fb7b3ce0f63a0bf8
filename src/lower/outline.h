// A kernel's control flow, with the threads that reach each statement and whether they reach it together.
#pragma once

#include <bitset>

#include "target/context.h"

namespace tw {

using Threads = std::bitset<kMaxThreadsPerBlock>;

inline bool includes(const Threads& all, const Threads& some) { return (some & ~all).none(); }
/// Of a set that is not empty.
int first_thread(const Threads& threads);
bool is_whole_warps(const Threads& threads);
bool is_within_a_warp(const Threads& threads);

struct Step;

/// The kernel's body, an arm of a branch, or the body of a serial loop.
struct Body {
  enum class Lockstep : uint8_t {
    Together,   ///< Its threads all enter or none does, and the hardware has a barrier for them.
    Lifted,     ///< Otherwise; but a barrier can be lifted out to the nearest body that is Together.
    Unordered,  ///< In a loop that threads may run different numbers of times, where no barrier can stand.
  };

  Stmt stmt;
  std::vector<Step> steps;
  Threads threads;  ///< Those that may enter.
  Lockstep lockstep = Lockstep::Together;
};

struct Step {
  Stmt stmt;
  Scope scope;
  Threads threads;  ///< Those that may get here.
  Threads alive;    ///< Those that may not have exited.
  Threads team;     ///< Those that a barrier before this step would join.
  /// Of a branch or serial loop. A Parallel loop is a single step.
  std::vector<Body> bodies;
  bool diverges = false;  ///< A branch whose arms may both be running at once.
  bool is_role = false;   ///< A branch on the thread index whose arms signal or await other threads by hand.
  /// Steps are numbered in program order; this one and those inside it run from `index` to `last`.
  int index = 0;
  int last = 0;

  bool is_loop() const { return bodies.size() == 1; }
  bool is_unordered_loop() const { return is_loop() && bodies[0].lockstep == Body::Lockstep::Unordered; }
  bool is_branch() const { return bodies.size() == 2; }
  bool holds(int position) const { return index <= position && position <= last; }
};

Body outline(const Kernel& kernel, const Context& context);

/// Parents first.
void walk(const Body& body, Callback<void(const Step&)> visitor);
/// Children first. `rewriter` gets each step, and its statement with the bodies already rebuilt.
Stmt rebuild(const Body& body, Callback<Stmt(const Step&, const Stmt&)> rewriter);

}  // namespace tw
