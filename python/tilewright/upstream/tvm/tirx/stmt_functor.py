"""Walking and rewriting a program's body."""

from tilewright.upstream.tvm._functors import ir_transform, post_order_visit, pre_order_visit, substitute

__all__ = ["ir_transform", "post_order_visit", "pre_order_visit", "substitute"]
