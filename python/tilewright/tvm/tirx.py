"""Scalar expressions."""

from __future__ import annotations

import functools
from typing import Any

from tilewright.language._arithmetic import (
    And,
    Cast,
    Max,
    Min,
    Not,
    Or,
    Select,
    ceildiv,
    floordiv,
    floormod,
    if_then_else,
)
from tilewright.language._arithmetic import reinterpret as _reinterpret
from tilewright.language._externs import call_extern, call_pure_extern
from tilewright.tracing import Buffer, PrimFunc, Var
from tilewright.tracing import Expr as PrimExpr
from tilewright.tracing.buffers import Element as BufferLoad
from tilewright.tracing.buffers import Region as BufferRegion
from tilewright.tracing.expressions import FloatImm, IntImm, as_expr, convert

__all__ = [
    "And",
    "Buffer",
    "BufferLoad",
    "BufferRegion",
    "Cast",
    "FloatImm",
    "IntImm",
    "Max",
    "Min",
    "Not",
    "Or",
    "PrimExpr",
    "PrimFunc",
    "Select",
    "Var",
    "all",
    "any",
    "call_extern",
    "call_pure_extern",
    "ceildiv",
    "const",
    "floordiv",
    "floormod",
    "if_then_else",
    "max",
    "min",
    "reinterpret",
]

max, min = Max, Min


def const(value: Any, dtype: Any = None) -> PrimExpr:
    return as_expr(value) if dtype is None else convert(value, dtype)


def reinterpret(dtype: Any, value: Any) -> PrimExpr:
    return _reinterpret(value, dtype)


def all(*conditions: Any) -> PrimExpr:
    return functools.reduce(And, conditions, as_expr(True))


def any(*conditions: Any) -> PrimExpr:
    return functools.reduce(Or, conditions, as_expr(False))
