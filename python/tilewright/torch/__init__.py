"""Kernels as PyTorch operators. Calling one under `torch.compile` needs nothing from here."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tilewright.torch.callees import callee_of
from tilewright.torch.gradients import check_names, register_backward
from tilewright.torch.operators import define, unused_name

__all__ = ["op"]


def op(
    kernel: Callable[..., Any],
    *,
    backward: Callable[..., Any] | None = None,
    name: str | None = None,
    mutates: Iterable[str] | None = None,
) -> Any:
    """Registers a kernel with `torch.library.custom_op`, and returns the operator.

    `kernel` and `backward` are each a compiled kernel, an eager function, or a `functools.partial` of one that gives
    its static arguments by name. `name` is "namespace::name". `mutates` names the inputs that an eager function writes.

    The parameters of `backward` are matched by name. `X` is the input or output X of `kernel`, saved for it, and `dX`
    is the gradient of X: taken for an output, and returned for an input.
    """
    forward = callee_of(kernel)
    interface = forward.interface
    written = forward.written() if mutates is None else frozenset([mutates] if isinstance(mutates, str) else mutates)
    if strangers := written - interface.inputs.keys():
        raise ValueError(f"`{interface.name}` has no input called {min(strangers)}")
    if backward is not None and written:
        raise ValueError(f"`{interface.name}` writes to {min(written)}, so it can have no backward: return outputs")
    gradients = None if backward is None else callee_of(backward)
    if gradients is not None:
        check_names(forward, gradients)
    name = name or unused_name(interface, sorted(written), gradients and gradients.interface)
    operator = define(forward, written, len(interface.outputs), name)
    if gradients is not None:
        register_backward(operator, forward, gradients, f"{name}_backward")
    return operator
