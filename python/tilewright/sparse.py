"""Matrices with 2:4 sparsity, in the form that T.gemm_sp takes."""

from __future__ import annotations

from typing import Any

from tilewright.tracing.dtypes import dtype

__all__ = ["GROUP_CONFIG", "compress", "get_e_factor", "get_e_replicate_factor"]

_GROUP_BITS = 4
_DTYPES = "float32 tfloat32 float16 bfloat16 int8 uint8 float8_e4m3 float8_e4m3fn float8_e5m2".split()

#: For each dtype, how many elements are kept, of how many neighbours.
GROUP_CONFIG = {dtype(name): (1, 2) if dtype(name).bits == 32 else (2, 4) for name in _DTYPES}


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """How many elements of a dense row one element of metadata describes."""
    return dtype(meta_dtype).bits // _GROUP_BITS * GROUP_CONFIG[dtype(a_dtype)][1]


def get_e_replicate_factor(a_dtype: Any) -> int:
    """How many lanes of a warp hold each word of metadata."""
    return 1 if dtype(a_dtype).bits <= 8 else 2


def compress(dense: Any, meta_dtype: Any = "int16") -> tuple[Any, Any]:
    """The kept elements and the metadata of a NumPy array or a torch tensor, whose last axis is K.

    Raises ValueError if more than half of some 4 neighbours are not zero; of 32-bit elements, of some 2.
    """
    is_torch, meta = type(dense).__module__.startswith("torch"), dtype(meta_dtype)
    if is_torch:
        import torch as xp
    else:
        import numpy as xp  # type: ignore[no-redef]
    group = 2 if dense.dtype.itemsize >= 4 else 4
    if not meta.is_integer or meta.bits < 8:
        raise ValueError(f"metadata must be of an integer dtype of 8 bits or more, not {meta}")
    *rows, depth = dense.shape
    factor = meta.bits // _GROUP_BITS * group
    if depth % factor != 0:
        raise ValueError(f"K is {depth}, but each {meta} of metadata describes {factor} elements")

    groups = dense.reshape(*rows, depth // group, group)
    is_set = (groups.float() if is_torch else groups) != 0
    if (is_set.sum(-1) > group // 2).any():
        raise ValueError(f"more than {group // 2} of some {group} neighbours along K are not zero")
    # Zeros make up the number where fewer are set.
    spare = group // 2 - is_set.sum(-1)[..., None]
    is_kept = is_set | ((~is_set).cumsum(-1) <= spare)
    # As integers, since torch cannot index 8-bit floats.
    values = groups.view(getattr(xp, f"int{8 * dense.dtype.itemsize}"))[is_kept].view(dense.dtype)
    positions = xp.argwhere(is_kept)[:, -1]
    codes = 0b0100 + positions * 0b1010 if group == 2 else positions[0::2] | positions[1::2] << 2
    packed = codes[0::2] | codes[1::2] << _GROUP_BITS
    packed = packed.to(xp.uint8) if is_torch else packed.astype("uint8")
    return values.reshape(*rows, depth // 2), packed.view(getattr(xp, str(meta))).reshape(*rows, depth // factor)
