"""A kernel's parameters, as its users read them."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from tilewright.tracing import PrimFunc
from tilewright.tracing import dtype as DataType


@dataclasses.dataclass
class KernelParam:
    dtype: DataType
    shape: list[Any]  #: Ints and symbols. Empty for a scalar or a pointer.
    name: str = ""

    def torch_dtype(self) -> Any:
        return self.dtype.as_torch()

    def is_scalar(self) -> bool:
        return not self.shape

    def is_unsigned(self) -> bool:
        return self.dtype.startswith("uint")

    def is_boolean(self) -> bool:
        return self.dtype == "bool"

    def is_float8(self) -> bool:
        return self.dtype.startswith("float8")

    def is_float4(self) -> bool:
        return self.dtype.startswith("float4")


def params_of(func: PrimFunc) -> list[KernelParam]:
    params = []
    for param in func.params:
        buffer = func.buffer_map.get(param)
        shape = [] if buffer is None else [int(size) if isinstance(size, int) else size for size in buffer.shape]
        params.append(KernelParam((param if buffer is None else buffer).dtype, shape, param.name))
    return params


def output_positions(func: PrimFunc, out_idx: int | Sequence[int] | None) -> list[int]:
    """The parameters that a call allocates and returns, counted from the first."""
    if out_idx is None:
        return list(func.out_idx)
    if func.out_idx:
        raise ValueError(f"`{func.name}` returns tensors from T.empty, so it cannot be given out_idx as well")
    count = len(func.params)
    positions: list[int] = []
    for index in map(operator.index, out_idx if isinstance(out_idx, Sequence) else [out_idx]):
        if not -count <= index < count:
            raise ValueError(f"out_idx {index} is out of range: `{func.name}` has {count} parameters")
        param = func.params[index]
        if index % count in positions:
            raise ValueError(f"out_idx names `{param.name}` twice")
        if param not in func.buffer_map:
            raise ValueError(f"out_idx {index} is `{param.name}`, which is not declared as a tensor with a shape")
        positions.append(index % count)
    return positions
