#include "rewrite/rewrite.h"

namespace tw {

void share_scratch_layouts(Function& function) {
  for (const Buffer& scratch : function.scratch) {
    std::optional<IndexMap> chosen;
    for (const Kernel& kernel : function.kernels) {
      const std::optional<IndexMap>& map = kernel.placement(scratch).map;
      // Only the program sees scratch, so a layout that would need more room than was allocated can go.
      if (map && !chosen && Scope::of(function, kernel).facts.proves(le(map->size, product(scratch->shape))))
        chosen = map;
    }
    for (Kernel& kernel : function.kernels) {
      if (chosen || kernel.placement(scratch).map) kernel.placements[scratch].map = chosen;
    }
  }
}

}  // namespace tw
