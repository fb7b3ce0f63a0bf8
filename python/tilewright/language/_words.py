"""Loads and stores of a stated width, as 32-bit words, whatever the buffer's dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelTypeError
from tilewright.tracing import state
from tilewright.tracing.buffers import Element, as_element
from tilewright.tracing.dtypes import UINT32
from tilewright.tracing.expressions import Expr, as_expr, convert, select, wrap
from tilewright.tracing.state import Operation, guarded

_WIDEST = 128


def _accesses(place: Any, bits: int, space: ir.Space, what: str) -> list[tuple[Element, int]]:
    """The first element and the count of each access that the hardware makes."""
    first = as_element(place, f"the operand of {what}")
    if first.buffer.space is not space or first.dtype.bits * first.dtype.lanes > bits:
        raise KernelTypeError(f"{what} cannot reach `{first}`, a {first.dtype} in the scope {first.buffer.scope()}")
    count = min(bits, _WIDEST) // first.dtype.bits
    return [(first.advanced(part * count // first.dtype.lanes), count) for part in range(max(1, bits // _WIDEST))]


def _loader(name: str, space: ir.Space, bits: int) -> Callable[..., Expr]:
    def load(src: Any, pred: Any = True) -> Expr:
        """The aligned bits from `src` on; zeros, unless `pred`."""
        words, part = [], UINT32.with_lanes(min(bits, _WIDEST) // 32)
        for first, count in _accesses(src, bits, space, f"T.{name}"):
            loaded = wrap(ir.bitcast(part.type, ir.load(first.buffer.node, first.index_nodes, count)))
            value = select(True if pred is None else pred, loaded, convert(0, part))
            if bits <= _WIDEST:
                return value
            words += [ir.lane(value.node, lane) for lane in range(part.lanes)]
        return wrap(ir.pack(words))

    load.__name__ = load.__qualname__ = name
    return load


def _storer(name: str, space: ir.Space, bits: int) -> Callable[..., Operation]:
    def store(dst: Any, value: Any, pred: Any = True) -> Operation:
        """Writes the value's bits from `dst` on, which is aligned to them; if `pred`."""
        kind = as_expr(value).dtype
        if kind.bits * kind.lanes != bits:
            raise KernelTypeError(f"T.{name} stores {bits} bits, but `{value}` is {kind}")
        trace, size = state.current(f"T.{name}"), min(bits, _WIDEST) // 32
        words = trace.snapshot("words", wrap(ir.bitcast(UINT32.with_lanes(bits // 32).type, as_expr(value).node))).node
        stores = []
        for part, (first, count) in enumerate(_accesses(dst, bits, space, f"T.{name}")):
            piece = words if bits <= _WIDEST else ir.pack([ir.lane(words, part * size + lane) for lane in range(size)])
            elements = ir.bitcast(first.dtype.with_lanes(count).type, piece)
            stores.append(ir.store(trace.loc(), first.buffer.node, first.index_nodes, elements))
        return Operation(guarded(True if pred is None else pred, *stores))

    store.__name__ = store.__qualname__ = name
    return store


_GENERATED = {
    f"{verb}{letter}{bits}": make(f"{verb}{letter}{bits}", space, bits)
    for verb, make in (("ld", _loader), ("st", _storer))
    for letter, space, widths in (("g", ir.Space.Global, (32, 64, 128, 256)), ("s", ir.Space.Shared, (32, 64, 128)))
    for bits in widths
}
globals().update(_GENERATED)

__all__ = [*_GENERATED]
