"""Products whose first operand has 2:4 sparsity."""

from __future__ import annotations

from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelValueError
from tilewright.language._allocation import allocate
from tilewright.language._copies import assign_each
from tilewright.language._options import options_of
from tilewright.language._products import GemmWarpPolicy, gemm, matrix_of
from tilewright.language.intrinsics.sparse import BITS_PER_GROUP, get_e_factor, group_of
from tilewright.tracing import state
from tilewright.tracing.buffers import Buffer, Element, Region, as_region, provably, show_shape
from tilewright.tracing.expressions import Expr, Var, convert, select
from tilewright.tracing.state import Operation

__all__ = ["gemm_sp", "wgmma_gemm_sp"]


def _shape(matrix: Region, is_transposed: bool) -> tuple[Any, ...]:
    return matrix.shape[-2:][:: -1 if is_transposed else 1]


def _at(matrix: Region, is_transposed: bool, row: Any, column: Any) -> Element:
    *leading, first, second = (span.min for span in matrix.region)
    down, across = (column, row) if is_transposed else (row, column)
    return Element(matrix.buffer, [*leading, first + down, second + across])


def _expanded(values: Region, transpose_values: bool, places: Region, transpose_places: bool) -> Buffer:
    """The dense matrix, in shared memory."""
    kept, group = group_of(values.dtype)
    rows, stored = _shape(values, transpose_values)
    depth, covered = stored * group // kept, get_e_factor(values.dtype, places.dtype)
    place_rows, place_columns = _shape(places, transpose_places)
    if not (provably(place_rows == rows) and provably(place_columns * covered == depth)):
        raise KernelValueError(
            f"the metadata of {rows} rows of {depth} has the shape {show_shape((rows, depth // covered))} in "
            f"{places.dtype}, but `{places}` has {show_shape((place_rows, place_columns))}"
        )

    def element(position: list[Var]) -> Expr:
        row, column = position
        word = convert(_at(places, transpose_places, row, column // covered), "int32")
        fields = word >> column % covered // group * BITS_PER_GROUP
        result = convert(0, values.dtype)
        for which in range(kept):
            # A field counts quarters of its group.
            is_here = (fields >> 2 * which & 3) * group // 4 == column % group
            result = select(is_here, _at(values, transpose_values, row, column // group * kept + which), result)
        return result

    dense = allocate(Buffer((rows, depth), values.dtype, ir.Space.Shared, name=f"{values.buffer}_dense"))
    state.current().emit(assign_each(as_region(dense, ""), element))
    return dense


def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    wg_wait: int = 0,
    annotations: Any = None,
) -> Operation:
    """T.gemm, where A holds half of each group along K and E says which half. It runs as a dense product."""
    dense = _expanded(matrix_of(A_sparse, "A_sparse"), transpose_A, matrix_of(E, "E"), transpose_E)
    # The next iteration overwrites `dense`, so the product ends here, which satisfies any later wait.
    options_of("T.gemm_sp", annotations, wg_wait=wg_wait)
    return gemm(dense, B, C, False, transpose_B, policy, clear_accum)


def wgmma_gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    annotations: Any = None,
) -> Operation:
    """As T.gemm_sp."""
    return gemm_sp(A_sparse, E, B, C, transpose_A, transpose_E, transpose_B, policy, clear_accum, -1, annotations)
