"""Matrix products."""

from __future__ import annotations

import enum
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelAssertionError, KernelError, KernelValueError
from tilewright.tracing import state
from tilewright.tracing.buffers import Element, Region, Span, as_element, as_place, simplified
from tilewright.tracing.dtypes import INT32
from tilewright.tracing.expressions import as_condition, as_index, convert
from tilewright.tracing.state import Operation

__all__ = ["GemmWarpPolicy", "dp4a", "gemm", "wgmma_gemm"]


class GemmWarpPolicy(enum.IntEnum):
    """How to share a product's tile among the warps. It never changes a result."""

    Square = 0
    FullRow = 1
    FullCol = 2


def _matrix(operand: Any, name: str) -> Region:
    place = as_place(operand, f"the operand {name} of T.gemm")
    if isinstance(place, Region):
        return place
    # From a start point, the matrix runs to the end of the last two dimensions.
    spans = [Span(index, 1) for index in place.indices]
    for axis in range(max(0, len(spans) - 2), len(spans)):
        spans[axis] = Span(spans[axis].min, simplified(as_index(place.buffer.shape[axis] - spans[axis].min)))
    return Region(place.buffer, spans)


def _product(
    operands: tuple[Any, Any, Any], transpose_a: Any, transpose_b: Any, policy: Any, clear: Any, asynchronous: bool
) -> Operation:
    a, b, c = (_matrix(operand, name).node for operand, name in zip(operands, "ABC", strict=True))
    if policy not in list(GemmWarpPolicy):
        raise KernelValueError(f"`policy` is one of T.GemmWarpPolicy's Square, FullRow and FullCol, not {policy!r}")
    split = ir.Policy[GemmWarpPolicy(policy).name]
    loc, flags = state.here(), (bool(transpose_a), bool(transpose_b), as_condition(clear).node)
    try:
        return Operation(ir.gemm(loc, a, b, c, *flags, split, asynchronous))
    except KernelError as error:
        raise KernelAssertionError(error.message, error.remedy, error.file, error.line, error.notes) from None


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    mbar: Any = None,
    annotations: Any = None,
) -> Operation:
    """C += A @ B. With `transpose_A`, A is stored (K, M); with `transpose_B`, B is stored (N, K)."""
    return _product((A, B, C), transpose_A, transpose_B, policy, clear_accum, asynchronous=False)


def wgmma_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    annotations: Any = None,
) -> Operation:
    """Starts T.gemm as one group of wgmma instructions, for T.wait_wgmma to await."""
    return _product((A, B, C), transpose_A, transpose_B, policy, clear_accum, asynchronous=True)


def dp4a(A: Any, B: Any, C: Any) -> Operation:
    """Adds to the int32 element C the dot product of the four int8 elements from A on with those from B on."""
    a, b, c = (as_element(operand, "an operand of T.dp4a") for operand in (A, B, C))
    if (a.dtype, b.dtype, c.dtype) != ("int8", "int8", "int32"):
        raise KernelValueError(
            f"T.dp4a requires int8 inputs and an int32 accumulator, but got {a.dtype}, {b.dtype} and {c.dtype}"
        )

    def widened(start: Element, offset: int) -> Any:
        return convert(start.advanced(offset), INT32)

    total = c + sum(widened(a, offset) * widened(b, offset) for offset in range(4))
    return Operation(ir.store(state.here(), c.buffer.node, c.index_nodes, total.node))
