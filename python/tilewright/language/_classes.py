"""Decorators for an author's classes, whose objects keep device state while a kernel is traced."""

from __future__ import annotations

import dis
import inspect
from typing import TypeVar

from tilewright.tracing.programs import macro

__all__ = ["inline", "meta_class"]

Class = TypeVar("Class", bound=type)

inline = macro


def meta_class(cls: Class) -> Class:
    """Makes a macro of each method that stores to an element, so that its `if` and `for` may be the device's."""
    for name, method in list(vars(cls).items()):
        is_plain = inspect.isfunction(method) and not name.startswith("__")
        if is_plain and any(step.opname == "STORE_SUBSCR" for step in dis.get_instructions(method)):
            setattr(cls, name, macro(method))
    return cls
