"""What a trace may have read beyond its plain arguments: globals, closures, and the attributes and items of objects.

Each such reading becomes a *guard*, which `_core.guards_hold` checks in a few nanoseconds. The walk goes by the names
that the author's code mentions, through the author's own functions, and stops at libraries.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
import os
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tilewright import frameworks
from tilewright.compilation.mentions import Mentions, mentions_of
from tilewright.tracing import dtype
from tilewright.tracing.programs import Macro
from tilewright.tracing.source import SourceFunction

ITEM, ATTRIBUTE, LIST_ITEMS, DICT_ITEMS, CALL = range(5)  # As in runtime_guards.cpp.
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
#: Up to this many elements, reading a CPU tensor is cheap, and notices writes that torch does not count.
_SMALL_TENSOR = 4096
#: Where a torch.nn.Module keeps some of its attributes.
_TORCH_MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
_LEAVES = (type(None), int, float, complex, str, bytes, enum.Enum, dtype, types.BuiltinFunctionType)


class Guard(NamedTuple):
    kind: int
    holder: Any
    key: str | None
    expected: Any


def is_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__")


def outline(array: Any) -> tuple[tuple[int, ...], Any, Any, str]:
    """All that there is to a tensor but its address and its values."""
    strides = array.stride() if hasattr(array, "stride") else getattr(array, "strides", None)
    return tuple(array.shape), strides, array.dtype, str(getattr(array, "device", "cpu"))


def _state(reference: weakref.ref[Any], with_values: bool) -> object:
    array = reference()
    if array is None or frameworks.may_be_traced(array):
        return None
    if not with_values:
        return outline(array)
    if hasattr(array, "tobytes"):
        return outline(array), zlib.crc32(array.tobytes())
    if hasattr(array, "is_inference") and not array.is_inference():
        if not array.is_cpu or array.numel() > _SMALL_TENSOR:
            return outline(array), array._version, array.data_ptr()
    return outline(array), repr(array.tolist())


def _dict_of(value: object) -> dict[str, Any] | None:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


class Dependencies:
    """Starts at a function, and `add` goes on from its arguments."""

    def __init__(self, function: SourceFunction | object) -> None:
        """A SourceFunction keeps its closure as it was when it was decorated. Any other function sees it as it is."""
        root = function.function if isinstance(function, SourceFunction) else function
        self._home = str(getattr(root, "__module__", "")).partition(".")[0]
        #: The author's functions that were met.
        self.functions: dict[types.FunctionType, Mentions] = {}
        #: The variables and attributes that they may read.
        self.named: list[tuple[str, object]] = []
        self._guards: list[Guard] = []
        self._seen: dict[int, object] = {}
        self._waiting: list[tuple[str | None, object]] = []
        self._attributes: set[str] = {"__call__", "__getitem__", "__getattr__", "__wrapped__", "forward"}
        self._owners: list[tuple[Any, set[str]]] = []  #: Each object with attributes, and the names tried on it.
        self._arrays: list[tuple[str | None, Any]] = []
        self.guards = self.add([(None, function)])

    def add(self, values: Iterable[tuple[str | None, object]]) -> tuple[Guard, ...]:
        """The further guards that these values need. Each comes with the name by which the code knows it, if any."""
        self._waiting.extend(values)
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.pop())
            # A function that was found late may mention more attributes of an object that was found early.
            for owner, tried in self._owners:
                for name in sorted(self._attributes - tried):
                    self._visit_attribute(owner, name)
                tried |= self._attributes
        for known_as, array in self._arrays:
            is_read = known_as is None or any(it.reads_values_of(known_as) for it in self.functions.values())
            self._guard_call(functools.partial(_state, weakref.ref(array), is_read))
        guards, self._guards, self._arrays = tuple(self._guards), [], []
        return guards

    def _is_authors(self, module: object, file: str | None) -> bool:
        if file is not None and file.startswith(_OURS):
            return False
        if str(module).partition(".")[0] == self._home or file is None:
            return True
        return not (file.startswith((_STANDARD_LIBRARY, "<frozen")) or "-packages" + os.sep in file)

    def _is_library(self, value: object) -> bool:
        """Is it a module, or a class, that is not the author's?"""
        module: Any = sys.modules.get(value.__module__) if isinstance(value, type) else value
        if not isinstance(module, types.ModuleType):
            return False
        names = vars(module)
        is_built_in = names.get("__file__") is None and names.get("__spec__") is not None
        return is_built_in or not self._is_authors(names.get("__name__"), names.get("__file__"))

    def _is_library_module(self, value: object) -> bool:
        """Nobody rebinds `T`, and every call would pay for the guard."""
        return isinstance(value, types.ModuleType) and self._is_library(value)

    def _guard(self, kind: int, holder: object, name: str, value: object) -> None:
        if not self._is_library_module(value):
            self._guards.append(Guard(kind, holder, name, value))
            self._waiting.append((name, value))

    def _guard_call(self, probe: Callable[[], object]) -> None:
        self._guards.append(Guard(CALL, probe, None, probe()))

    def _visit(self, name: str | None, value: Any) -> None:
        if name is not None:
            self.named.append((name, value))
        if is_array(value):
            self._arrays.append((name, value))
            return
        if isinstance(value, _LEAVES) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        parts: Iterable[object] = ()
        if isinstance(value, (SourceFunction, Macro)):
            source = value._source if isinstance(value, Macro) else value
            self._visit_function(source.function, source)
        elif isinstance(value, types.FunctionType):
            if self._is_authors(value.__globals__.get("__name__"), value.__code__.co_filename):
                self._visit_function(value, None)
            parts = [vars(value).get("__wrapped__")]
        elif isinstance(value, types.MethodType):
            parts = value.__func__, value.__self__
        elif isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
        elif isinstance(value, (tuple, frozenset)):
            parts = value
        elif isinstance(value, list):
            parts = tuple(value)
            self._guards.append(Guard(LIST_ITEMS, value, None, parts))
        elif isinstance(value, dict):
            parts = tuple(itertools.chain.from_iterable(dict.items(value)))
            self._guards.append(Guard(DICT_ITEMS, value, None, parts))
        elif isinstance(value, set):
            self._guard_call(functools.partial(frozenset, value))
        elif type(value).__module__.startswith("tilewright."):
            parts = [getattr(value, "__dict__", {}).get("__wrapped__")]
        elif not self._is_library(value):
            self._owners.append((value, set()))
            if isinstance(value, type):
                parts = [vars(base).get(name) for base in value.__mro__ for name in ("__init__", "__post_init__")]
        self._waiting.extend((None, part) for part in parts if not isinstance(part, _LEAVES))

    def _visit_function(self, function: types.FunctionType, source: SourceFunction | None) -> None:
        mentions = self.functions[function] = mentions_of(function, is_traced=source is not None)
        self._attributes |= mentions.attributes
        for name in sorted(mentions.globals & function.__globals__.keys()):
            self._guard(ITEM, function.__globals__, name, function.__globals__[name])
        self._waiting.extend((None, sys.modules.get(name)) for name in sorted(mentions.imports))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells if source is None else source._cells.items():
            try:
                value = cell.cell_contents
            except ValueError:  # Not yet assigned.
                continue
            if source is None and not self._is_library_module(value):
                self._guards.append(Guard(ATTRIBUTE, cell, "cell_contents", value))
            self._waiting.append((name, value))
        self._waiting.append((None, (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())))

    def _visit_attribute(self, owner: Any, name: str) -> None:
        """Runs none of the owner's code. An instance is held only by its dict, so that it can still die."""
        is_class = isinstance(owner, type)
        own = None if is_class else _dict_of(owner)
        for holder in () if own is None else (own, *map(own.get, _TORCH_MODULE_MEMBERS)):
            if isinstance(holder, dict) and name in holder:
                self._guard(ITEM, holder, name, holder[name])
                return
        kind = owner if is_class else type(owner)
        base = next((base for base in kind.__mro__ if name in vars(base)), None)
        if base is None or self._is_library(base):
            return
        member = vars(base)[name]
        if isinstance(member, types.MemberDescriptorType):
            if not is_class and hasattr(owner, name):
                self._guard(ATTRIBUTE, owner, name, getattr(owner, name))
        elif hasattr(type(member), "__get__"):
            inner = (getattr(member, field, None) for field in ("__func__", "fget", "func"))
            self._waiting.append((name, next(filter(None, inner), member)))
        else:
            self._guard(ATTRIBUTE, kind, name, member)
            if own is not None:
                self._guard_call(functools.partial(operator.contains, own, name))
