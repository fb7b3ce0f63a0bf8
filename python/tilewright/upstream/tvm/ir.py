"""The base classes of TVM's IR."""

from tilewright.tracing import Expr as PrimExpr
from tilewright.upstream.tvm._expressions import Op
from tilewright.upstream.tvm._programs import IRModule
from tilewright.upstream.tvm._statements import Range

__all__ = ["IRModule", "Op", "PrimExpr", "Range"]
