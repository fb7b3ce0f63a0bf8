"""Jit functions as methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_TAKE_ARGUMENTS = ("compile", "explain", "get_kernel_source", "get_tir", "offload", "simulate")


class MayBeMethod:
    """Becomes a method if its first parameter is `self`. TileLang binds none, so any other stays as it is."""

    def __set_name__(self: Any, owner: type, name: str) -> None:
        if next(iter(self.signature.parameters), None) == "self":
            setattr(owner, name, _Method(self))


class _Method:
    def __init__(self, function: Any) -> None:
        self.func = function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.func if instance is None else _BoundMethod(self.func, instance)


class _BoundMethod:
    def __init__(self, function: Any, instance: object) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._bound(self.__func__)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(object.__getattribute__(self, "__func__"), name)
        return self._bound(member) if name in _TAKE_ARGUMENTS else member

    def _bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            is_given = bool(args) and args[0] is self.__self__  # As it has to be under TileLang.
            return function(*args, **kwargs) if is_given else function(self.__self__, *args, **kwargs)

        return call
