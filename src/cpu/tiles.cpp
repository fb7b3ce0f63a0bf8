#include "cpu/passes.h"
#include "cpu/prelude.h"
#include "ir/tile_ops.h"

namespace tw::cpu {
namespace {

/// Partial results of a long reduction: enough to fill any CPU's vectors, and fixed so that all CPUs agree.
constexpr int64_t kPartials = 16;

/// An operand of the prelude's product: where it starts, and the steps to its next row and column.
struct Matrix {
  Expr origin;
  Expr row_step;
  Expr column_step;
};

class Product {
 public:
  Product(SourceLoc loc, const Gemm& gemm) : loc_(loc), gemm_(gemm), shape_(shape_of(gemm)) {
    const Type acc = gemm.acc.buffer()->type;
    type_ = acc.is_integer() ? kInt32 : acc == kFloat64 ? kFloat64 : kFloat32;
  }

  Stmt expand() {
    // The product spreads single elements of `a` over a vector, so that alone may stay transposed.
    const Matrix a = operand(gemm_.a, shape_.m, shape_.k, gemm_.transpose_a, is_ready(gemm_.a));
    const Matrix b = operand(gemm_.b, shape_.k, shape_.n, gemm_.transpose_b, is_ready(gemm_.b) && !gemm_.transpose_b);
    const Matrix acc = operand(gemm_.acc, shape_.m, shape_.n, false, is_ready(gemm_.acc));
    const Expr written = address(acc.origin->buffer, acc.origin->args, Access::ReadWrite);
    const Exprs args = {shape_.m, shape_.n,   shape_.k, a.origin,     a.row_step, a.column_step,
                        b.origin, b.row_step, written,  acc.row_step, gemm_.clear};
    stmts_.push_back(make_stmt(loc_, Eval{extern_call(kVoid, helper_name("gemm", type_), args)}));
    if (!is_ready(gemm_.acc)) {
      const Exprs at = index_vars({shape_.m, shape_.n});
      const Stmt body =
          store(loc_, gemm_.acc.buffer(), matrix_element(gemm_.acc, at[0], at[1]), load(acc.origin->buffer, at));
      stmts_.push_back(make_stmt(loc_, Parallel{at, {shape_.m, shape_.n}, body}));
    }
    return seq(std::move(stmts_));
  }

 private:
  bool is_ready(const Region& region) const {
    return region.buffer()->type == type_ && region.buffer()->space != Space::Global;
  }

  Matrix operand(const Region& region, int64_t rows, int64_t columns, bool transposed, bool in_place) {
    const Buffer& buffer = region.buffer();
    if (in_place) {
      const Expr& pitch = buffer->strides[buffer->rank() - 2];
      return {address(buffer, region.start(), Access::Read), transposed ? Expr(1) : pitch,
              transposed ? pitch : Expr(1)};
    }
    const Buffer packed = make_buffer(buffer->name + "_packed", type_, Space::Shared, {rows, columns}, loc_);
    const Exprs at = index_vars(packed->shape);
    const Expr element = load(buffer, matrix_element(region, at[transposed ? 1 : 0], at[transposed ? 0 : 1]));
    stmts_.push_back(make_stmt(loc_, Alloc{packed}));
    stmts_.push_back(make_stmt(loc_, Parallel{at, packed->shape, store(loc_, packed, at, element)}));
    return {address(packed, {0, 0}, Access::Read), columns, 1};
  }

  SourceLoc loc_;
  const Gemm& gemm_;
  GemmShape shape_;
  Type type_;  ///< In which the sums are made.
  Stmts stmts_;
};

/// A C compiler may not reorder a sum of floats, so a long row is reduced in interleaved parts that it can vectorise.
Stmt reduce_rows(SourceLoc loc, const Reduce& reduce) {
  const int64_t length = as_int(reduce.from.extents[reduce.axis]).value_or(0);
  if (reduce.axis + 1 != std::ssize(reduce.from.extents) || length < 2 * kPartials) return as_loops(loc, reduce);

  Region rows = reduce.from;
  rows.extents.back() = 1;
  const Exprs extents = varying_extents(rows);
  const Exprs row = index_vars(extents);
  const Buffer& out = reduce.to.buffer();
  const Exprs result = element_at(reduce.to, row);
  const Buffer partial = make_buffer("partial", out->type, Space::Local, {kPartials}, loc);
  const Expr part = make_var("part");
  const Expr step = make_var("step");
  const auto each_part = [&](int64_t count, const Expr& value) {
    return loop(loc, part, count, store(loc, partial, {part}, value), For::Kind::Rolled);
  };
  const auto with_term = [&](const Expr& first) {
    Exprs at = element_at(rows, row);
    at.back() = at.back() + first + part;
    return combine(reduce.combiner, load(partial, {part}),
                   term_of(reduce.combiner, out->type, load(rows.buffer(), at)));
  };

  Stmts body = {make_stmt(loc, Alloc{partial}), each_part(kPartials, identity_of(reduce.combiner, out->type)),
                loop(loc, step, length / kPartials, each_part(kPartials, with_term(step * kPartials))),
                each_part(length % kPartials, with_term(length - length % kPartials))};
  for (int64_t half = kPartials / 2; half > 0; half /= 2) {
    body.push_back(each_part(half, combine(reduce.combiner, load(partial, {part}), load(partial, {part + half}))));
  }
  const Expr total = load(partial, {0});
  body.push_back(store(loc, out, result, reduce.clear ? total : combine(reduce.combiner, load(out, result), total)));
  return loop_nest(loc, row, extents, seq(std::move(body)));
}

}  // namespace

Stmt expand_tile_ops(const Stmt& body) {
  return rewrite(body, [](const Stmt& s) {
    if (const Copy* copy = as<Copy>(s)) return as_loops(s->loc, *copy);
    if (const Gemm* gemm = as<Gemm>(s)) return Product(s->loc, *gemm).expand();
    if (const Reduce* reduce = as<Reduce>(s)) return reduce_rows(s->loc, *reduce);
    if (const Scan* scan = as<Scan>(s)) return as_loops(s->loc, *scan);
    return s;
  });
}

}  // namespace tw::cpu
