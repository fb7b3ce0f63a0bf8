// What is known of other blocks' progress: for each, a time in each of its slots.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

namespace tw::sim {

using Time = uint32_t;
using Times = std::vector<Time>;  ///< By slot. Missing entries are zero.

void join(Times& into, const Times& other);
inline bool has_reached(const Times& times, int slot, Time time) {
  return static_cast<size_t>(slot) < times.size() && times[slot] >= time;
}

/// An immutable trie, by the block's position. Copies share their nodes, so a join costs only what the two differ by,
/// and a chain of n blocks, each of which acquires from the last, takes n log n.
class Horizon {
 public:
  Horizon() = default;
  Horizon(int64_t block, Times times);

  /// Null if nothing is known of `block`.
  const Times* of(int64_t block) const;
  void join(const Horizon& other) {
    if (other.root_ && other.root_ != root_) root_ = joined(root_, other.root_);
  }
  /// By identity. A join that adds nothing leaves a horizon equal to what it was.
  bool operator==(const Horizon&) const = default;

 private:
  static constexpr int kRadix = 4;
  struct Node;
  using NodeRef = std::shared_ptr<const Node>;
  /// The lowest digit of a position picks a child of the root, and so on until the rest is zero.
  struct Node {
    std::shared_ptr<const Times> times;
    std::array<NodeRef, kRadix> children;

    bool operator==(const Node&) const = default;
  };

  static NodeRef path(int64_t rest, Times&& times);
  static NodeRef joined(const NodeRef& a, const NodeRef& b);

  NodeRef root_;
};

}  // namespace tw::sim
