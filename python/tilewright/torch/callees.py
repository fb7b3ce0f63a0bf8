"""What an operator runs: one kernel, or whichever kernel an eager function has for the inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilewright import _core
from tilewright.autotuner.front import AutoTuneImpl
from tilewright.compilation import JITImpl, JITKernel
from tilewright.compilation.eager import read_constant
from tilewright.compilation.interface import Interface, Outline


def outlines_of(inputs: Sequence[Any], convert: Callable[[Any], Any] = lambda size: size) -> list[Any]:
    return [
        Outline(tuple(map(convert, value.shape)), tuple(map(convert, value.stride())), 8 * value.element_size())
        if isinstance(value, torch.Tensor)
        else convert(value)
        for value in inputs
    ]


def _present_value(size: Any) -> Any:
    """Unlike `int`, this does not tie the traced program to that value."""
    return size.node.hint if isinstance(size, torch.SymInt) and size.node.hint is not None else size


class Callee:
    """A compiled kernel."""

    def __init__(self, kernel: JITKernel) -> None:
        self._kernel = kernel
        self.interface = Interface.of(kernel.prim_func, kernel.out_idx)
        #: By the inputs that they write and their number of outputs.
        self.operators: dict[tuple[frozenset[str], int], Any] = {}

    def kernel(self, inputs: Sequence[Any]) -> JITKernel:
        return self._kernel

    def example(self, inputs: Sequence[Any]) -> JITKernel:
        """As `kernel`, for tensors that may be fake, and sizes that may be symbols."""
        return self._kernel

    def written(self, kernel: JITKernel | None = None) -> frozenset[str]:
        writes = (kernel or self._kernel)._writes()
        return frozenset(name for name, is_written in zip(self.interface.inputs, writes, strict=True) if is_written)

    def output_outlines(self, inputs: Sequence[Any]) -> list[Outline]:
        return self.interface.output_outlines(outlines_of(inputs))


class _Eager(Callee):
    """Its interface has the constants as symbols, so that one traced program serves every shape."""

    def __init__(self, function: JITImpl, keywords: Mapping[str, Any]) -> None:
        program = function._program
        self._function = function
        self._call = function._bind((), {**keywords, **dict.fromkeys(program.runtime_params)})
        self._keywords, self._memo = keywords, function._current_memo()
        self._sources = [(constant, program.runtime_params.index(constant.param)) for constant in self._call.sources]
        self._kernels: dict[tuple[int, ...], JITKernel] = {}
        self.interface = Interface.of_declarations(function._name, *program.declarations(self._call.static))
        self.operators = {}

    def kernel(self, inputs: Sequence[Any]) -> JITKernel:
        values = tuple(int(read_constant(constant, inputs[position])) for constant, position in self._sources)
        function, names = self._function, self._function._program.runtime_params
        if function._current_memo() is not self._memo or not _core.guards_hold(self._call.family.guards):
            self._call = function._bind((), {**self._keywords, **dict.fromkeys(names)})
            self._kernels, self._memo = {}, function._current_memo()
        if values not in self._kernels:
            self._kernels[values] = function.compile(**self._keywords, **dict(zip(names, inputs, strict=True)))
        return self._kernels[values]

    def example(self, inputs: Sequence[Any]) -> JITKernel:
        return _Eager.kernel(self, outlines_of(inputs, _present_value))

    def written(self, kernel: JITKernel | None = None) -> frozenset[str]:
        return frozenset() if kernel is None else super().written(kernel)

    def output_outlines(self, inputs: Sequence[Any]) -> list[Outline]:
        kernel, present = self.example(inputs), outlines_of(inputs, _present_value)
        exact = Interface.of(kernel.prim_func, kernel.out_idx)
        order = [position - len(self.interface.inputs) for position in kernel.out_idx]
        # The outputs may be made where the constants are plain ints, after the first kernel, or by Python's own logic.
        with contextlib.suppress(RuntimeError, IndexError):
            general = dataclasses.replace(self.interface, outputs=[self.interface.outputs[index] for index in order])
            if general.output_outlines(present) == exact.output_outlines(present):
                return general.output_outlines(outlines_of(inputs))
        _Eager.kernel(self, inputs)  # Reading each constant as an int ties the traced program to its value.
        return exact.output_outlines(outlines_of(inputs))


class _Tuned(_Eager):
    """The search needs real tensors. Until there are some, the first configuration stands for the winner."""

    def __init__(self, tuner: AutoTuneImpl, keywords: Mapping[str, Any]) -> None:
        first = {} if callable(tuner.configs) else dict(tuner.configs[0])
        first.pop("pass_configs", None)
        super().__init__(tuner.jit_impl, {**first, **keywords})
        self._compile = functools.partial(tuner.compile, **keywords)

    def kernel(self, inputs: Sequence[Any]) -> JITKernel:
        return self._compile(**dict(zip(self.interface.inputs, inputs, strict=True)))


def callee_of(function: Callable[..., Any]) -> Callee:
    keywords: Mapping[str, Any] = {}
    if isinstance(function, JITKernel):
        return Callee(function)
    if isinstance(function, functools.partial) and not function.args:
        keywords, function = function.keywords, function.func
    if not isinstance(function, (JITImpl, AutoTuneImpl)) or function._is_factory or function.mode == "lazy":
        raise TypeError(
            f"an operator is made of a compiled kernel or an eager function, not of {function!r}: "
            "call a factory to get its kernel, and give static arguments by name"
        )
    return _Eager(function, keywords) if isinstance(function, JITImpl) else _Tuned(function, keywords)
