"""Defines the operator through which PyTorch's tracers see a kernel."""

from __future__ import annotations

import itertools
import re
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from tilewright import frameworks, target
from tilewright.compilation import JITKernel
from tilewright.compilation.interface import Interface
from tilewright.torch import views
from tilewright.torch.callees import Callee
from tilewright.tracing import Buffer, Var

#: Counts changes to how an operator is traced.
_REVISION = 2


def unused_name(interface: Interface, *traits: object) -> str:
    """Torch's disk caches know an operator by its name alone, so that has to change when what they hold would."""
    stem = re.sub(
        r"[^A-Za-z0-9]+",
        "_",
        f"kernel_{interface.name}_{zlib.crc32(' '.join(map(str, (_REVISION, interface, *traits))).encode()):08x}",
    )
    names = (f"{stem}_{number}" for number in itertools.count())
    return "tilewright::" + next(name for name in names if not hasattr(torch.ops.tilewright, name))


def _schema(interface: Interface, written: frozenset[str], outputs: int) -> str:
    def declare(position: int, name: str, declared: Buffer | Var) -> str:
        if isinstance(declared, Buffer) or declared.dtype == "handle":
            kind = f"Tensor(a{position}!)" if name in written else "Tensor?"
        else:
            kind = "SymInt" if declared.dtype.is_integer else "Scalar"
        return f"{kind} {name if name.isascii() else f'input{position}'}"

    inputs = (declare(position, *item) for position, item in enumerate(interface.inputs.items()))
    return f"({', '.join(inputs)}) -> ({', '.join(['Tensor'] * outputs)})"


def _device(kernel: JITKernel, inputs: Sequence[Any]) -> Any:
    gpu = None if kernel.target.kind.name == "c" else target.current_gpu()
    default = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    return next((value.device for value in inputs if isinstance(value, torch.Tensor)), default)


def _as_returned(outputs: Any) -> Any:
    if not isinstance(outputs, list):
        return outputs
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def define(callee: Callee, written: frozenset[str], outputs: int, name: str) -> Any:
    suitable: set[JITKernel] = set()

    def checked(kernel: JITKernel) -> JITKernel:
        """An eager function's kernels may differ from one shape to the next, but the schema cannot."""
        if kernel in suitable:
            return kernel
        if unannounced := callee.written(kernel) - written:
            raise RuntimeError(
                f"kernel {callee.interface.name} writes to {min(unannounced)} for these inputs, which its operator "
                f"does not allow: register it with tilewright.torch.op(..., mutates={sorted(written | unannounced)})"
            )
        if len(kernel.out_idx) != outputs:
            raise RuntimeError(
                f"kernel {callee.interface.name} has {len(kernel.out_idx)} outputs for these inputs, but its operator "
                f"has {outputs}: call T.empty before the first T.Kernel, and as often for every shape"
            )
        suitable.add(kernel)
        return kernel

    def run(*inputs: Any) -> Any:
        return _as_returned(checked(callee.kernel(inputs))._launch(inputs))

    def pretend(*inputs: Any) -> Any:
        kernel = checked(callee.example(inputs))
        made = [
            torch.empty_strided(shape, strides, dtype=frameworks.torch_dtype(element), device=_device(kernel, inputs))
            for (shape, strides, _), element in zip(
                callee.output_outlines(inputs), kernel._output_dtypes(), strict=True
            )
        ]
        return _as_returned(made)

    schema = _schema(callee.interface, written, outputs)
    mutated = [argument.name for argument in torch._C.parse_schema(f"f{schema}").arguments if argument.is_write]
    operator = torch.library.custom_op(name, run, mutates_args=mutated, schema=schema)
    operator.register_fake(pretend)
    if written:
        views.protect(operator, [position for position, it in enumerate(callee.interface.inputs) if it in written])
    return operator


def call(callee: Callee, inputs: Sequence[Any]) -> Any:
    """As calling the kernel itself, but through an operator, which is defined on first use."""
    kernel = callee.example(inputs)
    kind = (callee.written(kernel), len(kernel.out_idx))
    if kind not in callee.operators:
        name = unused_name(callee.interface, sorted(kind[0]), kernel.out_idx)
        callee.operators[kind] = define(callee, *kind, name)
    outputs = callee.operators[kind](*inputs)
    return outputs if len(kernel.out_idx) == 1 else list(outputs or ())
