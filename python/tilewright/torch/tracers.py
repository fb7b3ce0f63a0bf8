"""Calls that PyTorch is tracing. Each becomes a call of an operator, which records no gradient, as a kernel does not.

Dynamo reads Python instead of running it, and cannot read our compiler. What it sees here
names kernels by their handles, on which Dynamo guards, and leaves the rest to functions that it runs without reading.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tilewright import frameworks
from tilewright.compilation import JITKernel, memo
from tilewright.torch import operators
from tilewright.torch.callees import Callee, callee_of
from tilewright.tracing import dtype

_callees: dict[str, Callee] = {}
_eager_handles: dict[Hashable, str] = {}
#: The kernels that factories have made, by handle. Dynamo would not see a dict grow while it traces.
_made = types.SimpleNamespace()


def _callee(handle: str) -> Callee:
    if handle not in _callees:
        _callees[handle] = callee_of(frameworks.handles[handle])
    return _callees[handle]


@torch.compiler.allow_in_graph
@torch.compiler.disable
def call(handle: str, inputs: Sequence[Any]) -> Any:
    callee = _callee(handle)
    if len(inputs) != len(names := callee.interface.inputs):
        raise ValueError(f"Kernel expected {len(names)} inputs, but {len(inputs)} are provided: {', '.join(names)}")
    with torch.no_grad():
        return operators.call(callee, inputs)


def refuse(kernel: JITKernel, position: int) -> NoReturn:
    """For any other tracer. Its result could be cached, and outlive an operator that was defined only on the way."""
    name = list(_callee(kernel._handle).interface.inputs)[position]
    raise RuntimeError(
        f"kernel {kernel.prim_func.name} input {name} is a fake tensor: to trace this call, make the kernel an "
        "operator with tilewright.torch.op"
    )


def _constant(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo runs the function once, while it traces, and never reads it."""
    unread = torch.compiler.disable(function)

    def constant(*args: Any) -> Any:
        return unread(*args)

    return torch.compiler.assume_constant_result(constant)


class _NotConstant(Exception):
    pass


def _to_constant(value: Any) -> Any:
    """A static argument, as a tree of what Dynamo can hold as constants and guard on."""
    if isinstance(value, dtype):
        return "dtype", (value.scalar, value.lanes)
    if value is None or isinstance(value, (str, enum.Enum, type, types.FunctionType, torch.dtype, torch.device)):
        return "as is", value
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return "as is", guard_scalar(value)
    if isinstance(value, (tuple, list)):
        return type(value), tuple([_to_constant(item) for item in value])
    if isinstance(value, dict):
        return dict, tuple([_to_constant(item) for item in value.items()])
    if hasattr(value, "__dataclass_fields__"):
        return type(value), _to_constant({field: getattr(value, field) for field in _fields(type(value))})
    if frameworks.is_read_by_dynamo():
        raise _NotConstant
    return "as is", value


@_constant
def _fields(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if field.init)


def _from_constant(tree: Any) -> Any:
    kind, content = tree
    if kind in ("as is", "dtype"):
        return content if kind == "as is" else dtype(content[0]).with_lanes(content[1])
    if dataclasses.is_dataclass(kind):
        return kind(**_from_constant(content))  # type: ignore[operator]
    return getattr(kind, "_make", kind)(map(_from_constant, content))


@_constant
def _parameters(handle: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """All of a jit function's parameters, and those that go to its kernel."""
    function = frameworks.handles[handle]
    return tuple(function.signature.parameters), function._runtime_params()


@_constant
def _default(handle: str, name: str) -> Any:
    function = frameworks.handles[handle]
    parameter = function.signature.parameters[name]
    if parameter.default is parameter.empty:
        raise TypeError(f"{function.__name__}() is missing the argument `{name}`")
    return parameter.default


@_constant
def _with_static_arguments(handle: str, keywords: Any) -> str:
    static = _from_constant(keywords)
    key = (handle, memo.key_of(static))
    if key not in _eager_handles:
        callee = callee_of(functools.partial(frameworks.handles[handle], **static))
        _callees[_eager_handles.setdefault(key, frameworks.new_handle(callee))] = callee
    return _eager_handles[key]


@_constant
def _compile(handle: str, args: Any, kwargs: Any) -> tuple[str, bool]:
    """The handle of the kernel, and whether the function is a factory."""
    function = frameworks.handles[handle]
    kernel = function.compile(*_from_constant(args), **_from_constant(kwargs))
    setattr(_made, kernel._handle, kernel)
    return kernel._handle, function.mode == "lazy"


@torch.compiler.disable
def _call_with_a_static_argument_that_is_not_constant(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Breaks the graph. Dynamo gives this function's name as the reason."""
    return function(*args, **kwargs)


@torch.compiler.disable
def call_unread(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Breaks the graph, for a call that no operator can stand for."""
    return function(*args, **kwargs)


def compile_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> JITKernel:
    """What `function.compile` gives."""
    try:
        handle, _ = _compile(function._handle, _to_constant(args), _to_constant(kwargs))
    except _NotConstant:
        return _call_with_a_static_argument_that_is_not_constant(function.compile, args, kwargs)
    return getattr(_made, handle)


def call_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What calling a jit function gives, with or without an autotuner."""
    try:
        return _call_function(function, args, kwargs)
    except _NotConstant:
        return _call_with_a_static_argument_that_is_not_constant(function, args, kwargs)


def _call_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    names, input_names = _parameters(function._handle)
    if not input_names:
        handle, is_factory = _compile(function._handle, _to_constant(args), _to_constant(kwargs))
        return getattr(_made, handle) if is_factory else call(handle, [])
    if len(args) > len(names) or any(name in kwargs for name in names[: len(args)]):
        raise TypeError(f"too many arguments for a kernel whose parameters are {names}")
    given = {**dict(zip(names[: len(args)], args, strict=True)), **kwargs}
    inputs = [given[name] if name in given else _default(function._handle, name) for name in input_names]
    static = {name: value for name, value in given.items() if name not in input_names}
    return call(_with_static_arguments(function._handle, _to_constant(static)), inputs)
