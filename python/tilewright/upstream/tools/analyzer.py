"""Counts a program's work from its tile operations, before it is compiled."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from tilewright.tracing import PrimFunc
from tilewright.upstream.tvm import tirx
from tilewright.upstream.tvm.tirx.stmt_functor import ir_transform

__all__ = ["AnalysisResult", "Analyzer"]


@dataclasses.dataclass(frozen=True)
class AnalysisResult:
    total_flops: Any  #: Of the products. Both counts are expressions if the program has symbols.
    total_global_bytes: Any  #: That copies read from or write to global memory.


class Analyzer:
    @staticmethod
    def analysis(fn: PrimFunc, device: Any = None) -> AnalysisResult:
        """Every statement counts as if it ran, under whatever condition. `tilewright explain` says much more."""
        extents: list[Any] = []
        flops: list[Any] = []
        traffic: list[Any] = []

        def enter(node: Any) -> None:
            if isinstance(node, tirx.For):
                extents.append(_number(node.extent))
            elif isinstance(node, tirx.Evaluate) and isinstance(node.value, tirx.Call):
                name, args = node.value.op.name, node.value.args
                if name.endswith("gemm"):
                    flops.append(2 * math.prod([*extents, *map(_number, args[5:8])]))
                elif name.endswith("copy"):
                    traffic.extend(math.prod(extents) * _global_bytes(*region.args) for region in args)

        def leave(node: Any) -> None:
            if isinstance(node, tirx.For):
                extents.pop()

        ir_transform(fn.body, enter, leave)
        return AnalysisResult(sum(flops), sum(traffic))


def _number(value: Any) -> Any:
    return getattr(value, "value", value)


def _global_bytes(start: Any, access: Any, *extents: Any) -> Any:
    kind = start.buffer.dtype
    return math.prod(map(_number, extents)) * kind.bits * kind.lanes // 8 if start.buffer.scope() == "global" else 0
