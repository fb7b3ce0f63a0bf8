"""Joins a backward kernel to an operator, by the names of their parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.compilation import JITKernel
from tilewright.torch import operators
from tilewright.torch.callees import Callee


def _output_names(kernel: JITKernel) -> list[str]:
    return [kernel.prim_func.params[position].name for position in kernel.out_idx]


def _listed(outputs: Any) -> Sequence[Any]:
    return [outputs] if isinstance(outputs, torch.Tensor) else outputs


def check_names(forward: Callee, backward: Callee) -> None:
    inputs, outputs = list(forward.interface.inputs), [output.name for output in forward.interface.outputs]
    rules = [
        ("takes", backward.interface.inputs, [*inputs, *outputs, *(f"d{name}" for name in outputs)]),
        ("returns", [output.name for output in backward.interface.outputs], [f"d{name}" for name in inputs]),
    ]
    for verb, names, allowed in rules:
        if strangers := [name for name in names if name not in allowed]:
            raise ValueError(
                f"the backward kernel `{backward.interface.name}` {verb} `{strangers[0]}`, but what it {verb} must be "
                f"named after the parameters of `{forward.interface.name}`: {', '.join(allowed)}"
            )
    if written := backward.written():
        raise ValueError(f"the backward kernel `{backward.interface.name}` writes to {min(written)}: make it an output")


def register_backward(operator: Any, forward: Callee, backward: Callee, backward_name: str) -> None:
    """The backward pass is an operator too, defined now: a cached graph calls it without ever being traced."""
    backward_operator = operators.define(backward, frozenset(), len(backward.interface.outputs), backward_name)
    input_names, wanted = list(forward.interface.inputs), backward.interface.inputs

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.output_names = _output_names(forward.example(inputs))
        outputs = dict(zip(ctx.output_names, _listed(output), strict=True))
        ctx.mark_non_differentiable(*(tensor for name, tensor in outputs.items() if f"d{name}" not in wanted))
        values = dict(zip(input_names, inputs, strict=True)) | outputs
        ctx.tensor_names = [name for name in wanted if isinstance(values.get(name), torch.Tensor)]
        ctx.scalars = {name: values[name] for name in wanted if name in values and name not in ctx.tensor_names}
        ctx.save_for_backward(*(values[name] for name in ctx.tensor_names))

    def differentiate(ctx: Any, *given: Any) -> tuple[Any, ...]:
        # Autograd hands out gradients with any strides: that of a sum is one number, expanded.
        values = {
            f"d{name}": it.contiguous()
            for name, it in zip(ctx.output_names, given, strict=True)
            if f"d{name}" in wanted
        }
        values |= ctx.scalars | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        inputs = [values[name] for name in wanted]
        found = dict(zip(_output_names(backward.example(inputs)), _listed(backward_operator(*inputs)), strict=True))
        for name, is_needed in zip(input_names, ctx.needs_input_grad, strict=True):
            if is_needed and f"d{name}" not in found:
                raise RuntimeError(
                    f"the backward kernel `{backward.interface.name}` returns no d{name}: add it, or detach {name}"
                )
        return tuple(found.get(f"d{name}") for name in input_names)

    operator.register_autograd(differentiate, setup_context=save)
