// The plain, in-order meaning of each tile operation, as loops. A target with nothing better uses these.
#pragma once

#include "ir/stmt.h"

namespace tw {

/// The extents other than the literal 1: the iteration space of a copy.
Exprs varying_extents(const Region& region);
/// The indices of the element at `position`, which has an entry for each varying extent.
Exprs element_at(const Region& region, const Exprs& position);
/// The indices of the element at (`row`, `column`) of the region's last two dimensions.
Exprs matrix_element(const Region& region, const Expr& row, const Expr& column);
/// Is the region all of its buffer?
bool is_whole(const Region& region);
/// The regions of a tile operation, its result last; none for any other statement. They live as long as `s`.
std::vector<const Region*> regions_of(const Stmt& s);

/// A variable for each extent, named i, j, k and so on.
Exprs index_vars(const Exprs& extents);
/// Nested loops of one kind, the first variable outermost.
Stmt loop_nest(SourceLoc loc, const Exprs& vars, const Exprs& extents, Stmt body, For::Kind kind = For::Kind::Serial);

struct GemmShape {
  int64_t m;
  int64_t n;
  int64_t k;
};
/// The K of a sparse one counts the elements that are left out.
GemmShape shape_of(const Gemm& gemm);

/// How many neighbours along K share 4 bits of metadata. Half of them are kept.
inline int sparse_group(Type type) { return type.bits() >= 32 ? 2 : 4; }
/// The loop that writes all of a sparse gemm's A to `dense`, which is (M, K). `gemm` then reads that.
Stmt decompress(SourceLoc loc, Gemm& gemm, const Buffer& dense);

/// The type in which the terms meet. Only what is stored is rounded to the result's.
Type accumulator_type(const Scan& scan);
/// What an element contributes: itself, or its magnitude, in `type`.
Expr term_of(Combiner combiner, Type type, const Expr& element);
Expr combine(Combiner combiner, const Expr& a, const Expr& b);
Expr identity_of(Combiner combiner, Type type);

/// A Parallel loop, or serial loops if one side is local.
Stmt as_loops(SourceLoc loc, const Copy& copy);
/// A loop over the results (Parallel, unless they are local) around a serial one along the axis.
Stmt as_loops(SourceLoc loc, const Reduce& reduce);
Stmt as_loops(SourceLoc loc, const Scan& scan);
/// `s` with a loop in place of each elementwise operation in it.
Stmt expand_elementwise(const Stmt& s);
/// Does each thread run all of the elementwise operation `s`, rather than its share?
bool is_per_thread(const Stmt& s);

}  // namespace tw
