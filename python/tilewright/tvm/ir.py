"""The base class of expressions."""

from tilewright.tracing import Expr as PrimExpr

__all__ = ["PrimExpr"]
