"""A jit function's memo. Arguments that could trace differently get different keys, even if they are equal."""

from __future__ import annotations

import dataclasses
import enum
import functools
import numbers
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tilewright import _core
from tilewright.compilation.dependencies import Dependencies, Guard, is_array, outline
from tilewright.compilation.kernel import JITKernel
from tilewright.target import entered_targets
from tilewright.tracing import Constant, Expr

_PLAIN_TYPES = frozenset([type(None), bool, int, str])


class _Identity:
    """Stands for an object without comparing it, and if it can, without keeping it alive."""

    def __init__(self, value: object) -> None:
        self._id = id(value)
        self._get: Callable[[], object] = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._get() is self._get() is not None


def is_plain(value: object) -> bool:
    """Is the value, with its type, a key as it stands? Zero has two signs, and NaN equals nothing."""
    if isinstance(value, float):
        return value < 0 or value > 0
    return value is None or isinstance(value, (int, str, enum.Enum)) or type(value).__name__ == "dtype"


def freeze(value: Any, objects: list[object]) -> Any:
    """A key. Adds to `objects` those parts of `value` that may change while the key stays the same."""
    kind = type(value)
    return (kind, value) if kind in _PLAIN_TYPES else _freezer(kind)(value, objects)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _freezer(kind: type) -> Callable[[Any, list[object]], Hashable]:
    """Chosen once for each class, since a wrapper may pass its configuration before every launch."""
    is_itself_only = kind.__eq__ is object.__eq__
    if issubclass(kind, (int, str, enum.Enum)) or kind.__name__ == "dtype":
        return lambda value, _: (kind, value)
    if issubclass(kind, (numbers.Number, bytearray)):
        return lambda value, _: (kind, repr(value))
    if issubclass(kind, Expr):
        return lambda value, _: _Identity(value)
    if issubclass(kind, (tuple, list)):
        return lambda value, objects: (kind, *[freeze(item, objects) for item in value])
    if issubclass(kind, Mapping):
        return lambda value, objects: (kind, *[freeze(pair, objects) for pair in value.items()])
    if issubclass(kind, (set, frozenset)):
        return lambda value, objects: (kind, frozenset(freeze(item, objects) for item in value))
    if kind is types.MethodType:
        return lambda value, objects: (kind, freeze((value.__func__, value.__self__), objects))
    if dataclasses.is_dataclass(kind) and not is_itself_only:
        names = [field.name for field in dataclasses.fields(kind)]

        def by_fields(value: Any, objects: list[object]) -> Hashable:
            objects.append(kind)  # Its methods may read globals.
            return kind, *[freeze(getattr(value, name, None), objects) for name in names]

        return by_fields
    is_by_identity = is_itself_only or hasattr(kind, "__dlpack__") or kind.__hash__ is None

    def as_object(value: Any, objects: list[object]) -> Any:
        objects.append(value)
        return _Identity(value) if is_by_identity else (kind, value)

    return as_object


def key_of(arguments: Mapping[str, Any]) -> Hashable:
    return tuple((name, freeze(value, [])) for name, value in arguments.items())


@dataclasses.dataclass
class Family:
    """The kernels for one choice of static arguments, by the values of their constants."""

    key: Hashable
    kernels: dict[Hashable, JITKernel] = dataclasses.field(default_factory=dict)
    constants: Sequence[Constant] | None = None
    guards: tuple[Guard, ...] = ()  #: On the objects among the arguments.
    spellings: set[Hashable] = dataclasses.field(default_factory=set)
    lifelines: list[object] = dataclasses.field(default_factory=list)


class Memo:
    """It serves only while its `guards`, on what the function sees beside its arguments, hold."""

    def __init__(self) -> None:
        self.guards: tuple[Guard, ...] = ()
        self.shortcuts: dict[Hashable, Any] = {}
        self.factory_calls: dict[Hashable, JITKernel] = {}
        #: The keys of the families that a factory's other calls came to, by how those were written.
        self._spellings: dict[Hashable, Hashable] = {}
        self._families: dict[Hashable, Family] = {}

    def family(self, static: Mapping[str, Any], reads_values_of: Callable[[str], bool]) -> tuple[Family, list[object]]:
        """A new one if there is none, or an argument has changed within. Also gives the arguments' objects."""
        objects: list[object] = []
        frozen = (
            (name, outline(value) if is_array(value) and not reads_values_of(name) else freeze(value, objects))
            for name, value in static.items()
        )
        key = (entered_targets()[-1:], *frozen)
        family = self._families.get(key)
        return family if family is not None and _core.guards_hold(family.guards) else Family(key), objects

    def recall(self, spelling: Hashable) -> Family | None:
        """The family that a call with these very arguments had, which spares binding them to the signature."""
        family = self._families.get(self._spellings.get(spelling))
        return family if family is not None and _core.guards_hold(family.guards) else None

    def note_spelling(self, spelling: Hashable, family: Family) -> None:
        self._spellings[spelling] = family.key
        family.spellings.add(spelling)

    def keep(self, family: Family, objects: Sequence[object], function: object) -> None:
        """Call it after each trace, since what a trace itself changes, such as a counter, makes nothing stale."""
        dependencies = Dependencies(function)
        self.guards = dependencies.guards
        family.guards = dependencies.add((None, value) for value in objects)
        memo, key = weakref.ref(self), family.key

        def drop(_: object) -> None:
            if (alive := memo()) is not None and (dropped := alive._families.pop(key, None)) is not None:
                for spelling in dropped.spellings:
                    alive._spellings.pop(spelling, None)

        family.lifelines = [weakref.ref(value, drop) for value in objects if type(value).__weakrefoffset__]
        self._families[key] = family
