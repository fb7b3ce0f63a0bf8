"""Symbols, as older programs make them."""

from typing import Any

from tilewright.tracing import Var


def var(name: str = "tindex", dtype: Any = "int32", span: Any = None) -> Var:
    return Var(name, dtype)


size_var = var
