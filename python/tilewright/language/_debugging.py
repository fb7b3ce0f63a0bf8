"""Printing and asserting from the device."""

from __future__ import annotations

from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelValueError
from tilewright.language._allocation import allocate
from tilewright.language._copies import copy
from tilewright.language._launch import WARP_GROUP_SIZE, WARP_SIZE, get_block_bindings, get_thread_bindings
from tilewright.tracing import state
from tilewright.tracing.buffers import Buffer, Element, unflatten
from tilewright.tracing.dtypes import FLOAT64, HANDLE, INT64, UINT64
from tilewright.tracing.expressions import Expr, as_condition, as_expr, call, convert, is_scalar, wrap
from tilewright.tracing.frames import open_guard
from tilewright.tracing.loops import SerialLoop

__all__ = ["device_assert", "print"]

_C_NAMES = {
    "float16": "half_t",
    "bfloat16": "bfloat16_t",
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "uint32": "uint",
}


def _string(text: str) -> Expr:
    return wrap(ir.make_string(text))


def _print_line(msg: str, pattern: str = "", *values: Any) -> None:
    place = "BlockIdx=(%lld, %lld, %lld), ThreadIdx=(%lld, %lld, %lld)"
    text = f"msg='{msg.replace('%', '%%')}' {place}{pattern}\n"
    state.current().emit(state.effect("print", _string(text), *get_block_bindings(), *get_thread_bindings(), *values))


def _print_value(msg: str, value: Expr, prefix: str = "", *prefix_values: Any) -> None:
    kind = value.dtype
    if kind is HANDLE:
        value = wrap(ir.bitcast(UINT64.type, value.node))
    shown = convert(value, FLOAT64 if kind.is_float else INT64)
    conversion = "%f" if kind.is_float else "%llu" if value.dtype is UINT64 else "%lld"
    _print_line(msg, f": {prefix}dtype={_C_NAMES.get(kind, kind)} value={conversion}", *prefix_values, shown)


def print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a line for each value: of a shared tile or a fragment from one thread, of anything else from each."""
    trace = state.current("T.print")
    thread = trace.kernel("T.print").thread
    if obj is None or isinstance(obj, str):
        _print_line(obj or msg)
    elif is_scalar(obj):
        _print_value(msg or f"expr<{obj}>", as_expr(obj))
    elif isinstance(obj, Buffer):
        readable, depth = obj, len(trace.blocks)
        if obj.space is ir.Space.Fragment:
            readable = allocate(Buffer(obj.shape, obj.dtype, ir.Space.Shared, name=f"{obj}_printed"))
            copy(obj, readable).emit(trace)
        if readable.space is ir.Space.Shared:
            open_guard(trace, call("==", thread, warp_group_id * WARP_GROUP_SIZE + warp_id * WARP_SIZE))
        index = SerialLoop(obj.size).open(trace, ["index"])
        element = Element(readable, unflatten(index, obj.shape))
        _print_value(msg or f"buffer<{obj}, {obj.dtype}>", element, f"buffer={obj}, index=%lld, ", index)
        trace.close_to(depth)
    else:
        raise KernelValueError(f"T.print takes a value or a whole buffer, not `{obj}`")


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel, with `msg` and this line, in a thread where `condition` does not hold."""
    test = as_condition(condition)
    state.current("T.device_assert").emit(state.effect("assert", test, _string(msg or f"{test}")))
