#include "debug/mirror.h"

#include <cstring>
#include <numeric>

#include "ir/number.h"
#include "sim/program.h"

namespace tw::debug {
namespace {

constexpr uint8_t kUnset = 0xff;

int64_t count_of(const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

void append(Contents& contents, uint64_t bits, bool is_set) {
  const Scalar format = contents.type.scalar;
  contents.values.push_back(contents.type.is_float() ? std::bit_cast<uint64_t>(decode_float(format, bits))
                                                     : wrap_integer(format, static_cast<int64_t>(bits)));
  contents.is_set.push_back(is_set ? 1 : 0);
}

}  // namespace

void Mirror::on_launch(const sim::Arguments& arguments) {
  arguments_ = arguments;
  blocks_.clear();
  listener_.on_launch();
}

bool Mirror::watches(const sim::BlockIndex& block) {
  auto known = blocks_.find(block);
  if (known == blocks_.end()) known = blocks_.emplace(block, Block{listener_.wants(block)}).first;
  return known->second.is_watched;
}

void Mirror::on_value(const sim::BlockIndex& block, int thread, int name, int64_t element,
                      std::optional<uint64_t> bits) {
  const int width = names_[name].type.bits() / 4;
  if (element < 0 || element >= count_of(names_[name].shape)) return;
  Nibbles& nibbles = blocks_.at(block).storages[key(name, thread)];
  if (std::ssize(nibbles) < (element + 1) * width) nibbles.resize((element + 1) * width, kUnset);
  for (int i = 0; i < width; ++i) nibbles[element * width + i] = bits ? *bits >> 4 * i & 0xf : kUnset;
}

void Mirror::on_line(const sim::BlockIndex& block, const std::vector<int>& threads, int step) {
  if (step >= 0) listener_.on_line(block, threads, step);
}

Contents Mirror::read(const sim::BlockIndex& block, int thread, int name) const {
  Contents contents{names_.at(name).type, names_[name].shape};
  const auto& storages = blocks_.at(block).storages;
  const auto found = storages.find(key(name, thread));
  const std::span<const uint8_t> nibbles = found != storages.end() ? found->second : std::span<const uint8_t>();
  const size_t width = contents.type.bits() / 4;
  for (size_t first = 0, end = count_of(contents.shape) * width; first < end; first += width) {
    uint64_t bits = 0;
    bool is_set = first + width <= nibbles.size();
    for (size_t i = 0; i < width && is_set; ++i) {
      is_set = nibbles[first + i] != kUnset;
      bits |= uint64_t{nibbles[first + i]} << 4 * i;
    }
    append(contents, is_set ? bits : 0, is_set);
  }
  return contents;
}

std::optional<Contents> Mirror::read_tensor(std::string_view name) const {
  for (const auto& [tensor, memory] : arguments_.tensors) {
    if (tensor->name != name || memory.is_bare) continue;
    Contents contents{tensor->type.element(), sim::launch_values(tensor->shape, arguments_, {})};
    std::vector<int64_t> strides = sim::launch_values(tensor->strides, arguments_, {});
    if (const int lanes = tensor->type.lanes; lanes > 1) {
      for (int64_t& stride : strides) stride *= lanes;
      contents.shape.push_back(lanes);
      strides.push_back(1);
    }
    const int width = contents.type.bits();
    for (int64_t element = 0, count = count_of(contents.shape); element < count; ++element) {
      int64_t bit = 0, rest = element;
      for (size_t axis = strides.size(); axis-- > 0; rest /= contents.shape[axis])
        bit += rest % contents.shape[axis] * strides[axis] * width;
      uint64_t bits = 0;
      std::memcpy(&bits, static_cast<const uint8_t*>(memory.data) + bit / 8, contents.type.bytes());
      append(contents, width < 8 ? bits >> bit % 8 & 0xf : bits, true);
    }
    return contents;
  }
  return std::nullopt;
}

}  // namespace tw::debug
