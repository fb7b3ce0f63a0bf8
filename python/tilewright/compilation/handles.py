"""Making kernels and jit functions known to torch's tracers."""

from __future__ import annotations

import contextlib
import functools
import sys

from tilewright import frameworks
from tilewright.simulation.imports import when_imported

_for_ever = contextlib.ExitStack()


def handle_for(owner: object) -> str:
    """A name for it that a traced program can hold."""
    if "torch" in sys.modules:
        _allow_in_closures(type(owner))  # type: ignore[arg-type]
    return frameworks.new_handle(owner)


@functools.cache
def _allow_in_closures(kind: type) -> None:
    """An older Dynamo refuses any object that an `autograd.Function` has in its closure, unless it knows its class."""

    def register() -> None:
        variables = sys.modules["torch._dynamo"].variables
        handlers = variables.builder.SourcelessBuilder._type_handlers
        handlers.setdefault(kind, lambda _, value: variables.UserDefinedObjectVariable(value))

    if sys.modules["torch"].__version__ < "2.11":
        _for_ever.enter_context(when_imported("torch._dynamo", register))
