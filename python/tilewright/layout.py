"""Layouts that an author pins: where a tile's elements lie in memory, or which threads hold them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelValueError
from tilewright.tracing.buffers import Buffer, as_place, as_shape, flatten, show_shape, simplified, unflatten
from tilewright.tracing.expressions import Index, Var, as_index, node_of, nodes_of, require_int, wrap
from tilewright.tracing.frames import index_names

__all__ = [
    "Fragment",
    "Layout",
    "make_full_bank_swizzled_layout",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_wgmma_swizzled_layout",
]


def _as_indices(result: Any) -> list[Index]:
    return [as_index(index) for index in (result if isinstance(result, (tuple, list)) else [result])]


class Layout:
    """Maps an element's indices to its position, or to indices of a row-major array just large enough."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        self._shape = as_shape(shape)
        self._vars = [Var(name) for name in index_names(len(self._shape))]
        self._results = _as_indices(forward_fn(*self._vars))

    def _index_map(self, results: Sequence[Index] | None = None) -> ir.IndexMap:
        return ir.make_index_map(nodes_of(self._vars), nodes_of(self._shape), nodes_of(results or self._results))

    def _apply(self, value: Index, indices: Sequence[Any]) -> Index:
        return simplified(as_index(wrap(ir.substitute(node_of(value), nodes_of(self._vars), nodes_of(indices)))))

    def get_input_shape(self) -> list[Index]:
        return list(self._shape)

    def get_output_shape(self) -> list[Index]:
        return [simplified(as_index(wrap(self._index_map([result]).size))) for result in self._results]

    def map_forward_index(self, indices: Sequence[Any]) -> list[Index]:
        return [self._apply(result, indices) for result in self._results]

    def __call__(self, *indices: Any) -> list[Index]:
        return self.map_forward_index(indices)

    def reshape(self, shape: Any) -> Layout:
        """The same placement of the same elements, indexed in another shape."""
        new_shape = as_shape(shape)
        return Layout(new_shape, lambda *indices: self(*unflatten(flatten(indices, new_shape), self._shape)))

    def expand(self, leading_shape: Any) -> Layout:
        """One copy of this layout for each index of some new, outermost dimensions."""
        count = len(as_shape(leading_shape))
        return Layout(as_shape(leading_shape) + self._shape, lambda *i: [*i[:count], *self(*i[count:])])

    def __repr__(self) -> str:
        return f"Layout({show_shape(self._shape)}, {show_shape(self._vars)} -> {show_shape(self._results)})"


class Fragment(Layout):
    """Maps an element's indices to the thread that holds it, and to a slot among that thread's registers.

    With `replicate` above 1, the thread's function also receives the number of the replica.
    """

    def __init__(
        self,
        shape: Any,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        self._shape = as_shape(shape)
        self._vars = [Var(name) for name in index_names(len(self._shape))]
        self._replica = Var("replica")
        self.replicate_size = require_int(replicate, "`replicate`")
        arguments = [*self._vars, self._replica] if self.replicate_size > 1 else self._vars
        if forward_fn is not None:
            thread, slot = forward_fn(*arguments)
        elif forward_thread_fn is not None:
            thread = forward_thread_fn(*arguments)
            slot = None if forward_index_fn is None else forward_index_fn(*self._vars)
        else:
            raise KernelValueError("a Fragment needs `forward_fn` or `forward_thread_fn`")
        self.thread = as_index(thread)
        self._results = [] if slot is None else _as_indices(slot)

    @cached_property
    def _table(self) -> ir.Table:
        shape = [require_int(extent, "a Fragment's extent") for extent in self._shape]
        slot = None
        if self._results:
            slot = node_of(self._results[0]) if len(self._results) == 1 else self._index_map().offset
        thread, replica = node_of(self.thread), self._replica.node
        return ir.tabulate_fragment(nodes_of(self._vars), shape, thread, slot, replica, self.replicate_size)

    def get_output_shape(self) -> list[Index]:
        return super().get_output_shape() if self._results else [self._table.columns]

    def get_thread_size(self) -> int:
        return len(self._table.cells) // self._table.columns

    def map_forward_thread(self, indices: Sequence[Any]) -> Index:
        return self._apply(self.thread, indices)

    def __repr__(self) -> str:
        return f"Fragment({show_shape(self._shape)}, {show_shape(self._vars)} -> thread {self.thread})"


def _buffer_of(tile: Any) -> Buffer:
    return as_place(tile, "the tile to lay out").buffer


def _static_shape(buffer: Buffer) -> list[int]:
    return [require_int(extent, f"an extent of `{buffer}`") for extent in buffer.shape]


def _swizzled(tile: Any, width: int | None) -> Layout:
    """The standard swizzle with panels of `width` bytes, or the widest that fits."""
    buffer = _buffer_of(tile)
    shape = _static_shape(buffer)
    widest = ir.widest_swizzle(shape, buffer.dtype.type)
    if width is not None and width > widest:
        raise KernelValueError(
            f"`{buffer}` has the shape {show_shape(shape)}, but a {width}-byte swizzle needs rows that come in eights "
            f"and are a multiple of {width} bytes long",
            "use make_swizzled_layout, which picks one that fits",
        )
    standard = ir.swizzled_map(shape, buffer.dtype.type, widest if width is None else width)
    return Layout(shape, lambda *indices: wrap(ir.substitute(standard.offset, standard.vars, nodes_of(indices))))


def make_swizzled_layout(buffer: Any, k_major: bool = True, allow_pad: bool = True) -> Layout:
    """The widest standard swizzle that divides the rows; row-major if none does."""
    return _swizzled(buffer, None)


def make_wgmma_swizzled_layout(buffer: Any, continuity: int | None = None, k_major: bool = True) -> Layout:
    """As `make_swizzled_layout`, with panels that also divide `continuity` elements."""
    tile = _buffer_of(buffer)
    width = ir.widest_swizzle(_static_shape(tile), tile.dtype.type)
    if continuity is not None and width:
        width = math.gcd(width, int(continuity) * tile.dtype.bits // 8)
    return _swizzled(tile, width if width >= 32 else 0)


def make_full_bank_swizzled_layout(buffer: Any) -> Layout:
    return _swizzled(buffer, 128)


def make_half_bank_swizzled_layout(buffer: Any) -> Layout:
    return _swizzled(buffer, 64)


def make_quarter_bank_swizzled_layout(buffer: Any) -> Layout:
    return _swizzled(buffer, 32)


def make_linear_layout(buffer: Any) -> Layout:
    """Row-major order."""
    return Layout(_buffer_of(buffer).shape, lambda *indices: indices)
