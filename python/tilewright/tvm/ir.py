"""The base classes of TVM's IR."""

from tilewright.tracing import Expr as PrimExpr
from tilewright.tvm._expressions import Op
from tilewright.tvm._programs import IRModule
from tilewright.tvm._statements import Range

__all__ = ["IRModule", "Op", "PrimExpr", "Range"]
