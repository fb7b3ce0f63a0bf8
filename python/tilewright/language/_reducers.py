"""Reducers: fragments that gather contributions from the iterations of parallel loops.

A reducer always holds its final value so far. `r[i] = op(r[i], v)` in a parallel loop is right as it stands, as the
owner of `r[i]` then runs those iterations in order. Where the loop allows, each iteration instead keeps its own term,
and a reduction after the loop combines them.
"""

from __future__ import annotations

import math
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelTypeError, KernelValueError
from tilewright.language._allocation import allocate
from tilewright.language._copies import assign_each, copy, fill
from tilewright.language._options import options_of
from tilewright.language._reductions import COMBINERS
from tilewright.tracing import state
from tilewright.tracing.buffers import Buffer, Element, Region, Span, as_element, as_region, flatten
from tilewright.tracing.expressions import Expr, Index, convert, node_of, wrap
from tilewright.tracing.loops import ParallelLoop
from tilewright.tracing.state import BlockKind, Operation

__all__ = ["alloc_reducer", "finalize_reducer", "reducer_init", "reducer_update"]

_OPERATORS = {"sum": "+", "max": "max", "min": "min", "bitand": "&", "bitor": "|", "bitxor": "^"}


class Reducer(Buffer):
    def __init__(self, shape: Any, dtype: Any, op: str) -> None:
        super().__init__(shape, dtype, ir.Space.Fragment, name="reducer")
        self.op = op

    @property
    def identity(self) -> Expr:
        return wrap(ir.identity_of(COMBINERS[self.op], self.dtype.type))

    def combined(self, old: Expr, term: Expr) -> Expr:
        return wrap(ir.combine(COMBINERS[self.op], old.node, term.node))

    def write(self, element: Element, value: Any) -> None:
        term = self._term_in(node_of(value), element)
        partial = None if term is None else self._partial_for(element)
        if term is None or partial is None:
            super().write(element, value)
        else:
            partial.store(self.combined(partial, term))

    def _term_in(self, value: ir.Expr, element: Element) -> Expr | None:
        """`v`, if `value` is `op(element, v)`."""
        if value.op == _OPERATORS[self.op]:
            for old, term in (value.args, value.args[::-1]):
                if old.equals(element.node) and not term.reads(self.node):
                    return wrap(term)
        return None

    def _partial_for(self, element: Element) -> Element | None:
        """This iteration's own slot for its terms of `element`, if the loop around it can have such slots."""
        trace = state.current()
        loops = [block.owner for block in trace.blocks if block.kind is BlockKind.PARALLEL]
        loop = loops[0] if len(loops) == 1 else None
        if not isinstance(loop, ParallelLoop) or not all(isinstance(extent, int) for extent in loop.extents):
            return None
        # The loop's variables that index the reducer come first, in that order. All others make one last dimension.
        others = dict(zip(loop.vars, loop.extents, strict=True))
        kept: dict[Expr, Index] = {}
        spans = []
        for index in element.indices:
            if isinstance(index, Expr) and index in others:
                kept[index] = others.pop(index)  # type: ignore[call-overload]
                spans.append(Span(0, kept[index]))
            elif _is_invariant(node_of(index), loop):
                spans.append(Span(index, 1))
            else:
                return None
        count = math.prod(others.values())
        if count == 1:
            return None

        terms = Buffer((*kept.values(), count), self.dtype, ir.Space.Fragment, name=f"{self.name}_terms")
        whole, loc = as_region(terms, ""), trace.loc()
        loop.before += [ir.alloc(loc, terms.node), assign_each(whole, lambda position: self.identity)]
        loop.after.append(ir.reduce(loc, whole.node, Region(self, spans).node, len(kept), COMBINERS[self.op], False))
        return Element(terms, [*kept, flatten(list(others), list(others.values()))])


def _is_invariant(index: ir.Expr, loop: ParallelLoop) -> bool:
    # Whatever the loop's body binds is younger than the loop's own variables.
    return index.is_timeless and all(var.id < loop.vars[0].node.id for var in index.vars())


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
    return fill(gatherer, gatherer.identity if init is None else init)


def reducer_update(target: Any, value: Any) -> None:
    """Contributes `value` to an element of a reducer."""
    element = as_element(target, "the target of T.reducer_update")
    reducer = _as_reducer(element.buffer, "T.reducer_update")
    element.store(reducer.combined(element, convert(value, reducer.dtype)))


def finalize_reducer(reducer: Buffer, dst: Any = None, batch: int = 1, annotations: Any = None) -> Operation | None:
    """Ends gathering. The result can then be read from `dst`, or without one from the reducer."""
    options_of("T.finalize_reducer", annotations)
    _as_reducer(reducer, "T.finalize_reducer")
    return None if dst is None else copy(reducer, dst)
