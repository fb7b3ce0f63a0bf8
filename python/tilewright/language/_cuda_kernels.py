"""Kernels that their author wrote in CUDA."""

from __future__ import annotations

import os
import re
from typing import Any

from tilewright.errors import KernelValueError
from tilewright.language._externs import call_extern
from tilewright.language._launch import Kernel
from tilewright.tracing import state
from tilewright.tracing.expressions import Var
from tilewright.tracing.parameters import TensorParameter

__all__ = ["CUDASourceCodeKernel"]

_LAUNCH_BOUNDS = re.compile(r"__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)")


def _read(source_code_or_path: Any) -> str:
    text = os.fspath(source_code_or_path)
    if "__global__" in text:
        return text
    with open(os.path.expanduser(text), encoding="utf-8-sig") as file:
        return file.read()


def CUDASourceCodeKernel(
    *blocks: Any,
    threads: Any = None,
    source_code_or_path: Any,
    entry_name: str = "main_kernel",
    cluster_dims: Any = None,
    prelude: str | None = None,
) -> None:
    """Launches a `__global__` function. It gets the tensors in order of name, and then their symbols likewise."""
    launch = Kernel(*blocks, threads=threads, cluster_dims=cluster_dims, prelude=prelude, name=f"{entry_name}_launch")
    source = _LAUNCH_BOUNDS.sub("", _read(source_code_or_path))
    entries = re.findall(r"__global__\s+void\s+(\w+)", source)
    if entry_name not in entries:
        raise KernelValueError(f"the source has no kernel `{entry_name}`. Available entries: {', '.join(entries)}")
    trace = state.current()
    tensors = {
        p.name: p.buffer
        for p in trace.params + trace.outputs
        if isinstance(p, TensorParameter) and p.buffer is not None
    }
    sizes = (size for tensor in tensors.values() for size in tensor.shape + tensor.strides)
    symbols = {size.name: size for size in sizes if isinstance(size, Var)}
    arguments = [group[name] for group in (tensors, symbols) for name in sorted(group)]
    with launch:
        trace.kernel("T.CUDASourceCodeKernel").sources.append(re.sub(r"\b__global__\b", "__device__", source))
        call_extern("handle", entry_name, *arguments).emit(trace)
