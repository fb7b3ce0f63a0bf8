"""The compilers that turn generated source into machine code: NVRTC for CUDA, and the system's `cc` for C."""

from __future__ import annotations

from typing import NamedTuple


class Binary(NamedTuple):
    code: bytes  #: A cubin, or a shared library.
    log: str = ""
    ptx: str = ""


class ToolchainError(RuntimeError):
    """A compiler is missing, ran out of time or refused the source."""


def refusal(compiler: str, kernel: str, log: str, remedy: str = "") -> ToolchainError:
    blame = "unless imported source, an extern call, a callback or a flag is at fault, this is a bug in Tilewright"
    return ToolchainError(f"{compiler} refused kernel {kernel}:\n{log.rstrip()}\nhelp: {remedy or blame}")
