// The dependences among the statements of a pipelined loop, within an iteration and from one to the next.
#pragma once

#include "schedule/analysis/kernel_facts.h"
#include "schedule/schedule.h"

namespace tw {

/// Statements are numbered as they stand in the body. Each is in one of two stages: a trip of the pipelined loop runs
/// the first for its own iteration, and the second, the lagging ones, for the iteration before.
class LoopGraph {
 public:
  using Order = std::vector<int>;
  using Lagging = std::set<int>;

  /// The graph has a bit for each pair, so a longer body keeps its order.
  static constexpr int kMostStatements = 256;

  /// `tiles` are those that a channel may carry. Each stays in one stage with all its readers.
  LoopGraph(const Stmt& loop, const BufferSet& tiles, const Context& context, const KernelFacts& facts);

  int size() const { return static_cast<int>(members_.size()); }
  const Stmt& operator[](int at) const { return members_[at]; }
  const Effects& effects(int at) const { return effects_[at]; }
  bool is_load(int at) const { return loads_[at]; }
  /// Is it a load, a binding or an assumption, which costs a consumer next to nothing?
  bool is_light(int at) const;
  Order written_order() const;

  /// Must `a` come before `b` in a trip, for a reason that passes through no other statement?
  bool precedes(int a, int b, const Lagging& lagging = {}) const;
  /// Everything that must come after `a` in a trip.
  std::set<int> successors(int a, const Lagging& lagging = {}) const;
  /// The legal order nearest to `wish`: each statement in turn, after whatever must precede it.
  Order sort(const Order& wish, const Lagging& lagging = {}) const;

  /// `seeds`, and all that must lag if they do.
  Lagging with_followers(Lagging seeds) const;
  /// The bindings and assumptions of the first stage that the second makes again for itself, in order.
  std::vector<int> repeated_for(const Lagging& lagging) const;

  // Each of these is empty if the loop allows it.
  std::string why_no_lag() const;
  /// `carried` are the tiles that producers fill.
  std::string why_not_in_flight(const BufferSet& carried, const BufferSet& rotating) const;
  std::string why_no_ping_pong(const BufferSet& carried, const Kernel& kernel) const;
  std::string why_illegal(const Order& order, const Lagging& lagging) const;

  /// The positions in `order` of the first wgmma, and past the last of those that follow with no work between.
  std::pair<int, int> first_gemm_run(const Order& order) const;

 private:
  enum Edge : uint8_t {
    kMemory = 1,  ///< They keep their order in the program, also from one iteration to the next.
    kValue = 2,   ///< The later uses what the earlier binds or assumes.
    kTile = 4,    ///< One loads a tile that the other reads.
  };
  bool has(Edge edge, int a, int b) const { return (edges_[std::min(a, b)][std::max(a, b)] & edge) != 0; }
  bool may_repeat(int at, const KernelFacts& facts) const;

  Stmt loop_;
  Stmts members_;
  std::vector<Effects> effects_;
  std::vector<bool> loads_;
  std::vector<bool> repeatable_;
  std::vector<std::vector<uint8_t>> edges_;  ///< By the earlier statement, and then the later.
  bool exits_;
};

/// The hardware orders wgmmas of one shape on one accumulator, so the later need not wait for the earlier.
bool accumulates_after(const Stmt& earlier, const Stmt& later);

}  // namespace tw
