#include "lower/staging.h"

#include <algorithm>
#include <bit>

#include "arith/speculation.h"

namespace tw {
namespace {

class Planner {
 public:
  Planner(const Lanes& lanes, const Scope& scope, const Memory& memory)
      : lanes_(lanes), scope_(scope), memory_(memory), facts_(with_lanes(scope, lanes).facts) {}

  /// An element to each lane.
  std::optional<Staging> alone(const Stream& stream) const {
    if (!uses(stream.element, lanes_.var)) return std::nullopt;
    return if_wide({lanes_, stream.element, {}, {{stream.element, lanes_.var}}, stream.is_read, stream.is_written});
  }

  /// An element to several lanes, as a byte of packed weights is.
  std::optional<Staging> shared_by_lanes(const Stream& stream) const {
    const auto divides_lane = [&](const Expr& e) { return e->op == Op::FloorDiv && uses(e, lanes_.var); };
    if (stream.is_written || !any_node(stream.element, divides_lane)) return std::nullopt;
    for (int sharers = lanes_.count / 2; sharers > 1; sharers /= 2) {
      const Expr own = make_var("v"), part = make_var("part");
      Facts facts = scope_.facts;
      facts.bind_range(own, 0, lanes_.count / sharers);
      facts.bind_range(part, 0, sharers);
      const auto regrouped = [&](const Expr& e) { return facts.simplify(in_lane(e, own * sharers + part)); };
      const Expr element = regrouped(stream.element), valid = regrouped(lanes_.valid);
      if (uses(element, part) || uses(valid, part)) continue;
      return if_wide({other_lanes(own, lanes_.count / sharers, valid),
                      element,
                      {},
                      {{stream.element, lanes_.var / sharers}},
                      true});
    }
    return std::nullopt;
  }

  /// Several adjacent elements to each lane, from `first` on, as with the two parts of a complex number.
  std::optional<Staging> interleaved(const Stream& first, const std::vector<const Stream*>& others) const {
    const Expr& start = first.element;
    if (!lanes_.in_parallel || start->args.empty() || (lanes_.count > 1 && !uses(start, lanes_.var)))
      return std::nullopt;
    std::vector<const Stream*> family;
    for (const Stream* member = &first; member != nullptr; member = follower(first, std::ssize(family), others))
      family.push_back(member);
    const int size = static_cast<int>(std::bit_floor(family.size()));
    if (size == 1) return std::nullopt;
    const Expr own = make_var("v");
    Exprs indices = in_lane(start, own / size)->args;
    indices.back() = indices.back() + own % size;
    Staging staging{other_lanes(own, lanes_.count * size, in_lane(lanes_.valid, own / size)),
                    load(start->buffer, indices)};
    staging.is_written = first.is_written;
    for (int index = 0; index < size; ++index) {
      staging.members.push_back({family[index]->element, lanes_.var * size + index});
      staging.is_read |= family[index]->is_read;
    }
    return if_wide(std::move(staging));
  }

  /// A read of global memory an element at a time, which is worth a register only so that it can be made early.
  std::optional<Staging> scalar(const Stream& stream) const {
    const Expr& element = stream.element;
    if (!stream.is_read || element->buffer->space != Space::Global) return std::nullopt;
    const bool is_harmless = std::all_of(element->args.begin(), element->args.end(), is_speculable);
    if (uses(element, lanes_.var)) {
      if (!is_harmless) return std::nullopt;
      return with_transfer({lanes_, element, {}, {{element, lanes_.var}}, true, stream.is_written});
    }
    const bool is_reached = stream.is_certain && is_int(lanes_.valid, 1);
    if (stream.is_written ? lanes_.count > 1 || !is_harmless : !is_harmless && !is_reached) return std::nullopt;
    return with_transfer(
        {other_lanes(make_var("v"), 1, make_bool(true)), element, {}, {{element, 0}}, true, stream.is_written});
  }

 private:
  Expr in_lane(const Expr& e, const Expr& lane) const { return substitute(e, {{lanes_.var, lane}}); }

  Lanes other_lanes(const Expr& var, int count, const Expr& valid) const {
    Lanes lanes = lanes_;
    lanes.var = var;
    lanes.count = count;
    lanes.valid = valid;
    return lanes;
  }

  /// The stream that lies so many elements after `first` in its row, and is written if that is.
  const Stream* follower(const Stream& first, int64_t distance, const std::vector<const Stream*>& others) const {
    const Exprs& start = first.element->args;
    const auto found = std::find_if(others.begin(), others.end(), [&](const Stream* other) {
      const Exprs& at = other->element->args;
      return other->element->buffer == first.element->buffer && other->is_written == first.is_written &&
             std::equal(start.begin(), start.end() - 1, at.begin(),
                        [](const Expr& a, const Expr& b) { return equal(a, b); }) &&
             facts_.constant(at.back() - start.back()) == distance;
    });
    return found != others.end() ? *found : nullptr;
  }

  Staging with_transfer(Staging staging) const {
    staging.transfer = plan_transfer(staging.element, staging.is_written, staging.lanes, scope_, memory_);
    if (staging.transfer.width == 1)
      staging.transfer = scalar_transfer(staging.element, staging.lanes, scope_, memory_);
    return staging;
  }

  std::optional<Staging> if_wide(Staging staging) const {
    staging.transfer = plan_transfer(staging.element, staging.is_written, staging.lanes, scope_, memory_);
    return staging.transfer.width > 1 ? std::optional(std::move(staging)) : std::nullopt;
  }

  const Lanes& lanes_;
  const Scope& scope_;
  const Memory& memory_;
  Facts facts_;
};

}  // namespace

std::vector<Staging> plan_staging(const std::vector<Stream>& streams, const Lanes& lanes, const Scope& scope,
                                  const Memory& memory, bool scalar_loads) {
  const Planner planner(lanes, scope, memory);
  std::vector<Staging> stagings;
  std::vector<const Stream*> left;
  for (const Stream& stream : streams) {
    if (stream.is_movable) left.push_back(&stream);
  }
  const auto offer_each = [&](Callback<std::optional<Staging>(const Stream&)> plan) {
    for (const Stream& stream : streams) {
      if (std::find(left.begin(), left.end(), &stream) == left.end()) continue;
      const std::optional<Staging> staging = plan(stream);
      if (!staging) continue;
      stagings.push_back(*staging);
      for (const Staging::Member& member : staging->members)
        std::erase_if(left, [&](const Stream* other) { return other->element == member.element; });
    }
  };
  offer_each([&](const Stream& stream) { return planner.alone(stream); });
  offer_each([&](const Stream& stream) { return planner.shared_by_lanes(stream); });
  offer_each([&](const Stream& stream) { return planner.interleaved(stream, left); });
  if (scalar_loads) offer_each([&](const Stream& stream) { return planner.scalar(stream); });
  return stagings;
}

}  // namespace tw
