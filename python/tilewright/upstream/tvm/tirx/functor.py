"""Visitors and mutators with a method for each class of node."""

from tilewright.upstream.tvm._functors import PyStmtExprMutator, PyStmtExprVisitor

__all__ = ["PyStmtExprMutator", "PyStmtExprVisitor", "mutator", "visitor"]


def visitor(cls: type) -> type:
    """Marks a subclass, which here works as it stands."""
    return cls


mutator = visitor
