"""Runs the system's C compiler for the `c` target."""

from __future__ import annotations

import dataclasses
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence

from tilewright import _core
from tilewright.env import env
from tilewright.toolchain import Binary, ToolchainError, refusal
from tilewright.toolchain.flags import for_preprocessor


def _processor() -> str:
    """Its features, where the system lists them. Elsewhere no other machine is taken to have the same."""
    if not os.path.exists("/proc/cpuinfo"):
        return f"{os.uname().machine} of {os.uname().nodename}"
    with open("/proc/cpuinfo") as processors:
        return next((line for line in processors if line.startswith(("flags", "Features"))), "")


@dataclasses.dataclass(frozen=True)
class CCompiler:
    command: tuple[str, ...]

    @functools.cached_property
    def identity(self) -> str:
        """The compiler, and this processor's features, which the code will use."""
        program = os.path.realpath(self.command[0])
        return f"{program} {os.path.getsize(program)} {self.command[1:]} {_core.C_COMPILER_FLAGS} {_processor()}"

    def compile(self, source: str, name: str, arch: str, flags: Sequence[str]) -> Binary:
        seconds = env.TILELANG_COMPILE_TIMEOUT_SECONDS or None
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            output = os.path.join(folder, "kernel.so")
            command = [*self.command, *_core.C_COMPILER_FLAGS, "-march=native", "-fPIC", "-shared"]
            command += [*for_preprocessor(flags), "-o", output, "-x", "c", "-", "-lm"]
            try:
                result = subprocess.run(command, input=source.encode(), capture_output=True, timeout=seconds)
            except subprocess.TimeoutExpired:
                raise ToolchainError(f"cc did not finish in TILELANG_COMPILE_TIMEOUT_SECONDS = {seconds:g}") from None
            log = result.stderr.decode(errors="replace")
            if result.returncode != 0:
                raise refusal(self.command[0], name, log)
            with open(output, "rb") as library:
                return Binary(library.read(), log)


def find() -> CCompiler:
    program, *arguments = shlex.split(os.environ.get("CC") or "cc")
    path = shutil.which(program)
    if path is None:
        raise ToolchainError(
            f"the `c` target needs a C compiler, and `{program}` was not found: install gcc, or set CC"
        )
    return CCompiler((path, *arguments))


def load(plan: _core.ir.Function, outputs: Sequence[int], library: bytes) -> _core.Executable:
    with tempfile.NamedTemporaryFile(prefix="tilewright-", suffix=".so") as file:
        file.write(library)
        file.flush()
        return _core.load_on_cpu(plan, outputs, os.fsencode(file.name))
