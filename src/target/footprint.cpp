#include "target/footprint.h"

#include <algorithm>

#include "ir/effects.h"

namespace tw {
namespace {

/// The span of statements, numbered in order and in halves, over which each register buffer holds a value.
class Lifetimes {
 public:
  explicit Lifetimes(const Stmt& body) {
    visit(body);
    for (const auto& [first, last] : loops_) {
      for (auto& [buffer, life] : lives_) {
        const bool starts_inside = first <= life.first && life.first <= last;
        if (starts_inside && life.starts_with_read) life = {first, std::max(life.last, last), true};
        if (life.first < first && first <= life.last) life.last = std::max(life.last, last);
      }
    }
  }

  int peak(const Kernel& kernel) const {
    std::vector<int64_t> bits(position_ + 2);
    for (const auto& [buffer, life] : lives_) {
      const TableRef& table = kernel.placement(buffer).table;
      const int sharers = buffer->space == Space::Fragment ? kernel.thread_count() : 1;
      const int64_t held = (table ? table->columns : (element_count(buffer) - 1) / sharers + 1) * buffer->type.bits();
      for (int at = life.first; at <= life.last; ++at) bits[at] += held;
    }
    return static_cast<int>(*std::max_element(bits.begin(), bits.end()) / 32);
  }

 private:
  struct Life {
    int first;
    int last;
    bool starts_with_read;
  };

  void visit(const Stmt& s) {
    const int first = position_ += 2;
    const bool repeats = as<For>(s) != nullptr || as<While>(s) != nullptr;
    if (repeats || as<Seq>(s) != nullptr || as<If>(s) != nullptr) {
      for_bodies(s, [&](const Stmt& body) { visit(body); });
      if (repeats) loops_.emplace_back(first, position_ + 1);
      return;
    }
    const Effects effects = effects_of(s);
    for (const BufferSet* touched : {&effects.reads, &effects.writes}) {
      for (const Buffer& buffer : *touched) {
        if (buffer->space != Space::Fragment && buffer->space != Space::Local) continue;
        // An elementwise loop can put its results in the registers of operands that it uses up.
        const bool is_read = touched == &effects.reads, in_place = as<Parallel>(s) != nullptr;
        Life& life =
            lives_.try_emplace(buffer, Life{in_place && !is_read ? first + 1 : first, 0, is_read}).first->second;
        life.last = in_place && is_read ? first : first + 1;
      }
    }
  }

  int position_ = 0;
  std::map<Buffer, Life, ByAge> lives_;
  std::vector<std::pair<int, int>> loops_;  ///< Inner ones first.
};

}  // namespace

int live_registers(const Stmt& body, const Kernel& kernel) { return Lifetimes(body).peak(kernel); }

int live_registers_with(const Stmt& original, const Stmt& replacement, const Kernel& kernel) {
  return live_registers(rewrite(kernel.body, [&](const Stmt& s) { return s == original ? replacement : s; }), kernel);
}

bool has_spilled(const Buffer& buffer, const Kernel& kernel) {
  return buffer->space == Space::Global && kernel.placement(buffer).ordering == Placement::Ordering::Always;
}

int64_t shared_bytes(const Buffer& buffer, const Kernel& kernel) {
  const std::optional<IndexMap>& map = kernel.placement(buffer).map;
  const int64_t elements = map ? as_int(map->size).value_or(element_count(buffer)) : element_count(buffer);
  return (elements * buffer->type.bits() + 7) / 8;
}

}  // namespace tw
