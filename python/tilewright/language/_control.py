"""Loops, explicit branches and jumps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelError, KernelTypeError, KernelValueError, UnsupportedError
from tilewright.language._launch import get_block_binding, get_block_extent, get_thread_binding, get_thread_extent
from tilewright.language._options import options_of
from tilewright.layout import Fragment
from tilewright.tracing import state
from tilewright.tracing.buffers import as_shape, provably, show_shape, simplified, unflatten
from tilewright.tracing.dtypes import INT32
from tilewright.tracing.expressions import Expr, Folded, Index, as_condition, as_index, call, require_int
from tilewright.tracing.frames import Branch, Frame, Loop, index_names, open_guard, pick_names
from tilewright.tracing.loops import ParallelLoop, SerialLoop
from tilewright.tracing.state import BlockKind, Operation, Trace

__all__ = [
    "Else",
    "If",
    "Parallel",
    "Persistent",
    "Pipelined",
    "Serial",
    "Then",
    "Unroll",
    "Vectorized",
    "evaluate",
    "grid",
    "parallel",
    "serial",
    "thread_binding",
    "thread_return",
    "unroll",
    "vectorized",
]


def serial(start: Any, stop: Any = None, step: Any = None, *, annotations: Any = None) -> Loop:
    """A loop that each thread runs in order, as `range` does in a kernel."""
    stages = options_of("T.serial", annotations, num_stages=0)["num_stages"]
    return Pipelined(start, stop, stages) if stages and step is None else SerialLoop(start, stop, step)


def unroll(
    start: Any,
    stop: Any = None,
    step: Any = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> Loop:
    """T.serial, unrolled wholly or by `unroll_factor`."""
    options = options_of("T.unroll", annotations, pragma_unroll_explicit=explicit, pragma_unroll_factor=unroll_factor)
    explicit, unroll_factor = options.values()
    if explicit and unroll_factor is not None:
        raise KernelValueError("T.unroll's `explicit` and `unroll_factor` are mutually exclusive")
    factor = 0 if unroll_factor is None else require_int(unroll_factor, "`unroll_factor`")
    return SerialLoop(start, stop, step, ir.LoopKind.Unrolled, factor)


def vectorized(start: Any, stop: Any = None, *, annotations: Any = None) -> Loop:
    """Independent iterations in one thread, merged into wide accesses."""
    options_of("T.vectorized", annotations)
    return SerialLoop(start, stop, None, ir.LoopKind.Vectorized)


Serial, Unroll, Vectorized = serial, unroll, vectorized


def Pipelined(
    start: Any,
    stop: Any = None,
    num_stages: int = 0,
    order: Any = None,
    stage: Any = None,
    annotations: Any = None,
    group: Any = None,
    sync: Any = None,
) -> Loop:
    """T.serial, with copies that may run up to `num_stages` iterations ahead. The schedule arguments are hints."""
    # Before TileLang 0.1.15, the list `sync` stood where `annotations` does.
    options = options_of("T.Pipelined", None if isinstance(annotations, list) else annotations, num_stages=num_stages)
    stages = require_int(options["num_stages"], "`num_stages`")
    if stages <= 0 and order and stage:
        stages = max(stage) + 1
    return SerialLoop(start, stop, None, ir.LoopKind.Pipelined, stages) if stages > 0 else SerialLoop(start, stop)


def loop_table(extents: Sequence[Index], layout: Any) -> ir.Table | None:
    """The table of a loop whose author said which thread runs which iteration."""
    if layout is None:
        return None
    if not isinstance(layout, Fragment):
        raise KernelTypeError(f"`loop_layout` must be a T.Fragment, but is `{layout}`")
    if not provably(math.prod(layout.get_input_shape()) == math.prod(extents)):
        raise KernelValueError(
            f"`loop_layout` has the shape {show_shape(layout.get_input_shape())}, "
            f"but the loop runs over {show_shape(extents)}"
        )
    return layout._table


def Parallel(
    *extents: Any,
    coalesced_width: int | None = None,
    loop_layout: Fragment | None = None,
    prefer_async: bool | None = None,
    annotations: Any = None,
) -> Loop:
    """Independent iterations, shared among the block's threads."""
    annotated = options_of("T.Parallel", annotations, parallel_loop_layout=None)["parallel_loop_layout"]
    return ParallelLoop(extents, loop_table(as_shape(extents), annotated if loop_layout is None else loop_layout))


class parallel(Loop):
    """T.Parallel in one dimension, from `start` up to `stop`."""

    def __init__(self, start: Any, stop: Any = None, *, annotations: Any = None) -> None:
        self._start: Any = 0 if stop is None else start
        self._loop = Parallel(start if stop is None else stop - start, annotations=annotations)

    def open(self, trace: Trace, names: Sequence[str]) -> Expr:
        return self._loop.open(trace, names) + self._start


