"""TVM's spellings of statements, for programs that build them by calls rather than by Python's syntax."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelError, KernelTypeError
from tilewright.language._annotations import annotate_min_blocks_per_sm, import_source
from tilewright.language._options import options_of, pass_over
from tilewright.language._warps import comm_reducer
from tilewright.tracing import state
from tilewright.tracing.buffers import Buffer, as_shape
from tilewright.tracing.expressions import Expr, Var, as_condition, convert
from tilewright.tracing.frames import Frame
from tilewright.tracing.snapshots import Deferred
from tilewright.tracing.state import BlockKind, Operation, Trace

__all__ = [
    "While",
    "attr",
    "block",
    "block_attr",
    "break_loop",
    "buffer_store",
    "continue_loop",
    "get_let_value",
    "has_let_value",
    "let",
    "loop_break",
    "meta_var",
    "reads",
    "sblock",
    "sblock_attr",
    "writes",
]

_HONOURED_ATTRIBUTES: dict[str, Callable[[Any], None]] = {
    "pragma_import_c": import_source,
    "tl.min_blocks_per_sm": annotate_min_blocks_per_sm,
}


class attr(Frame):
    """Annotates its body; or, given a T.comm_reducer, supplies that to the T.tvm_thread_allreduce inside it."""

    def __init__(self, node: Any, attr_key: str, value: Any) -> None:
        self._node = node
        if attr_key in _HONOURED_ATTRIBUTES:
            _HONOURED_ATTRIBUTES[attr_key](value)
        elif not isinstance(node, comm_reducer) and attr_key != "async_scope":
            pass_over("T.attr", attr_key)

    def open(self, trace: Trace, names: Sequence[str]) -> None:
        if isinstance(self._node, comm_reducer):
            trace.thread_reducer = self._node


class sblock(Frame):
    """Groups statements, which run as they would without it."""

    def __init__(self, name: str = "", no_realize: bool = False) -> None:
        state.current("T.sblock")

    def open(self, trace: Trace, names: Sequence[str]) -> None:
        pass


def sblock_attr(attrs: Mapping[str, Any]) -> None:
    options_of("T.sblock_attr", attrs)


def reads(*buffer_slices: Any) -> None:
    """Declares what a T.sblock touches, which the compiler reads off its statements instead."""


block, block_attr, writes = sblock, sblock_attr, reads


class While(Frame):
    """`with T.While(condition):` is Python's `while`."""

    def __init__(self, condition: Any) -> None:
        self._condition = as_condition(condition)

    def open(self, trace: Trace, names: Sequence[str]) -> None:
        loc = trace.loc()
        trace.open(BlockKind.LOOP, lambda body: ir.while_loop(loc, self._condition.node, body))


def _jump(what: str, kind: ir.JumpKind) -> Operation:
    if not any(block.kind is BlockKind.LOOP for block in state.current(what).blocks):
        raise KernelError(f"{what} is outside every sequential loop", "to end a thread, use T.thread_return()")
    return Operation(state.current().jump(kind))


def loop_break() -> Operation:
    """Leaves the innermost device loop."""
    return _jump("T.loop_break", ir.JumpKind.Break)


break_loop = loop_break


def continue_loop() -> Operation:
    """Goes on to the next iteration of the innermost device loop."""
    return _jump("T.continue_loop", ir.JumpKind.Continue)


def buffer_store(buffer: Buffer, value: Any, indices: Any) -> None:
    buffer[as_shape(indices)] = value


def let(v: Var, value: Any) -> None:
    """Gives a value to a symbol, such as `T.int32()` makes, for the rest of the enclosing block."""
    if not isinstance(v, Var):
        raise KernelTypeError(f"T.let binds a symbol, not `{v}`", "assign the value to a name instead")
    trace, node = state.current("T.let"), convert(value, v.dtype).node
    trace.emit(ir.let(trace.loc(), v.node, node))
    trace.facts.define(v.node, node)


def meta_var(value: Any) -> Any:
    """`name = T.meta_var(value)` makes the name stand for the expression itself, evaluated at each use."""
    if isinstance(value, (tuple, list)):
        return type(value)(map(meta_var, value))
    return Deferred(value) if isinstance(value, Expr) and not value.node.is_timeless else value


def has_let_value(var: Any) -> bool:
    """Does `var` name an element of a buffer?"""
    return get_let_value(var) is not None


def get_let_value(var: Any) -> Any:
    return var.element if isinstance(var, Var) else None
