"""Passes of the author's own."""

from tilewright.upstream.tvm._programs import PrimFuncPass, prim_func_pass

__all__ = ["PrimFuncPass", "prim_func_pass"]
