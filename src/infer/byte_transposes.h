// Transposing a tile of bytes within shared memory. No instruction does that, so threads turn small blocks in
// registers.
#pragma once

#include "target/context.h"

namespace tw {

/// The tiles that one such transposition fills, and that only one product reads, as all of its B. Their K may be put in
/// any order, if A's registers follow.
BufferSet reorderable_operands(const Stmt& body);

/// The k that an instruction takes in place `k`, where its operand of bytes is to lie as an accumulator does: a thread
/// then has two columns of each eight, not four of each sixteen.
template <class Index>
Index accumulator_order(const Index& k) {
  return k / 16 * 16 + k % 4 / 2 * 8 + k % 16 / 4 * 2 + k % 2;
}

/// `body` with each such transposition made in blocks. Those into `reordered` leave their columns in accumulator order.
Stmt transpose_bytes_in_blocks(const Stmt& body, const BufferSet& reordered);

}  // namespace tw
