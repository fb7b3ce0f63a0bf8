"""Writes the source that a kernel compiles to. It needs no GPU, driver or device compiler."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tilewright.compilation import JITImpl, JITKernel
from tilewright.compilation.functions import generate_source
from tilewright.compilation.pass_configs import PassConfigKey
from tilewright.errors import KernelError
from tilewright.target import Target, TargetLike
from tilewright.tracing import PrimFunc

__all__ = ["compile_kernel_source", "cuda_codegen_available", "main", "resolve_target"]

_KERNELS = (JITImpl, JITKernel, PrimFunc)
_MODULE_NAME = "tilelang_compile_only_input"


def cuda_codegen_available() -> bool:
    return True


def resolve_target(target: TargetLike) -> Target:
    """The output must not depend on the machine: "auto" is refused, and a bare "cuda" means sm_80."""
    if target is None or (isinstance(target, str) and target.strip().lower() == "auto"):
        raise ValueError('the target "auto" depends on the machine: name c, cuda or "cuda -arch=sm_90"')
    resolved = Target(target)
    if resolved.kind.name == "cuda":
        resolved.attrs.setdefault("arch", "sm_80")
    return resolved


def compile_kernel_source(func: PrimFunc, target: TargetLike = "c") -> str:
    return generate_source(func, resolve_target(target), {})


def _takes_nothing(value: object) -> bool:
    if not inspect.isfunction(value) or value.__module__ != _MODULE_NAME:
        return False
    try:
        inspect.signature(value).bind()
    except TypeError:
        return False
    return True


def _choose(names: Mapping[str, Any], wanted: str | None, file: Path) -> Any:
    kernels = [name for name, value in names.items() if isinstance(value, _KERNELS)]
    makers = [name for name, value in names.items() if _takes_nothing(value)]
    if wanted is None and not kernels:
        choices = f"; if one of its functions returns one, name it with --kernel: {', '.join(makers)}" if makers else ""
        raise ValueError(f"{file} has no top-level kernel (a tilelang.jit function or a PrimFunc){choices}")
    if wanted is not None and wanted not in kernels + makers:
        raise ValueError(
            f"{file} has no kernel or function of no arguments named {wanted}; it has: "
            f"{', '.join(kernels + makers) or 'none'}"
        )
    name = wanted or kernels[0]
    chosen = names[name]() if name in makers else names[name]
    if not isinstance(chosen, _KERNELS):
        raise ValueError(f"{name}() returns {type(chosen).__name__}, not a kernel")
    return chosen


def _compile_file(file: Path, wanted: str | None, target: Target) -> str:
    sys.path.insert(0, str(file.resolve().parent))
    kernel = _choose(runpy.run_path(str(file), run_name=_MODULE_NAME), wanted, file)
    configs = {**(kernel.pass_configs or {}), PassConfigKey.TL_EMIT_LINE_DIRECTIVES: True}
    program = kernel.get_tir() if isinstance(kernel, JITImpl) else getattr(kernel, "prim_func", kernel)
    return generate_source(program, target, configs)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _run(argv: Sequence[str] | None) -> None:
    parser = _Parser(prog="python -m tilelang.tools.compile_only", description=__doc__)
    parser.add_argument("input_file", type=Path, help="a Python file, which is imported")
    parser.add_argument("--output_file", type=Path, required=True)
    parser.add_argument("--target", default="c", help='c (the default), cuda (sm_80), "cuda -arch=sm_90", or JSON')
    parser.add_argument("--kernel", help="a kernel, or a function of no arguments that returns one; else the first")
    args = parser.parse_args(argv)
    with contextlib.suppress(FileNotFoundError):
        if os.path.samefile(args.input_file, args.output_file):
            raise ValueError("the output file is the input file")
    args.output_file.unlink(missing_ok=True)
    source = _compile_file(args.input_file, args.kernel, resolve_target(args.target))
    args.output_file.parent.mkdir(parents=True, exist_ok=True)
    args.output_file.write_text(source, encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(argv)
    except Exception as error:
        kind = "" if isinstance(error, (ValueError, KernelError)) else f"{type(error).__name__}: "
        print("tilelang compile-only error:", " ".join(f"{kind}{error}".split()), file=sys.stderr)
        return 1
    return 0
