"""Reducers: fragments that gather contributions from threads and from the iterations of parallel loops."""

from __future__ import annotations

from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelTypeError, KernelValueError
from tilewright.language._allocation import allocate
from tilewright.language._copies import copy
from tilewright.language._options import options_of
from tilewright.language._reductions import COMBINERS
from tilewright.tracing import state
from tilewright.tracing.buffers import Buffer, Element, as_element, as_region
from tilewright.tracing.expressions import Expr, convert, node_of, wrap
from tilewright.tracing.state import Operation, effect, operation

__all__ = ["alloc_reducer", "finalize_reducer", "reducer_init", "reducer_update"]

_OPERATORS = {"sum": "+", "max": "max", "min": "min", "bitand": "&", "bitor": "|", "bitxor": "^"}


class Reducer(Buffer):
    def __init__(self, shape: Any, dtype: Any, op: str) -> None:
        super().__init__(shape, dtype, ir.Space.Fragment, name="reducer")
        self.op = op

    @property
    def combiner(self) -> int:
        return int(COMBINERS[self.op].value)

    @property
    def origin(self) -> Expr:
        return as_region(self, "").first.address()

    def update(self, element: Element, term: Any) -> None:
        state.current().emit(effect("reducer_update", element.address(), term, self.combiner))

    def write(self, element: Element, value: Any) -> None:
        terms = self._terms_in(node_of(value), element)
        if not terms:
            super().write(element, value)
        for term in terms or ():
            self.update(element, term)

    def _terms_in(self, value: ir.Expr, element: Element) -> list[Expr] | None:
        """What `value` combines `element` with, if that is all it does."""
        if value.equals(element.node):
            return []
        if value.op == "cast" and value.args[0].equals(element.node) and wrap(value).dtype.bits > self.dtype.bits:
            return [] if wrap(value).dtype.is_float == self.dtype.is_float else None
        subtracts = self.op == "sum" and value.op == "-"
        if value.op == _OPERATORS[self.op] or subtracts:
            for old, term in [value.args] if subtracts else [value.args, value.args[::-1]]:
                earlier = None if term.reads(self.node) else self._terms_in(old, element)
                if earlier is not None:
                    return [*earlier, -wrap(term) if subtracts else wrap(term)]
        return None


def _as_reducer(buffer: Any, what: str) -> Reducer:
    if not isinstance(buffer, Reducer):
        raise KernelTypeError(f"{what} needs a reducer, but `{buffer}` is none", "allocate it with T.alloc_reducer")
    return buffer


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Buffer:
    """A fragment that parallel loops may update from several iterations at once, with `op`."""
    if op not in _OPERATORS:
        raise KernelValueError(f"{op!r} is no operation of a reducer", f"use one of {', '.join(_OPERATORS)}")
    reducer = Reducer(shape, dtype, op)
    if op.startswith("bit") and reducer.dtype.is_float:
        raise KernelTypeError(f"the bitwise reducer op {op!r} requires an integer dtype, but got {reducer.dtype}")
    return allocate(reducer)


def reducer_init(reducer: Buffer, init: Any = None) -> Operation:
    """Starts gathering from `init`, or from the operation's identity."""
    gatherer = _as_reducer(reducer, "T.reducer_init")
    start = wrap(ir.identity_of(COMBINERS[gatherer.op], gatherer.dtype.type)) if init is None else init
    return operation("reducer_init", gatherer.origin, convert(start, gatherer.dtype), gatherer.combiner)


def reducer_update(target: Any, value: Any) -> None:
    """Contributes `value` to an element of a reducer."""
    element = as_element(target, "the target of T.reducer_update")
    reducer = _as_reducer(element.buffer, "T.reducer_update")
    reducer.update(element, convert(value, reducer.dtype))


def finalize_reducer(reducer: Buffer, dst: Any = None, batch: int = 1, annotations: Any = None) -> Operation | None:
    """Ends gathering. The result can then be read from `dst`, or without one from the reducer."""
    options_of("T.finalize_reducer", annotations)
    gatherer = _as_reducer(reducer, "T.finalize_reducer")
    state.current().emit(effect("reducer_finalize", gatherer.origin, gatherer.combiner))
    return None if dst is None else copy(reducer, dst)
