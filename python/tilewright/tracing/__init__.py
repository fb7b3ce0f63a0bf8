"""Turns an author's Python function into IR, by rewriting its syntax tree once and running it."""

from tilewright.tracing.buffers import Buffer
from tilewright.tracing.dtypes import dtype
from tilewright.tracing.expressions import Expr, Var
from tilewright.tracing.prim_func import PrimFunc
from tilewright.tracing.programs import Constant, EagerProgram, defines_prim_func

__all__ = ["Buffer", "Constant", "EagerProgram", "Expr", "PrimFunc", "Var", "defines_prim_func", "dtype"]
