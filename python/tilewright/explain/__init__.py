"""`kernel.explain()`: the author's source, annotated with what the compiler did, and why it did not do better."""

from tilewright.explain.explanation import Explanation

__all__ = ["Explanation"]
