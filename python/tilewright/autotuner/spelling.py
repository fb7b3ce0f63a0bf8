"""What the author wrote, as text that is the same in every process and under every version of Tilewright."""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any

from tilewright.compilation.dependencies import Dependencies, is_array, outline
from tilewright.errors import KernelError
from tilewright.tracing import Expr
from tilewright.tracing.source import SourceFunction


def spell(value: Any) -> str:
    """An object is known only by its class, a function by its name, and a tensor by its outline."""
    if isinstance(value, enum.Enum):
        return spell(value.value)
    if is_array(value):
        shape, strides, dtype, device = outline(value)
        return f"tensor{spell([shape, strides, str(dtype), device.partition(':')[0]])}"
    if isinstance(value, (tuple, list)):
        return f"[{', '.join(map(spell, value))}]"
    if isinstance(value, (Mapping, set, frozenset)):
        return f"{{{', '.join(sorted(map(spell, value.items() if isinstance(value, Mapping) else value)))}}}"
    if isinstance(value, functools.partial):
        return spell([value.func, value.args, value.keywords])
    if dataclasses.is_dataclass(type(value)):
        return spell([type(value), *(getattr(value, field.name, None) for field in dataclasses.fields(value))])
    if isinstance(value, CodeType):
        return spell([value.co_code, value.co_names, value.co_consts])
    if value is None or isinstance(value, (int, float, str, bytes, Expr)) or type(value).__name__ == "dtype":
        return str(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _text_of(function: FunctionType) -> str:
    """Without decorators or comments. A lambda, or a function whose source is gone, has only its bytecode."""
    try:
        if function.__code__.co_name != "<lambda>":
            definition = SourceFunction(function).definition
            return "\n".join(map(ast.unparse, [definition.args, *definition.body]))
    except (OSError, KernelError):
        pass
    return spell(function.__code__)


def spell_with_dependencies(function: object, arguments: Iterable[object] = ()) -> str:
    """Its code, that of the author's functions which it names, and the values that they read but do not assign."""
    dependencies = Dependencies(function)
    dependencies.add((None, value) for value in arguments)
    assigned = {name for mentions in dependencies.functions.values() for name in mentions.assigned}
    # What a list or a dict holds is left out, as it is often a log that grows with each call.
    values = {
        f"{name} = {spell(value)}"
        for name, value in dependencies.named
        if name not in assigned and not isinstance(value, (list, dict, set))
    }
    return "\n".join([*sorted(map(_text_of, dependencies.functions)), *sorted(values)])
