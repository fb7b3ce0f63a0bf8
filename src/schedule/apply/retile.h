// Changing the size of a block's tile, and the number of blocks with it.
#pragma once

#include "target/context.h"

namespace tw {

enum class Side : uint8_t { Rows, Columns };

struct Retiled {
  std::string refusal;  ///< If empty, the rest is set.
  Kernel kernel;
  int grid_axis = 0;  ///< Along which blocks took neighbouring tiles.
  BufferSet resized;  ///< The tiles that had a dimension along that side, as they were.
};

/// The last gemm's accumulator, or else the largest fragment of two dimensions or more. Null if there is none.
Buffer main_tile(const Kernel& kernel);
int extent_of(const Buffer& tile, Side side);

/// The kernel in which one side of the main tile has `extent`. Its threads must not show.
Retiled retiled(const Kernel& kernel, const Context& context, Side side, int64_t extent);

std::vector<Gemm> gemms_in(const Stmt& body);

/// Does the shape of some view depend on the block's index along `axis`? No rewrite reaches into shapes.
bool shapes_follow(const Kernel& kernel, int axis);

/// `body` without the bindings, outside its Parallel loops, that are mere functions of `index`.
Stmt inline_functions_of(const Expr& index, const Stmt& body);

}  // namespace tw
