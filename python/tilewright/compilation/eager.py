"""Sorts the arguments of an eager call into run-time ones, static ones and constants."""

from __future__ import annotations

import dataclasses
import inspect
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tilewright import _core
from tilewright.compilation import memo
from tilewright.tracing import Constant, EagerProgram, Expr

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def read_constant(constant: Constant, tensor: Any) -> int:
    if tensor is None:
        return 0
    try:
        if constant.kind == "shape":
            return tensor.shape[constant.axis] * constant.scale
        if hasattr(tensor, "stride"):
            return tensor.stride(constant.axis) * constant.scale
        if not hasattr(tensor, "strides"):
            return math.prod(tensor.shape[constant.axis + 1 :]) * constant.scale
        return tensor.strides[constant.axis] // tensor.itemsize * constant.scale
    except AttributeError:
        raise RuntimeError(f"input {constant.param} expected a tensor, but got a {type(tensor).__name__}") from None
    except IndexError:
        raise RuntimeError(
            f"input {constant.param} ndim expected at least {constant.axis + 1}, but got {len(tensor.shape)}"
        ) from None


@dataclasses.dataclass
class Call:
    static: dict[str, Any]
    runtime: dict[str, Any]  #: Those that were given: a compilation needs none.
    constants: dict[str, Any]  #: Ints, or a T.dynamic symbol that the caller gave in the place of one.
    sources: list[Constant]  #: Of the constants that were not given by keyword.


class Binder:
    def __init__(self, program: EagerProgram, name: str) -> None:
        self._program, self._name = program, name
        self._constants: dict[Hashable, Sequence[Constant]] = {}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        signature, runtime_names = self._program.signature, self._program.runtime_params
        takes_any = any(param.kind is param.VAR_KEYWORD for param in signature.parameters.values())
        extra = {name: value for name, value in kwargs.items() if name not in signature.parameters}
        bound = signature.bind_partial(*args, **{k: v for k, v in kwargs.items() if takes_any or k not in extra})
        bound.apply_defaults()
        for name in signature.parameters:
            if name not in bound.arguments and name not in runtime_names:
                raise TypeError(f"{self._name}() is missing the argument `{name}`")
        runtime = {name: bound.arguments[name] for name in runtime_names if name in bound.arguments}
        call = Call({name: value for name, value in bound.arguments.items() if name not in runtime}, runtime, {}, [])

        key = memo.key_of(call.static)
        if key not in self._constants:
            self._constants[key] = self._program.constants(call.static)
        for constant in self._constants[key]:
            if constant.name in kwargs and constant.name not in runtime:
                value = kwargs[constant.name]
                call.constants[constant.name] = value if isinstance(value, Expr) else operator.index(value)
            elif constant.param in runtime:
                call.constants[constant.name] = read_constant(constant, runtime[constant.param])
                call.sources.append(constant)
            else:
                raise ValueError(
                    f"{self._name}() has no value for the constant `{constant.name}`: pass `{constant.param}`, or "
                    f"{constant.name}=..."
                )
        unknown = [] if takes_any else [name for name in extra if name not in call.constants]
        if unknown:
            raise TypeError(f"{self._name}() has no parameter or constant named `{unknown[0]}`")
        return call

    def inputs(self, call: Call) -> list[Any]:
        for name in self._program.runtime_params:
            if name not in call.runtime:
                raise TypeError(f"{self._name}() is missing the argument `{name}`; .compile() works without it")
        return list(call.runtime.values())


class Shortcut(_core.Shortcut):
    """Launches calls with this many positional arguments and these keywords, once it has learnt their like."""

    def __init__(self, program: EagerProgram, positional: int, keywords: Sequence[str]) -> None:
        parameters, self._inputs = program.signature.parameters, program.runtime_params
        given = [*list(parameters)[:positional], *keywords]
        defaults = {name: param.default for name, param in parameters.items() if name not in given}
        self._static = [position for position, name in enumerate(given) if name not in self._inputs]
        super().__init__(
            [[*given, *defaults].index(name) for name in self._inputs], self._static, (*defaults.values(),)
        )

    @staticmethod
    def suits(program: EagerProgram) -> bool:
        parameters = program.signature.parameters.values()
        return not any(param.kind in _VARIADIC or isinstance(param.default, (list, dict, set)) for param in parameters)

    def remember(self, args: tuple[Any, ...], kwargs: dict[str, Any], call: Call, kernel: _core.Launcher) -> None:
        values = (*args, *kwargs.values())
        if all(memo.is_plain(values[position]) for position in self._static):
            sources = [(self._inputs.index(it.param), it.axis, it.kind == "stride") for it in call.sources]
            self.learn(args, kwargs, sources, kernel)
