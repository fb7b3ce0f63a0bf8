"""The tensors on which candidates are tried."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.compilation import JITKernel

_given: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("autotune_inputs", default=None)
get_autotune_inputs = _given.get


@contextlib.contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Searches within this block run on these inputs, given one by one or as a list."""
    token = _given.set(list(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], (list, tuple)) else inputs))
    try:
        yield
    finally:
        _given.reset(token)


def outline(value: Any) -> Any:
    """What of a tensor bears on a kernel's speed. Anything else stands for itself."""
    if not hasattr(value, "__dlpack__"):
        return value
    return tuple(value.shape), value.stride() if hasattr(value, "stride") else value.strides, value.dtype


@contextlib.contextmanager
def restored(kernel: JITKernel, inputs: Sequence[Any]) -> Iterator[None]:
    """Afterwards, the inputs that the kernel writes are as they were."""
    written = [value for value, writes in zip(inputs, kernel._writes(), strict=False) if writes]
    tensors = [value.detach() if hasattr(value, "detach") else value for value in written if hasattr(value, "shape")]
    saved = [tensor.clone() if hasattr(tensor, "clone") else tensor.copy() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, original in zip(tensors, saved, strict=True):
            tensor[...] = original
