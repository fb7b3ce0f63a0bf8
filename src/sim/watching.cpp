// What a kernel shows of itself: printed text, and records for the simulator or a Watcher.
#include <algorithm>
#include <climits>

#include "ir/number.h"
#include "sim/block.h"
#include "sim/printf.h"

namespace tw::sim {
namespace {

/// Lines that some warps may pass while others are held. Beyond that, they may be waiting for those others.
constexpr int kMostOvertakings = 1000;

bool is_line(const Instruction& in) { return in.op == Op::Record && in.call->args[0]->text == kLineRecord; }

}  // namespace

void Block::print(Warp& warp, const Instruction& in, Lanes lanes) {
  std::string text;
  for (const int lane : each(lanes)) {
    std::vector<Printed> values;
    auto operand = in.operands.begin();
    for (size_t i = 1; i < in.call->args.size(); ++i) {
      const Expr& arg = in.call->args[i];
      if (arg->op == Op::String) values.emplace_back(arg->text);
      for (int element = 0; element < arg->type.lanes && arg->op != Op::String; ++element) {
        const uint64_t bits = warp[*operand++][lane];
        if (arg->type.is_float()) {
          values.emplace_back(decode_float(arg->type.scalar, bits));
        } else {
          values.emplace_back(static_cast<int64_t>(bits));
        }
      }
    }
    text += print_formatted(in.call->args[0]->text, values);
  }
  launch_.print(text);
}

void Block::begin_block(Warp& warp, const Instruction& in, Lanes lanes) {
  for (const int lane : each(lanes)) {
    BlockIndex index;
    for (size_t axis = 0; axis < index.size(); ++axis)
      index[axis] = static_cast<int64_t>(warp[in.operands[axis]][lane]);
    faults_.set_block(warp.thread(lane), BlockId::at(index, true));
  }
}

bool Block::is_watched(int thread) {
  if (!launch_.options.watcher) return false;
  const BlockIndex block = faults_.block_of(thread).index();
  asked_about_.insert(block);
  return launch_.options.watcher->watches(block);
}

Lanes Block::record(Warp& warp, const Instruction& in, Lanes lanes) {
  const std::string& label = in.call->args[0]->text;
  const int first = first_of(lanes);
  if (label == kOutsideRecord && launch_.options.checks) {
    launch_.report(&in, nullptr, [&] {
      std::vector<int64_t> indices;
      for (const Reg operand : in.operands) indices.push_back(static_cast<int64_t>(warp[operand][first]));
      const std::vector<int64_t> shape(indices.begin() + std::ssize(indices) / 2, indices.end());
      indices.resize(shape.size());
      return faults_.fault("outside", {&in, warp.thread(first)},
                           format("reads `{}[{}]`, outside its shape of ({}), and takes the safe value",
                                  in.call->args[1]->text, tw::join(indices), tw::join(shape)));
    });
  }
  if (!is_watched(warp.thread(first))) return lanes;
  if (label == kLineRecord) {
    const Lanes through = lanes & warp.waiting.let_go;
    warp.waiting.let_go &= ~through;
    return through;
  }
  for (const int lane : each(label == kValueRecord ? lanes : 0)) {
    const bool is_set = warp.marks(in.operands[2]).at(lane) == 0;
    launch_.options.watcher->on_value(faults_.block_of(warp.thread(lane)).index(), warp.thread(lane), in.literal(1),
                                      static_cast<int64_t>(warp[in.operands[1]][lane]),
                                      is_set ? std::optional(warp[in.operands[2]][lane]) : std::nullopt);
  }
  return lanes;
}

/// Once nothing else can advance: shows the earliest line at which lanes are held, and lets them go on. As with the
/// lanes of a warp, running the earliest first brings threads together again after a branch.
bool Block::let_held_lanes_go() {
  std::map<int, std::vector<int>> held;
  for (const Warp& warp : warps_) {
    for (const Strand& strand : warp.strands) {
      if (!is_line(program_.code[strand.pc])) continue;
      for (const int lane : each(strand.lanes)) held[strand.pc].push_back(warp.thread(lane));
    }
  }
  overtakings_ = held.size() > 1 ? overtakings_ + 1 : 0;
  for (auto& [pc, threads] : held) {
    std::sort(threads.begin(), threads.end());
    for (const int thread : threads) warps_[thread / kLanes].waiting.let_go |= only(thread % kLanes);
    if (is_watched(threads[0]))
      launch_.options.watcher->on_line(faults_.block_of(threads[0]).index(), threads, program_.code[pc].literal(1));
    if (overtakings_ % kMostOvertakings != 0) break;
  }
  return !held.empty();
}

}  // namespace tw::sim
