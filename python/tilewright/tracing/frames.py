"""Frames: the objects that open a loop, a branch or a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelTypeError
from tilewright.tracing import state
from tilewright.tracing.expressions import Expr
from tilewright.tracing.state import BlockKind, Trace


class Frame:
    """Entered by `with`, by `for` if it is a loop, or by assignment, which holds until the enclosing block ends."""

    def open(self, trace: Trace, names: Sequence[str]) -> Any:
        """Opens its blocks and returns its variables, named after the author's if there are `names`."""
        raise NotImplementedError

    def __enter__(self) -> Any:
        trace = state.current()
        self._depth = len(trace.blocks)
        return self.open(trace, ())

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None:
            state.current().close_to(self._depth)


class Loop(Frame):
    def __iter__(self) -> Any:
        raise KernelTypeError(
            "a device loop is not a Python iterable",
            "put it directly in a `for` statement of a kernel or T.macro; in a comprehension, use range(...)",
        )


class Branch:
    """A device `if`, traced an arm at a time."""

    def __init__(self, trace: Trace, condition: Expr) -> None:
        self._trace = trace
        self._condition = condition.node
        self._loc = trace.loc()
        self._depth = len(trace.blocks)
        self._arms = [ir.seq([]), ir.seq([])]

    def _open(self, arm: int, holds: ir.Expr) -> bool:
        self._trace.close_to(self._depth)
        block = self._trace.open(BlockKind.BRANCH, lambda body: self._arms.__setitem__(arm, body))
        block.run_only_if(holds)
        return True

    def then(self) -> bool:
        return self._open(0, self._condition)

    def otherwise(self) -> bool:
        return self._open(1, ir.call("not", [self._condition]))

    def statement(self) -> ir.Stmt:
        return ir.when(self._loc, self._condition, *self._arms)

    def end(self) -> None:
        self._trace.close_to(self._depth)
        statement = self.statement()
        if not statement.is_empty:
            self._trace.emit(statement)


def open_guard(trace: Trace, condition: Expr) -> None:
    """Opens a block that runs only where `condition` holds."""
    loc = trace.loc()
    block = trace.open(BlockKind.BRANCH, lambda body: ir.when(loc, condition.node, body, ir.seq([])))
    block.run_only_if(condition.node)


def pick_names(names: Sequence[str], defaults: Sequence[str]) -> list[str]:
    if len(names) != len(defaults):
        return list(defaults)
    return [name if name != "_" else default for name, default in zip(names, defaults, strict=True)]


def index_names(count: int) -> list[str]:
    return ["ijk"[axis] if count <= 3 else f"i{axis}" for axis in range(count)]
