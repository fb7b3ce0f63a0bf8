"""The compilers that turn generated source into machine code: NVRTC for CUDA, and the system's `cc` for C."""

from __future__ import annotations

from typing import NamedTuple


class Binary(NamedTuple):
    code: bytes  #: A cubin, or a shared library.
    log: str = ""
    ptx: str = ""


class ToolchainError(RuntimeError):
    """A compiler is missing, ran out of time or refused the source."""
