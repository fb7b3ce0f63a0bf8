"""Allocating shared tiles, fragments, private arrays and cells, scratch tensors and mbarriers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from tilewright._core import ir
from tilewright.errors import KernelTypeError, KernelValueError, UnsupportedError
from tilewright.language._options import options_of
from tilewright.tracing import state
from tilewright.tracing.buffers import Barriers, Buffer, Cell, Element, as_shape, is_one, show_shape, simplified
from tilewright.tracing.dtypes import UINT64
from tilewright.tracing.expressions import assigned, convert, node_of, require_int, wrap

__all__ = [
    "alloc_barrier",
    "alloc_buffer",
    "alloc_fragment",
    "alloc_global",
    "alloc_local",
    "alloc_shared",
    "alloc_var",
]

_SPACES = {
    "global": ir.Space.Global,
    "shared": ir.Space.Shared,
    "shared.dyn": ir.Space.Shared,
    "local.fragment": ir.Space.Fragment,
    "local": ir.Space.Local,
    "local.var": ir.Space.Local,
}
B = TypeVar("B", bound=Buffer)


def space_named(scope: str) -> ir.Space:
    if scope not in _SPACES:
        raise UnsupportedError(f"the scope {scope!r} is not supported", f"use one of {', '.join(_SPACES)}")
    return _SPACES[scope]


def allocate(buffer: B) -> B:
    """Declares a buffer on the chip, from here to the end of the enclosing block."""
    trace = state.current("an allocation")
    buffer.shape = as_shape([simplified(extent) for extent in buffer.shape])
    if not all(isinstance(extent, int) for extent in buffer.shape):
        extents = [trace.facts.expand(node_of(extent)) for extent in buffer.shape]
        if buffer.space is not ir.Space.Shared or not all(map(trace.is_host_value, extents)):
            raise KernelValueError(
                f"the shape {show_shape(buffer.shape)} is not known while tracing, as that of a tile on the chip must "
                "be, unless it is shared and follows from the arguments' shapes and the scalar parameters",
                "allocate a tile of a fixed size, and loop over the dynamic extent",
            )
        buffer.shape = as_shape([wrap(extent) for extent in extents])
    trace.emit(lambda: ir.alloc(buffer.loc, buffer.node))
    return buffer


def lasting_cell(name: str, dtype: Any) -> Element:
    """A scalar of each thread's own that starts as zero, and lasts for the whole kernel."""
    trace = state.current()
    buffer, loc = Buffer((), dtype, ir.Space.Local, name=name), trace.loc()
    kernel = next(block for block in trace.blocks if block.kind is state.BlockKind.KERNEL)
    kernel.statements[:0] = [ir.alloc(loc, buffer.node), ir.store(loc, buffer.node, [], convert(0, dtype).node)]
    return buffer.first


def alloc_buffer(shape: Any, dtype: Any = "float32", scope: str = "global", annotations: Any = None) -> Buffer:
    """A buffer in the memory that `scope` names. It is uninitialised, unless `annotations` has "tl.local_var_init"."""
    buffer = Buffer(shape, dtype, space_named(scope))
    init = options_of("T.alloc_buffer", annotations, **{"tl.local_var_init": None})["tl.local_var_init"]
    if init is not None:
        if buffer.space is not ir.Space.Local or not is_one(buffer.size):
            raise UnsupportedError('"tl.local_var_init" sets only a local buffer of one element', "use T.fill")
        allocate(buffer).first.store(init)
        return buffer
    if buffer.space is not ir.Space.Global:
        return allocate(buffer)
    trace = state.current("an allocation")
    if not all(trace.is_launch_value(node_of(extent)) for extent in buffer.shape):
        raise KernelValueError(
            f"the shape {show_shape(buffer.shape)} of a scratch tensor must follow from the arguments' shapes and "
            "the scalar parameters"
        )
    trace.scratch.append(buffer)
    return buffer


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Buffer:
    """A tile that all of a block's threads see."""
    return alloc_buffer(shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Buffer:
    """A tile spread over the registers of a block's threads."""
    return alloc_buffer(shape, dtype, scope)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Buffer:
    """An array of each thread's own."""
    return alloc_buffer(shape, dtype, scope)


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Buffer:
    """A scratch tensor that each call allocates, and that all of the program's kernels and blocks see."""
    return alloc_buffer(shape, dtype, scope)


def alloc_var(dtype: Any, *args: Any, scope: str = "local.var", init: Any = None) -> Cell:
    """A mutable scalar of each thread's own, set to `init`, or to zero, each time this line runs."""
    values = list(args)
    if values and isinstance(values[-1], str):
        scope = values.pop()
    if len(values) + (init is not None) > 1:
        raise KernelTypeError("T.alloc_var was given more than one initial value")
    if space_named(scope) is not ir.Space.Local:
        raise UnsupportedError(f"a T.alloc_var cannot be in the scope {scope!r}", "allocate a buffer of one element")
    buffer = allocate(Buffer((), dtype, ir.Space.Local, name="cell"))
    value = assigned(values[0] if values else 0 if init is None else init, buffer.dtype)
    state.current().emit(lambda: ir.store(buffer.loc, buffer.node, [], value.node))
    return Cell(buffer)


def alloc_barrier(arrive_count: int | Sequence[int]) -> Buffer:
    """An array of mbarriers, each initialised to expect that many arrivals."""
    counts = [require_int(count, "an arrival count") for count in as_shape(arrive_count)]
    if not counts or not all(0 < count < 2**20 for count in counts):
        raise KernelValueError(f"an mbarrier's arrive_count must be at least 1 and below 2**20, but they are {counts}")
    trace = state.current("T.alloc_barrier")
    trace.kernel("T.alloc_barrier")
    barriers = allocate(Barriers(len(counts), UINT64, ir.Space.Shared, name="barriers"))
    trace.annotate(lambda kernel: kernel.set_arrivals(barriers.node, counts))
    return barriers
