"""What can be proved of integer expressions."""

from __future__ import annotations

from typing import Any

from tilewright._core import ir
from tilewright.tracing.buffers import Span
from tilewright.tracing.expressions import Expr, Var, as_condition, convert, node_of
from tilewright.upstream.tvm._expressions import view

__all__ = ["Analyzer"]


class Analyzer:
    def __init__(self) -> None:
        self._facts = ir.Facts()

    def bind(self, var: Var, expr: Any) -> None:
        """Gives `var` a value, or a Range of them."""
        if isinstance(expr, Span):
            self._facts.bind_range(var.node, node_of(expr.min), node_of(expr.min + expr.extent))
        else:
            self._facts.define(var.node, convert(expr, var.dtype).node)

    def simplify(self, expr: Any, steps: int = 2) -> Expr:
        return view(self._facts.simplify(self._facts.expand(node_of(expr))))

    canonical_simplify = rewrite_simplify = simplify

    def can_prove(self, expr: Any, strength: Any = None) -> bool:
        return bool(self._facts.proves(as_condition(expr).node))

    def can_prove_equal(self, lhs: Any, rhs: Any) -> bool:
        return bool(self._facts.proves(ir.call("==", [node_of(lhs), node_of(rhs)])))
