"""Noticing that torch or JAX is tracing a call rather than making it, and handing the call over."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from tilewright import extensions
from tilewright.frameworks._arrays import is_from

Function = TypeVar("Function", bound=Callable[..., Any])

#: Kernels and jit functions, by names that a traced program can hold.
handles: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_handle_numbers = itertools.count()


def new_handle(owner: object) -> str:
    handle = f"kernel_{next(_handle_numbers)}"
    handles[handle] = owner
    return handle


def read_by_dynamo_as(other: Callable[..., Any]) -> Callable[[Function], Function]:
    """Dynamo, which traces for torch.compile, will read `other` in place of the function. A real call pays nothing."""

    def mark(function: Function) -> Function:
        function._torchdynamo_inline = other  # type: ignore[attr-defined]
        return function

    return mark


@read_by_dynamo_as(lambda: True)
def is_read_by_dynamo() -> bool:
    return False


def _is_fake(value: object) -> bool:
    return is_from("torch._subclasses.fake_tensor", "FakeTensor", value) or is_from(
        "torch._subclasses.functional_tensor", "FunctionalTensor", value
    )


def may_be_traced(value: object) -> bool:
    """The same for every object of a class."""
    return _is_fake(value) or is_from("jax", "Array", value) or is_from("jax.core", "Tracer", value)


def is_exporting() -> bool:
    """Unlike Dynamo, torch.export runs the program, on fake tensors."""
    return getattr(sys.modules.get("torch.compiler"), "is_exporting", bool)()


def record(kernel: Any, inputs: tuple[Any, ...]) -> Any:
    """Puts a call into the program that is being traced."""
    fakes = [position for position, value in enumerate(inputs) if _is_fake(value)]
    if not fakes:
        return extensions.jax().record(kernel, inputs)
    tracers = extensions.torch_tracers()
    return tracers.call(kernel._handle, inputs) if is_exporting() else tracers.refuse(kernel, fakes[0])
