#include "driver/compile.h"

#include "cpu/emit.h"

namespace tw {

Compiled compile(const Function& function, const Target& target, const Options& options) {
  TW_CHECK(target.kind == Target::Kind::C);
  auto [plan, source] = cpu::emit(function, options);
  return {std::move(plan), std::move(source)};
}

}  // namespace tw
