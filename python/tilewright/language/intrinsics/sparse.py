"""The metadata of 2:4 sparsity: four bits for each group of elements along K, the first group lowest."""

from __future__ import annotations

from typing import Any

from tilewright.errors import KernelTypeError
from tilewright.tracing import dtype

__all__ = ["GROUP_CONFIG", "get_e_factor", "get_e_replicate_factor"]

BITS_PER_GROUP = 4
#: How many elements of a group are kept, and how many it has.
GROUP_CONFIG = {
    **dict.fromkeys(map(dtype, ("float32", "tfloat32")), (1, 2)),
    **dict.fromkeys(map(dtype, "float16 bfloat16 int8 uint8 float8_e4m3 float8_e4m3fn float8_e5m2".split()), (2, 4)),
}


def group_of(a_dtype: Any) -> tuple[int, int]:
    if dtype(a_dtype) not in GROUP_CONFIG:
        raise KernelTypeError(f"a sparse operand cannot be {a_dtype}", f"use one of {', '.join(GROUP_CONFIG)}")
    return GROUP_CONFIG[dtype(a_dtype)]


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """How many elements of the dense matrix one element of metadata describes."""
    return dtype(meta_dtype).bits // BITS_PER_GROUP * group_of(a_dtype)[1]


def get_e_replicate_factor(a_dtype: Any) -> int:
    """How many lanes of a sparse mma.sync hold the same metadata."""
    return 1 if dtype(a_dtype).bits <= 8 else 2
