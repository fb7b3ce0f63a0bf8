"""Machine code that ptxas is known to get wrong."""

from __future__ import annotations

import re

_INSTRUCTION_BYTES = 16
# On sm_90: VIMNMX's opcode, its flags for signed and RELU, the byte with its first predicate, and min or max.
_CLAMP = re.compile(rb"\x48(?=.{8}\x11(.)[\x03\x07\x0b\x0f])", re.DOTALL)
_NO_PREDICATE = 0b1110


def has_merged_clamp(cubin: bytes, arch: str) -> bool:
    """Has ptxas merged `max(0, min(a, b))` and a test of its result into one instruction? That test is then wrong.

    The emitter keeps the two apart wherever it can see them. It cannot in extern code, or through global memory.
    """
    return arch.startswith("sm_90") and any(
        found.start() % _INSTRUCTION_BYTES == 0 and found[1][0] & _NO_PREDICATE != _NO_PREDICATE
        for found in _CLAMP.finditer(cubin)
    )
