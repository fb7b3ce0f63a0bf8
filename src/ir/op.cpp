#include "ir/op.h"

#include <array>

namespace tw {
namespace {

using enum Trait;

constexpr std::array kOps = {
#define TW_OP(op, name, operands, typing, purity, needs, traits) \
  OpInfo{name, operands, Typing::typing, Purity::purity, Feature::needs, traits},
#include "ir/ops.def"
#undef TW_OP
};

}  // namespace

const OpInfo& info(Op op) { return kOps[static_cast<size_t>(op)]; }

std::optional<Op> find_op(std::string_view name) {
  for (size_t index = 0; index < kOps.size(); ++index) {
    if (kOps[index].name == name) return static_cast<Op>(index);
  }
  return std::nullopt;
}

}  // namespace tw
