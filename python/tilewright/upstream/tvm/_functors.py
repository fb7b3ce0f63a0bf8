"""Walking and rewriting trees of TVM's nodes."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.errors import KernelError
from tilewright.tracing import state
from tilewright.tracing.buffers import Element
from tilewright.tracing.expressions import Expr, Var, convert
from tilewright.upstream.tvm._expressions import map_operands, shown
from tilewright.upstream.tvm._statements import Stmt, as_stmt, map_parts


def _as_node(value: Any) -> Any:
    return value if isinstance(value, Stmt) else shown(value)


def _map_children(node: Any, change: Callable[[Any], Any]) -> Any:
    return map_parts(node, change) if isinstance(node, Stmt) else map_operands(node, change)


def _class_name(node: Any) -> str:
    return "BufferLoad" if isinstance(node, Element) else type(node).__name__


def _walk(root: Any, before: Callable[[Any], Any], after: Callable[[Any], Any]) -> None:
    seen: set[int] = set()

    def visit(node: Any) -> Any:
        if isinstance(node, Var):
            if node.node.id in seen:
                return node
            seen.add(node.node.id)
        goes_on = before(node)
        if goes_on is None or goes_on:
            _map_children(node, visit)
            after(node)
        return node

    visit(_as_node(root))


def post_order_visit(stmt: Any, fvisit: Callable[[Any], Any]) -> None:
    """Calls `fvisit` on every node, after its children. A variable is visited once."""
    _walk(stmt, lambda node: True, fvisit)


def pre_order_visit(stmt: Any, fvisit: Callable[[Any], Any]) -> None:
    """Calls `fvisit` on every node, and then goes on to its children unless that returned False."""
    _walk(stmt, fvisit, lambda node: None)


@contextmanager
def rewriting() -> Iterator[None]:
    """Lets the caller's callbacks use T.copy, T.sync_threads and their like, which return what they would do."""
    if state.active() is not None:
        yield
        return
    trace = state.Trace("rewrite")
    trace.frames.append(sys._getframe(3))
    with state.tracing(trace):
        yield
    if trace.blocks[0].statements or trace.preamble or trace.annotations or trace.sources or trace.scratch:
        raise KernelError(
            "a rewrite stored, allocated or annotated through `tilelang.language`, which does so only in a kernel",
            "return a BufferStore, or change an SBlock's `alloc_buffers` or `annotations`",
        )


def ir_transform(
    stmt: Any,
    preorder: Callable[[Any], Any] | None,
    postorder: Callable[[Any], Any] | None,
    only_enable: Sequence[str] | None = None,
) -> Any:
    """Rewrites a tree. What `preorder` returns replaces a node whole; `postorder` sees it with its children rewritten.

    Returning None keeps the node. `only_enable` names the classes to call them on, such as "tirx.For".
    """
    enabled = {name.rpartition(".")[2] for name in only_enable or ()}

    def apply(callback: Callable[[Any], Any] | None, node: Any) -> Any:
        if callback is None or (enabled and _class_name(node) not in enabled):
            return None
        result = callback(node)
        return result if result is None else as_stmt(result) if isinstance(node, Stmt) else shown(result)

    def visit(node: Any) -> Any:
        result = apply(preorder, node)
        if result is None:
            node = _map_children(node, visit)
            result = apply(postorder, node)
        return node if result is None else result

    with rewriting():
        return visit(_as_node(stmt))


def substitute(node: Any, vmap: Mapping[Var, Any]) -> Any:
    """A statement or an expression with each variable of `vmap` replaced by its value."""
    values = {var.node.id: value for var, value in vmap.items()}

    def visit(part: Any) -> Any:
        if not isinstance(part, Var):
            return _map_children(part, visit)
        value = values.get(part.node.id, part)
        return shown(value if isinstance(value, Expr) and value.dtype is part.dtype else convert(value, part.dtype))

    return visit(_as_node(node))


def _method_name(class_name: str) -> str:
    return f"visit_{re.sub(r'(?<=[a-z])(?=[A-Z])', '_', class_name).lower()}_"


class _Functor:
    def visit_stmt(self, stmt: Stmt) -> Any:
        if state.active() is None:
            with rewriting():
                return getattr(self, _method_name(_class_name(stmt)))(stmt)
        return getattr(self, _method_name(_class_name(stmt)))(stmt)

    def visit_expr(self, expr: Any) -> Any:
        node = shown(expr)
        return getattr(self, _method_name(_class_name(node)))(node)

    def _visit(self, node: Any) -> Any:
        return self.visit_stmt(node) if isinstance(node, Stmt) else self.visit_expr(node)

    def _default(self, op: Any) -> Any:
        raise NotImplementedError


def _visit_children(self: _Functor, op: Any) -> Any:
    return self._default(op)


for _name in (
    "SeqStmt Bind AllocBuffer BufferStore Evaluate AssertStmt IfThenElse For While AttrStmt SBlock SBlockRealize "
    "Var IntImm FloatImm StringImm BufferLoad Call Cast Select Not And Or Add Sub Mul Div Mod FloorDiv FloorMod "
    "Min Max EQ NE LT LE GT GE"
).split():
    setattr(_Functor, _method_name(_name), _visit_children)


class PyStmtExprVisitor(_Functor):
    """Override `visit_for_`, `visit_call_` and so on. By default each visits the node's children."""

    def _default(self, op: Any) -> None:
        def visit(child: Any) -> Any:
            self._visit(child)
            return child

        _map_children(op, visit)


class PyStmtExprMutator(_Functor):
    """Override `visit_for_`, `visit_call_` and so on, to return a node's replacement."""

    def _default(self, op: Any) -> Any:
        return _map_children(op, self._visit)
