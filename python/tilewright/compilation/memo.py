"""Keys for a jit function's memo. Arguments that could trace differently get different keys, even if they are equal."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping
from typing import Any

from tilewright.tracing import Expr


class _Identity:
    """Stands for an expression, whose `==` builds another expression."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def is_plain(value: object) -> bool:
    """Is the value, with its type, a key as it stands? Zero has two signs, and NaN equals nothing."""
    if isinstance(value, float):
        return value < 0 or value > 0
    return value is None or isinstance(value, (int, str, enum.Enum)) or type(value).__name__ == "dtype"


def freeze(name: str, value: Any) -> Any:
    if isinstance(value, float):
        return float, value.hex()
    if is_plain(value):
        return type(value), value
    if isinstance(value, Expr):
        return _Identity(value)
    if isinstance(value, (tuple, list)):
        return type(value), tuple(freeze(name, item) for item in value)
    if isinstance(value, Mapping):
        return type(value), tuple((freeze(name, key), freeze(name, item)) for key, item in value.items())
    if isinstance(value, (set, frozenset)):
        return type(value), frozenset(freeze(name, item) for item in value)
    if hasattr(value, "__dlpack__"):
        return _Identity(value)
    if not isinstance(value, Hashable):
        raise TypeError(f"`{name}` selects a kernel, so it must be hashable, which a {type(value).__name__} is not")
    return type(value), value


def key_of(arguments: Mapping[str, Any]) -> Hashable:
    return tuple((name, freeze(name, value)) for name, value in arguments.items())
