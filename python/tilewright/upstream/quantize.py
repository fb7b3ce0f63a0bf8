"""Packing narrow integers into wider ones on the host, and taking them out again in a kernel.

Field 0 lies in the lowest bits. Each `_tir_*` function makes a converter, which takes the width of a field, the packed
value, the field's number and the result's dtype.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.errors import KernelTypeError
from tilewright.tracing.expressions import Expr, as_expr, convert

__all__ = [
    "_tir_packed_int_to_int_convert",
    "_tir_packed_to_signed_convert",
    "_tir_packed_to_unsigned_convert",
    "_tir_packed_to_unsigned_convert_with_zeros",
    "general_compress",
]

Converter = Callable[..., Expr]


def _field(storage: str, nbit: int, val: Any, pos: Any) -> Expr:
    if as_expr(val).dtype != storage:
        raise KernelTypeError(f"this converter unpacks {storage}, but `{val}` is {as_expr(val).dtype}")
    return convert(val >> pos * nbit, "int32") & (1 << nbit) - 1


def _tir_packed_to_unsigned_convert(storage_type: str = "uint", storage_nbit: int = 8) -> Converter:
    storage = f"{storage_type}{storage_nbit}"
    return lambda nbit, val, pos, dtype: convert(_field(storage, nbit, val, pos), dtype)


def _tir_packed_to_unsigned_convert_with_zeros(storage_type: str = "uint", storage_nbit: int = 8) -> Converter:
    """Its converter subtracts `zero`, which it takes before the dtype."""
    unsigned = _tir_packed_to_unsigned_convert(storage_type, storage_nbit)
    return lambda nbit, val, pos, zero, dtype: convert(unsigned(nbit, val, pos, dtype) - convert(zero, dtype), dtype)


def _tir_packed_to_signed_convert(storage_type: str = "uint", storage_nbit: int = 8) -> Converter:
    """For fields that hold their value plus half of their range."""
    storage = f"{storage_type}{storage_nbit}"
    return lambda nbit, val, pos, dtype: convert(_field(storage, nbit, val, pos) - (1 << nbit - 1), dtype)


def _tir_packed_int_to_int_convert(storage_type: str = "uint", storage_nbit: int = 8) -> Converter:
    """For fields in two's complement."""

    def sign_extended(nbit: int, val: Any, pos: Any, dtype: Any) -> Expr:
        sign = 1 << nbit - 1
        return convert((_field(f"{storage_type}{storage_nbit}", nbit, val, pos) ^ sign) - sign, dtype)

    return sign_extended


def general_compress(lowprecision_weight: Any, source_bits: int = 4, storage_dtype: Any = None) -> Any:
    """Packs the last dimension of a torch tensor into bytes."""
    import torch

    fields = lowprecision_weight.to(torch.int32).unflatten(-1, (-1, 8 // source_bits)) & (1 << source_bits) - 1
    shifts = torch.arange(0, 8, source_bits, device=fields.device)
    return (fields << shifts).sum(-1).to(torch.int8).to(storage_dtype or torch.int8)
