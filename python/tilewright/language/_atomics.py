"""Atomic operations, on one element or on a whole tile."""

from __future__ import annotations

from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelValueError, UnsupportedError
from tilewright.language._control import loop_table
from tilewright.language._copies import paired_regions
from tilewright.language._options import options_of
from tilewright.tracing import state
from tilewright.tracing.buffers import Buffer, Element, Region, as_element, as_region
from tilewright.tracing.expressions import Expr, assigned, call, convert, wrap
from tilewright.tracing.state import Operation

__all__ = [
    "atomic_add",
    "atomic_addx2",
    "atomic_addx4",
    "atomic_load",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_store",
]

_ORDERS = {"relaxed": 0, "consume": 1, "acquire": 1, "release": 2, "acq_rel": 3, "seq_cst": 4}  # As tw::MemoryOrder.


def _order(what: str, name: str | None, excluded: tuple[str, ...] = ()) -> int:
    allowed = [order for order in _ORDERS if order not in excluded]
    if (name or "relaxed") not in allowed:
        raise KernelValueError(f"T.{what} does not support memory_order={name!r}", f"use one of {', '.join(allowed)}")
    return _ORDERS[name or "relaxed"]


def _follows_thread(element: Element) -> bool:
    trace = state.current()
    thread = trace.launch and trace.launch.thread.node.id
    is_in_parallel = any(block.kind is state.BlockKind.PARALLEL for block in trace.blocks)
    return is_in_parallel or any(var.id == thread for i in element.index_nodes for var in trace.facts.expand(i).vars())


def _update(
    op: str, dst: Any, value: Any, memory_order: str | None, return_prev: bool, annotations: Any = None
) -> Expr | Operation:
    annotated, layout = options_of(f"T.{op}", annotations, memory_order=None, parallel_loop_layout=None).values()
    if annotated in range(len(_ORDERS)):  # An annotation may number the orders as C++ does.
        annotated = list(_ORDERS)[int(annotated)]
    order, loc = _order(op, memory_order or annotated), state.here()
    is_tile = isinstance(value, (Buffer, Region))
    if not is_tile and not isinstance(dst, (Buffer, Region)):
        element = as_element(dst, f"the destination of T.{op}")
        result = call(op, element.address(), assigned(value, element.dtype), order)
        return result if return_prev else Operation(ir.evaluate(loc, result.node))
    if return_prev:
        raise UnsupportedError(f"T.{op} on a whole tile cannot return the previous values", "update single elements")
    source, target = paired_regions(value, dst, f"T.{op}") if is_tile else (None, as_region(dst, f"T.{op}"))
    operand = assigned(value, target.dtype).node if source is None else source.node
    # Each element counts once, even from a local array, unless every thread names a destination of its own.
    per_thread = source is not None and source.buffer.space is ir.Space.Local and _follows_thread(target.first)
    table = loop_table(target.varying, layout)
    return Operation(ir.tile_atomic(loc, op, target.node, operand, order, per_thread, table))


def atomic_add(
    dst: Any,
    value: Any,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Any = None,
) -> Any:
    """Adds atomically: to an element, once for each thread that gets here; to a tile, once for each element."""
    return _update("atomic_add", dst, value, memory_order, return_prev, annotations)


def atomic_max(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Any:
    return _update("atomic_max", dst, value, memory_order, return_prev, annotations)


def atomic_min(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Any:
    return _update("atomic_min", dst, value, memory_order, return_prev, annotations)


def atomic_or(dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    return _update("atomic_or", dst, value, memory_order, return_prev)


def _add_adjacent(lanes: int, dst: Any, value: Any, return_prev: bool) -> Any:
    target, source = (as_element(side, f"an operand of T.atomic_addx{lanes}") for side in (dst, value))
    terms = ir.pack([convert(source.advanced(lane), target.dtype).node for lane in range(lanes)])
    result = call("atomic_add", target.address(), wrap(terms), _ORDERS["relaxed"])
    return result if return_prev else Operation(ir.evaluate(state.here(), result.node))


def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Adds the two elements from `value` on to the two from `dst` on."""
    return _add_adjacent(2, dst, value, return_prev)


def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Adds the four elements from `value` on to the four from `dst` on."""
    return _add_adjacent(4, dst, value, return_prev)


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Expr:
    address = as_element(src, "the source of T.atomic_load").address(ir.Access.Read)
    return call("atomic_load", address, _order("atomic_load", memory_order, ("release", "acq_rel")))


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> Operation:
    element = as_element(dst, "the destination of T.atomic_store")
    order = _order("atomic_store", memory_order, ("consume", "acquire", "acq_rel"))
    return state.operation("atomic_store", element.address(ir.Access.Write), assigned(src, element.dtype), order)
