"""Kernels in JAX programs, through XLA's foreign function interface."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from tilewright import _core, frameworks, simulation
from tilewright.compilation import JITKernel, memo

__all__ = ["call"]

_TARGET = "tilewright_kernel"
#: For each kernel and kind of call, its number in the native handler and the arrays that XLA must allocate.
_enrolled: weakref.WeakKeyDictionary[JITKernel, dict[Hashable, tuple[int, list[Any]]]] = weakref.WeakKeyDictionary()


def call(kernel: JITKernel, *inputs: Any) -> Any:
    """Calls a kernel that may write to its inputs. Returns its outputs, then the new value of each such input.

    One array is returned bare, and several as a list. A kernel that only reads its inputs can be called as it is.
    """
    if len(inputs) != len(kernel._writes()):
        return kernel._launch(inputs)  # Raises the usual error.
    is_array = [isinstance(value, (jax.Array, np.ndarray)) for value in inputs]
    arrays = [jax.numpy.asarray(value) for value, chosen in zip(inputs, is_array, strict=True) if chosen]
    writes = [is_written for is_written, chosen in zip(kernel._writes(), is_array, strict=True) if chosen]
    written = [index for index, is_written in enumerate(writes) if is_written]
    remaining = iter(arrays)
    number, allocated = _enrol(
        kernel, [next(remaining) if chosen else it for it, chosen in zip(inputs, is_array, strict=True)]
    )

    results = jax.ffi.ffi_call(
        _TARGET,
        [*allocated, *(jax.ShapeDtypeStruct(arrays[index].shape, arrays[index].dtype) for index in written)],
        vmap_method="sequential",
        input_output_aliases={index: len(allocated) + count for count, index in enumerate(written)},
    )(*arrays, call=np.int64(number))
    returned = [*results[: len(kernel.out_idx)], *results[len(allocated) :]]
    return returned[0] if len(returned) == 1 else returned


def record(kernel: JITKernel, inputs: Sequence[Any]) -> Any:
    """A plain call on JAX's arrays, whose caller would never see what was written to an input."""
    if any(kernel._writes()):
        raise RuntimeError(
            f"kernel {kernel.prim_func.name} writes to an input, but JAX's arrays cannot change: make it an output "
            "with out_idx or T.empty, or get its new value from tilewright.jax.call(kernel, ...)"
        )
    return call(kernel, *inputs)


@functools.cache
def _register_handler(on_gpu: bool) -> None:
    jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(on_gpu), platform="CUDA" if on_gpu else "cpu")


def _gpus_for(kernel: JITKernel) -> tuple[int | None, ...]:
    """Tracing does not tell where a program will run, so it is prepared for each device that it could run on."""
    if jax.default_backend() == "cpu" or simulation.active_arch() or kernel.target.kind.name == "c":
        return (None,)
    return tuple(device.local_hardware_id for device in jax.local_devices())


def _enrol(kernel: JITKernel, inputs: Sequence[Any]) -> tuple[int, list[Any]]:
    gpus = _gpus_for(kernel)
    described = tuple(_describe(value) if isinstance(value, jax.Array) else value for value in inputs)
    known, key = _enrolled.setdefault(kernel, {}), (gpus, simulation.active_arch(), memo.freeze(described, []))
    if key not in known:
        _register_handler(gpus != (None,))
        calls = [_stage(kernel, gpu, described) for gpu in gpus]
        if any(other.results != calls[0].results for other in calls):
            raise RuntimeError(f"kernel {kernel.prim_func.name} needs different scratch memory on these unlike GPUs")
        allocated = [jax.ShapeDtypeStruct(shape, frameworks.numpy_dtype(name)) for shape, name in calls[0].results]
        for result in allocated:
            if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
                raise RuntimeError(f"kernel {kernel.prim_func.name} returns {result.dtype}: turn on jax_enable_x64")
        known[key] = _core.enrol_with_xla(calls), allocated
    return known[key]


def _describe(array: Any) -> frameworks.Description:
    """XLA gives a kernel its arrays in row-major order."""
    strides = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
    return frameworks.Description(0, frameworks.CPU, 0, array.dtype.name, array.shape, strides, False)


def _stage(kernel: JITKernel, gpu: int | None, inputs: tuple[Any, ...]) -> _core.StagedCall:
    breaches: list[list[int]] = []
    while True:
        executable = kernel._executable(None, gpu, gpu is None, breaches)
        if isinstance(executable, str):
            raise RuntimeError(f"kernel {kernel.prim_func.name} is compiled for a GPU, but JAX has none")
        staged = _core.StagedCall(executable, inputs)
        if not staged.breaches:
            return staged
        breaches.append(staged.breaches)
