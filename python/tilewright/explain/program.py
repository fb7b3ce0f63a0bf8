"""Finds the kernels of a Python file, for `tilewright explain` and `tilewright export`."""

from __future__ import annotations

import contextlib
import runpy
import sys
import traceback

from tilewright import simulation, target
from tilewright.compilation import JITImpl, JITKernel, compile
from tilewright.compilation import kernel as kernels
from tilewright.errors import KernelError
from tilewright.explain.explanation import Explanation
from tilewright.tracing import PrimFunc


class _FirstLaunch(BaseException):
    """Passes through the program's own handlers."""


class _Watcher:
    def __init__(self, stops: bool) -> None:
        self.kernels: list[JITKernel] = []
        self._stops = stops

    def made(self, kernel: JITKernel) -> None:
        self.kernels.append(kernel)

    def launching(self, kernel: JITKernel) -> None:
        if self._stops:
            raise _FirstLaunch


def _machine(arch: str | None) -> contextlib.AbstractContextManager[None]:
    """This one if it has the GPU, and else one that pretends to."""
    gpu = target.gpu_arch()
    if gpu is not None and arch in (None, gpu):
        return contextlib.nullcontext()
    return simulation.simulate(arch or target.ARCH_WITHOUT_GPU)


def explain_file(file: str, expression: str | None, arch: str | None, to_the_end: bool) -> list[Explanation]:
    # What the program prints must not get among the explanations.
    with _machine(arch), contextlib.redirect_stdout(sys.stderr):
        found = [evaluate(file, expression)] if expression else _run(file, to_the_end)
        return [kernel.explain() for kernel in found]


def evaluate(file: str, expression: str) -> JITKernel:
    """The kernel that an expression gives, among the names of a file that is only imported."""
    names = runpy.run_path(file, run_name="__explained__")
    remedy = (
        f"give an expression among the names of {file}, as in --kernel 'matmul(4096, 4096)' or, for an eager "
        "function, 'add.compile(n=4096)'"
    )
    try:
        value = eval(expression, names)
    except (SyntaxError, NameError, TypeError, ValueError, RuntimeError) as error:
        # If the file's own code was running, the fault is there, and its traceback is needed.
        if isinstance(error, KernelError) or any(
            it.filename == file for it in traceback.extract_tb(error.__traceback__)
        ):
            raise
        raise KernelError(f"`{expression}` cannot be evaluated: {error}", remedy) from None
    if isinstance(value, JITImpl):
        try:
            return value.compile()
        except (TypeError, ValueError) as error:
            if isinstance(error, KernelError):
                raise
            call = f"{expression}(...)" if value.mode == "lazy" else f"{expression}.compile(NAME=VALUE, ...)"
            raise KernelError(f"`{expression}` is not a kernel yet: {error}", f"write --kernel '{call}'") from None
    if isinstance(value, PrimFunc):
        return compile(value)
    if not isinstance(value, JITKernel):
        raise KernelError(f"`{expression}` gives {value!r}, which is not a kernel", remedy)
    return value


def _run(file: str, to_the_end: bool) -> list[JITKernel]:
    watcher, names = _Watcher(stops=not to_the_end), {}
    kernels.watchers.append(watcher)
    try:
        names = runpy.run_path(file, run_name="__main__")
    except _FirstLaunch:
        print(f"Stopped {file} at its first launch. With --all, it runs to the end.")
    except KeyboardInterrupt:
        print(f"Interrupted {file}.")
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        kernels.watchers.remove(watcher)
    return watcher.kernels or [compile(value) for value in names.values() if isinstance(value, PrimFunc)]
