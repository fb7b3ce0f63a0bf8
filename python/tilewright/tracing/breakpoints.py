"""`breakpoint()` in a kernel: a mark in the program, and what Python's names held as it was traced."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from tilewright._core import ir
from tilewright.tracing import state
from tilewright.tracing.buffers import Buffer, Cell
from tilewright.tracing.expressions import Expr, Var, wrap
from tilewright.tracing.prim_func import BREAKPOINTS
from tilewright.tracing.rewriter import HOOKS


class Breakpoint(NamedTuple):
    constants: dict[str, Any]  #: The names that hold Python's own values.
    aliases: dict[str, tuple[str, int]]  #: Those that hold a variable or buffer of the program's: its name and id.


def mark() -> None:
    trace = state.current()
    if os.environ.get("PYTHONBREAKPOINT") == "0":
        return
    found = Breakpoint(dict(trace.frames[-1].f_globals), {})
    for frame in trace.frames:
        for name, value in frame.f_locals.items():
            held = value.buffer if isinstance(value, Cell) and not value.buffer.shape else value
            found.constants.pop(name, None)
            found.aliases.pop(name, None)
            if isinstance(held, (Var, Buffer)):
                found.aliases[name] = held.name, held.node.id
            elif not name.startswith(HOOKS) and (not isinstance(held, Expr) or isinstance(held, (int, float))):
                found.constants[name] = held
    marks = trace.attrs.setdefault(BREAKPOINTS, [])
    trace.emit(state.effect("record", wrap(ir.make_string("breakpoint")), len(marks)))
    marks.append(found)