class grid(Loop):
    """Nested serial loops, the first outermost."""

    def __init__(self, *extents: Any) -> None:
        self._extents = extents

    def open(self, trace: Trace, names: Sequence[str]) -> Any:
        chosen = pick_names(names, index_names(len(self._extents)))
        indices = [SerialLoop(extent).open(trace, [name]) for extent, name in zip(self._extents, chosen, strict=True)]
        return indices[0] if len(indices) == 1 else tuple(indices)


class Persistent(Loop):
    """Every `wave_size`-th tile of `domain` from `index` on, in groups of `group_size` columns."""

    def __init__(
        self,
        domain: Sequence[Any],
        wave_size: Any,
        index: Any,
        group_size: Any = 8,
        num_stages: int = 0,
        *,
        annotations: Any = None,
    ) -> None:
        options_of("T.Persistent", annotations)
        self._domain = as_shape(domain)
        self._wave_size, self._index, self._group_size = wave_size, index, group_size

    def open(self, trace: Trace, names: Sequence[str]) -> Any:
        *outer, width = self._domain
        group = simplified(as_index(call("max", call("min", self._group_size, width), 1)))
        shape = [(width + group - 1) // group, *outer, group]
        tickets = math.prod(shape)
        wave = SerialLoop((tickets - self._index + self._wave_size - 1) // self._wave_size).open(trace, ["wave"])
        ticket = trace.snapshot("ticket", wave * self._wave_size + self._index)
        first, *middle, last = unflatten(ticket, shape)
        chosen = pick_names(names, index_names(len(self._domain)))
        indices = [simplified(as_index(value)) for value in (*middle, first * group + last)]
        values = [Folded(INT32, value) if isinstance(value, int) else value for value in indices]
        coordinates = [trace.snapshot(name, value) for name, value in zip(chosen, values, strict=True)]
        if not provably(width % group == 0):
            open_guard(trace, coordinates[-1] < width)
        return coordinates[0] if len(coordinates) == 1 else tuple(coordinates)


class thread_binding(Loop):
    """The hardware index that `thread` names, such as "threadIdx.x", whose range T.Kernel has set."""

    def __init__(self, start: Any, stop: Any = None, thread: str | None = None, *, annotations: Any = None) -> None:
        options_of("T.thread_binding", annotations)
        if isinstance(stop, str):
            stop, thread = None, stop
        self._start: Any = 0 if stop is None else start
        self._stop: Any = start if stop is None else stop
        self._thread = thread

    def open(self, trace: Trace, names: Sequence[str]) -> Expr:
        kind, _, axis = (self._thread or "").partition(".")
        if kind not in ("threadIdx", "blockIdx") or axis not in ("x", "y", "z"):
            raise UnsupportedError(f"T.thread_binding cannot bind {self._thread!r}", 'use one such as "threadIdx.x"')
        dim, is_thread = "xyz".index(axis), kind == "threadIdx"
        index = get_thread_binding(dim) if is_thread else get_block_binding(dim)
        extent = get_thread_extent(dim) if is_thread else get_block_extent(dim)
        if not (provably(self._start == 0) and provably(self._stop == extent)):
            raise KernelValueError(
                f"T.thread_binding runs from {self._start} to {self._stop}, but {self._thread} runs from 0 to {extent}",
                "give T.Kernel the same extent",
            )
        return trace.snapshot(pick_names(names, ["index"])[0], index)


class If(Frame):
    """A device branch whose arms are `with T.Then():` and `with T.Else():`."""

    def __init__(self, condition: Any) -> None:
        self._condition = as_condition(condition)

    def open(self, trace: Trace, names: Sequence[str]) -> None:
        def finish(body: ir.Stmt) -> ir.Stmt:
            if not body.is_empty:
                raise KernelError("a T.If can hold only `with T.Then():` and `with T.Else():`")
            return branch.statement()

        block = trace.open(BlockKind.BRANCH, finish)
        branch = block.owner = Branch(trace, self._condition)


def _enclosing_branch(trace: Trace, what: str) -> Branch:
    owner = trace.blocks[-1].owner
    if not isinstance(owner, Branch):
        raise KernelError(f"{what} must be directly inside `with T.If(condition):`")
    return owner


class Then(Frame):
    def open(self, trace: Trace, names: Sequence[str]) -> None:
        _enclosing_branch(trace, "T.Then").then()


class Else(Frame):
    def open(self, trace: Trace, names: Sequence[str]) -> None:
        _enclosing_branch(trace, "T.Else").otherwise()


def thread_return() -> Operation:
    """Ends the calling thread."""
    return Operation(ir.jump(state.here(), ir.JumpKind.ExitThread))


def evaluate(value: Any) -> None:
    """Makes a statement of `value`, also from a plain Python function."""
    state.current("T.evaluate").evaluate(value)
