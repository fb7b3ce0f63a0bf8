"""Reductions and scans along one dimension of a tile."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelValueError
from tilewright.language._allocation import allocate
from tilewright.language._copies import assign_each
from tilewright.language._options import options_of
from tilewright.tracing import state
from tilewright.tracing.buffers import Buffer, Region, as_region, is_one, provably, show_shape
from tilewright.tracing.expressions import Expr, as_condition, call, require_int

__all__ = [
    "all_of",
    "any_of",
    "cummax",
    "cumsum",
    "reduce",
    "reduce_absmax",
    "reduce_abssum",
    "reduce_bitand",
    "reduce_bitor",
    "reduce_bitxor",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
]

COMBINERS = {
    "sum": ir.Combiner.Sum,
    "max": ir.Combiner.Max,
    "min": ir.Combiner.Min,
    "abssum": ir.Combiner.AbsSum,
    "absmax": ir.Combiner.AbsMax,
    "bitand": ir.Combiner.BitAnd,
    "bitor": ir.Combiner.BitOr,
    "bitxor": ir.Combiner.BitXor,
}
_PROPAGATING_NAN = {"max": ir.Combiner.NanMax, "min": ir.Combiner.NanMin}


def _axis_of(tile: Region, dim: Any) -> int:
    axis, rank = require_int(dim, "`dim`"), len(tile.shape)
    if not -rank <= axis < rank:
        raise KernelValueError(f"dim={axis} is out of bounds for `{tile.buffer}`, of shape {show_shape(tile.shape)}")
    return axis % rank


def _same_but_for_ones(a: Any, b: Any) -> bool:
    first, second = ([extent for extent in shape if not is_one(extent)] for shape in (a, b))
    return len(first) == len(second) and all(provably(x == y) for x, y in zip(first, second, strict=True))


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int,
    clear: bool,
    batch: int = 1,
    annotations: Any = None,
    nan_propagate: bool = False,
) -> None:
    """Combines `buffer` along `dim` into `out`, in `out`'s dtype. Unless `clear`, the old `out` is one more term."""
    if reduce_type not in COMBINERS:
        raise KernelValueError(f"{reduce_type!r} is no kind of reduction", f"use one of {', '.join(COMBINERS)}")
    what = f"T.reduce_{reduce_type}"
    source, target = as_region(buffer, f"the input of {what}"), as_region(out, f"the output of {what}")
    axis = _axis_of(source, dim)
    others = source.shape[:axis] + source.shape[axis + 1 :]
    if not _same_but_for_ones(others, target.shape):
        raise KernelValueError(
            f"Invalid reduce output shape: {what} of `{buffer}`, of shape {show_shape(source.shape)}, along dim={axis} "
            f"yields {show_shape(others)}, but `{out}` has the shape {show_shape(target.shape)}",
            "drop that dimension from the output's shape, or keep it as 1",
        )
    combiner = COMBINERS[reduce_type]
    if options_of(what, annotations, nan_propagate=nan_propagate)["nan_propagate"] and target.dtype.is_float:
        if reduce_type == "absmax":
            source = _magnitudes(source)
        combiner = _PROPAGATING_NAN.get(reduce_type.removeprefix("abs"), combiner)
    trace = state.current(what)
    trace.emit(ir.reduce(trace.loc(), source.node, target.node, axis, combiner, bool(clear)))


def _magnitudes(source: Region) -> Region:
    space = ir.Space.Local if source.buffer.space is ir.Space.Local else ir.Space.Fragment
    result = as_region(allocate(Buffer(source.shape, source.dtype, space, name=f"{source.buffer}_abs")), "")
    state.current().emit(assign_each(result, lambda position: abs(source.at(position))))
    return result


def _reduction(kind: str) -> Callable[..., None]:
    def reduction(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: Any = False,
        annotations: Any = None,
    ) -> None:
        if isinstance(nan_propagate, dict):  # Upstream's sums and bitwise reductions take `annotations` here.
            nan_propagate, annotations = False, nan_propagate
        reduce(buffer, out, kind, dim, clear, batch, annotations, nan_propagate)

    reduction.__name__ = reduction.__qualname__ = f"reduce_{kind}"
    reduction.__doc__ = reduce.__doc__
    return reduction


reduce_sum, reduce_max, reduce_min, reduce_absmax = map(_reduction, ("sum", "max", "min", "absmax"))
reduce_bitand, reduce_bitor, reduce_bitxor = map(_reduction, ("bitand", "bitor", "bitxor"))


def reduce_abssum(buffer: Any, out: Any, dim: int = -1, batch: int = 1, annotations: Any = None) -> None:
    """Sums magnitudes along `dim`."""
    reduce(buffer, out, "abssum", dim, True, batch, annotations)


def _scan(what: str, combiner: ir.Combiner, src: Any, dst: Any, dim: int, reverse: bool, annotations: Any) -> None:
    options_of(what, annotations)
    source = as_region(src, f"the input of {what}")
    target = source if dst is None else as_region(dst, f"the output of {what}")
    if not _same_but_for_ones(source.shape, target.shape):
        raise KernelValueError(
            f"the dst shape {show_shape(target.shape)} of {what} must match its src shape {show_shape(source.shape)}"
        )
    trace = state.current(what)
    trace.emit(ir.scan(trace.loc(), source.node, target.node, _axis_of(source, dim), combiner, bool(reverse)))


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """Inclusive running sums along `dim`, in place unless `dst` is given."""
    _scan("T.cumsum", ir.Combiner.Sum, src, dst, dim, reverse, annotations)


def cummax(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """Inclusive running maxima along `dim`, in place unless `dst` is given."""
    _scan("T.cummax", ir.Combiner.Max, src, dst, dim, reverse, annotations)


def _test_all(what: str, op: str, buffer: Any) -> Expr:
    tile = as_region(buffer, f"the argument of {what}")
    ranges = [range(require_int(extent, f"an extent under {what}")) for extent in tile.varying]
    tests = [as_condition(tile.at(position)) for position in itertools.product(*ranges)]

    def combined(terms: list[Expr]) -> Expr:
        half = len(terms) // 2
        return call(op, combined(terms[:half]), combined(terms[half:])) if half else terms[0]

    return combined(tests) if tests else as_condition(op == "and")


def any_of(buffer: Any) -> Expr:
    """Is any element of the buffer or slice non-zero?"""
    return _test_all("T.any_of", "or", buffer)


def all_of(buffer: Any) -> Expr:
    """Is every element of the buffer or slice non-zero?"""
    return _test_all("T.all_of", "and", buffer)
