#include "sim/horizon.h"

#include <algorithm>

#include "sim/lanes.h"

namespace tw::sim {
namespace {

using TimesRef = std::shared_ptr<const Times>;

TimesRef joined_times(const TimesRef& a, const TimesRef& b) {
  if (!a || !b || a == b) return a ? a : b;
  Times both = *a;
  join(both, *b);
  return both == *a ? a : both == *b ? b : std::make_shared<const Times>(std::move(both));
}

}  // namespace

TW_WIDE void join(Times& into, const Times& other) {
  if (into.size() < other.size()) into.resize(other.size());
  for (size_t slot = 0; slot < other.size(); ++slot) into[slot] = std::max(into[slot], other[slot]);
}

Horizon::Horizon(int64_t block, Times times) : root_(path(block, std::move(times))) {}

const Times* Horizon::of(int64_t block) const {
  const Node* node = root_.get();
  for (; node != nullptr && block != 0; block /= kRadix) node = node->children[block % kRadix].get();
  return node != nullptr ? node->times.get() : nullptr;
}

Horizon::NodeRef Horizon::path(int64_t rest, Times&& times) {
  Node node;
  if (rest == 0) {
    node.times = std::make_shared<const Times>(std::move(times));
  } else {
    node.children[rest % kRadix] = path(rest / kRadix, std::move(times));
  }
  return std::make_shared<const Node>(std::move(node));
}

Horizon::NodeRef Horizon::joined(const NodeRef& a, const NodeRef& b) {
  if (!a || !b || a == b) return a ? a : b;
  Node node{joined_times(a->times, b->times)};
  for (int digit = 0; digit < kRadix; ++digit) node.children[digit] = joined(a->children[digit], b->children[digit]);
  return node == *a ? a : node == *b ? b : std::make_shared<const Node>(std::move(node));
}

}  // namespace tw::sim
