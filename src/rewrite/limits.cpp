#include <algorithm>

#include "rewrite/rewrite.h"

namespace tw {
namespace {

/// What every GPU from sm_80 on gives one thread.
constexpr int64_t kMostLocalBytes = int64_t{512} * 1024;
/// Analyses go round a loop once more for each loop around it.
constexpr int kMostNestedLoops = 16;

void check_nesting(const Stmt& s, int loops) {
  if ((as<For>(s) || as<While>(s)) && ++loops > kMostNestedLoops) {
    throw KernelError(s->loc, format("this loop is inside {} others, which is more than a kernel may nest", loops - 1),
                      "join some of the loops into one");
  }
  for_bodies(s, [&](const Stmt& body) { check_nesting(body, loops); });
}

}  // namespace

void check_limits(Kernel& kernel, const Context& /*context*/) {
  check_nesting(kernel.body, 0);
  walk_each<Alloc>(kernel.body, [&](const Stmt& s, const Alloc& alloc) {
    const Buffer& buffer = alloc.buffer;
    if (buffer->space == Space::Global) return;
    const int64_t elements = element_count(buffer), bytes = elements * buffer->type.bits() / 8;
    const auto refuse = [&](const std::string& why) {
      throw OutOfRoom(s->loc, format("`{}` of shape ({}) {}", buffer->name, join(buffer->shape), why),
                      "use smaller tiles, and a loop over them");
    };
    if (buffer->space == Space::Local && bytes > kMostLocalBytes)
      refuse(format("takes {} bytes of each thread's memory, but a thread has {}", bytes, kMostLocalBytes));
    if (elements > kMostTileElements && kernel.placement(buffer).ordering != Placement::Ordering::Always)
      refuse(format("has {} elements, but a tile on a GPU may have {}", elements, kMostTileElements));
  });
}

}  // namespace tw
