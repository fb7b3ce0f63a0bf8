"""The dtypes by name."""

from __future__ import annotations

from typing import Any

from tilewright.tracing.dtypes import ALIASES, SCALAR_BITS, dtype

AnyDType = Any
get_tvm_dtype = dtype

_NUMBERS = [name for name in SCALAR_BITS if "int" in name or "float" in name]
NAMES = (*SCALAR_BITS, *ALIASES, *(f"{name}x{lanes}" for name in _NUMBERS for lanes in (2, 4, 8, 16, 32, 64)))
globals().update({name: dtype(name) for name in NAMES})

__all__ = ["AnyDType", "dtype", "get_tvm_dtype", *NAMES]
