#include "target/context.h"

#include <algorithm>

namespace tw {
namespace {

const Param* param_of(const Function& function, const Buffer& storage) {
  const auto found = std::find_if(function.params.begin(), function.params.end(),
                                  [&](const Param& param) { return param.tensor == storage; });
  return found == function.params.end() ? nullptr : &*found;
}

bool is_scratch(const Function& function, const Buffer& storage) {
  return std::find(function.scratch.begin(), function.scratch.end(), storage) != function.scratch.end();
}

}  // namespace

int Context::alignment(const Buffer& buffer) const {
  const Buffer& storage = storage_of(buffer);
  const bool aligned = storage->space != Space::Global || is_scratch(function, storage) ||
                       (function.assumes_aligned && param_of(function, storage) != nullptr);
  return aligned ? kVectorBytes : storage->type.element().bytes();
}

bool Context::may_overlap(const Buffer& a, const Buffer& b) const {
  const auto stands_alone = [&](const Buffer& storage) {
    return storage->space != Space::Global || is_scratch(function, storage);
  };
  const auto is_checked = [&](const Buffer& storage) {
    const Param* param = param_of(function, storage);
    return function.assumes_disjoint && param != nullptr && !param->may_alias;
  };
  const Buffer &x = storage_of(a), &y = storage_of(b);
  return x == y || !(stands_alone(x) || stands_alone(y) || (is_checked(x) && is_checked(y)));
}

}  // namespace tw
