"""The names of TVM's that kernel libraries use, over our own objects. Each submodule loads when it is first named."""

from typing import Any

from tilewright.tracing import dtype as DataType

__all__ = ["DataType", "IRModule", "arith", "ir", "target", "testing", "tir", "tirx"]


def __getattr__(name: str) -> Any:
    if name != "IRModule":
        raise AttributeError(name)
    from tilewright.upstream.tvm._programs import IRModule

    return IRModule
