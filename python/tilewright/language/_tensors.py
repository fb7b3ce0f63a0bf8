"""Declaring tensors and symbols, and seeing one buffer's storage as another."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelError, KernelTypeError, KernelValueError, UnsupportedError
from tilewright.tracing import buffers, state
from tilewright.tracing.buffers import Address, as_shape, provably, show_shape, unflatten
from tilewright.tracing.dtypes import HANDLE, storage_dtype
from tilewright.tracing.expressions import Var, as_expr, is_scalar, node_of
from tilewright.tracing.parameters import EmptyTensor, TensorParameter, TensorType

__all__ = [
    "Buffer",
    "FragmentBuffer",
    "LocalBuffer",
    "SharedBuffer",
    "StridedTensor",
    "Tensor",
    "const",
    "dynamic",
    "empty",
    "empty_like",
    "index_to_coordinates",
    "make_tensor",
    "make_tensor_from_addr",
    "match_buffer",
    "ptr",
    "reshape",
    "symbolic",
    "view",
]

ptr = HANDLE


def _require_plain(elem_offset: Any, buffer_type: str, axis_separators: Any) -> None:
    if not (elem_offset is None or provably(elem_offset == 0)):
        raise UnsupportedError("a buffer cannot have an `elem_offset`", "index it from that offset, or pass a slice")
    if buffer_type not in ("", "default") or axis_separators:
        raise UnsupportedError("a buffer cannot have a `buffer_type` or `axis_separators`", "give it strides")


def _describe(space: ir.Space) -> TensorType:
    def describe(
        shape: Any,
        dtype: Any = "float32",
        data: Any = None,
        strides: Any = None,
        scope: str | None = None,
        *,
        elem_offset: Any = None,
        align: int | None = None,
        offset_factor: int | None = None,
        buffer_type: str = "",
        axis_separators: Any = None,
    ) -> buffers.Buffer:
        """A buffer's shape and dtype, for an annotation; or with `data`, a buffer at that address.

        `scope` moves nothing: a parameter is the caller's tensor, and any other buffer lies where its `data` does.
        """
        if isinstance(strides, str):  # Upstream's T.Tensor has no strides, and its scope in their place.
            strides, scope = None, strides
        _require_plain(elem_offset, buffer_type, axis_separators)
        if data is None:
            return buffers.Buffer(shape, dtype, space, strides or None)
        if isinstance(data, Address) and all(provably(index == 0) for index in data.element.indices):
            return _view(data.element.buffer, shape, dtype, strides or None)
        on_chip = space is not ir.Space.Global or scope not in (None, "global")
        if on_chip and (isinstance(data, TensorParameter) or state.current().is_launch_value(node_of(data))):
            raise KernelValueError(
                f"`{data}` comes from outside the kernel, so it cannot point into the chip's memory",
                "make the buffer from the address of an element, or leave out the scope",
            )
        return make_tensor(data, shape, dtype, strides or None)

    return TensorType(describe)


Tensor = Buffer = _describe(ir.Space.Global)
SharedBuffer = _describe(ir.Space.Shared)
FragmentBuffer = _describe(ir.Space.Fragment)
LocalBuffer = _describe(ir.Space.Local)


@TensorType
def StridedTensor(
    shape: Any, strides: Any, dtype: Any = "float32", scope: str | None = None, data: Any = None
) -> buffers.Buffer:
    """As T.Tensor, with strides in elements."""
    return Tensor(shape, dtype, data, as_shape(strides), scope)


def _for_each_name(names: str, make: Callable[[str], Any]) -> Any:
    values = tuple(make(name) for name in re.split(r"[,\s]+", names) if name)
    return values if re.search(r"[,\s]", names) else values[0]


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """Symbols that each call binds from its tensors' shapes and strides, without compiling again."""
    return _for_each_name(name, lambda one: Var(one, dtype))


symbolic = dynamic


def const(name: str, dtype: Any = "int32") -> Any:
    """Constants that each call takes from its tensors' shapes and strides. A new value compiles a new kernel."""
    trace = state.current("T.const")

    def make(one: str) -> Any:
        if trace.constant_values is not None:
            if one not in trace.constant_values:
                raise KernelValueError(f"the constant `{one}` has no value", "call T.const before the first T.Kernel")
            return trace.constant_values[one]
        if trace.constant_symbols is None:
            raise KernelError(
                "T.const can be used only in an eager function under tilelang.jit",
                "under T.prim_func, use a Python value or T.dynamic",
            )
        trace.constant_symbols.append(Var(one, dtype))
        return trace.constant_symbols[-1]

    return _for_each_name(name, make)


def empty(*shape: Any, dtype: Any = "float32") -> Any:
    """An uninitialised output, which each call allocates. Assign it to a name, and return it."""
    state.current("T.empty")
    if len(shape) == 2 and not is_scalar(shape[1]):
        return empty(shape[0], dtype=shape[1])
    return EmptyTensor(buffers.Buffer(shape[0] if len(shape) == 1 else shape, dtype))


def empty_like(tensor: buffers.Buffer, dtype: Any = None) -> Any:
    """T.empty, with another tensor's shape, and its dtype unless one is given."""
    return empty(tensor.shape, dtype=tensor.dtype if dtype is None else dtype)


def make_tensor(ptr: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> buffers.Buffer:
    """The tensor at a T.ptr parameter, or at an address computed in the kernel."""
    trace = state.current("T.make_tensor")
    tensor = buffers.Buffer(shape, dtype, strides=strides)
    extents = tensor.shape + tensor.strides
    if isinstance(ptr, TensorParameter) and ptr.buffer is None:
        if all(trace.is_launch_value(node_of(extent)) for extent in extents):
            return ptr.declare(tensor, is_pointer=True)
    pointer = as_expr(ptr)
    if pointer.dtype.bits != 64 or pointer.dtype.is_float:
        raise KernelTypeError(f"T.make_tensor needs a pointer or a 64-bit address, but `{ptr}` is {pointer.dtype}")
    node = pointer.node if pointer.dtype is HANDLE else ir.bitcast(HANDLE.type, pointer.node)
    trace.declare(lambda: ir.alloc(tensor.loc, tensor.node, node))
    return tensor


def make_tensor_from_addr(
    addr: Any, shape: Any, dtype: Any = "float32", strides: Any = None, storage_scope: str = "global"
) -> buffers.Buffer:
    """As T.make_tensor."""
    return Tensor(shape, dtype, addr, strides, storage_scope)


def match_buffer(
    param: Any,
    shape: Any,
    dtype: Any = "float32",
    data: Any = None,
    strides: Any = None,
    elem_offset: Any = None,
    scope: str = "global",
    align: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "default",
    axis_separators: Any = None,
) -> buffers.Buffer:
    """Declares a T.handle parameter's shape, which each call then checks."""
    _require_plain(elem_offset, buffer_type, axis_separators)
    if not isinstance(param, TensorParameter) or data is not None:
        raise UnsupportedError(f"T.match_buffer takes a T.handle parameter, not `{param}`", "use a slice or T.view")
    return param.declare(buffers.Buffer(shape, dtype, strides=strides or None))


def _view(source: buffers.Buffer, shape: Any, dtype: Any, strides: Any) -> buffers.Buffer:
    return buffers.Buffer(shape, dtype, source.space, strides, base=source, name=f"{source.name}_view")


def view(src: buffers.Buffer, shape: Any = None, dtype: Any = None, strides: Any = None) -> buffers.Buffer:
    """The same storage with another shape or dtype, in the same row-major order."""
    if not isinstance(src, buffers.Buffer):
        raise KernelTypeError(f"only a whole buffer can be viewed or reshaped, not `{src}`")
    extents = src.shape if shape is None else as_shape(shape)
    element = src.dtype if dtype is None else storage_dtype(dtype)
    old_bits, new_bits = src.dtype.bits * src.dtype.lanes, element.bits * element.lanes
    unit = math.gcd(old_bits, new_bits)
    difference = math.prod(extents) * (new_bits // unit) - src.size * (old_bits // unit)
    if provably(difference != 0):
        raise _ViewError(
            f"a view must preserve the logical bit count, but `{src}` is {src.dtype} of shape {show_shape(src.shape)} "
            f"and the view {element} of shape {show_shape(extents)}"
        )
    if not provably(difference == 0) and not state.current().require(difference == 0):
        raise _ViewError(f"the shape {show_shape(extents)} cannot be shown to hold just the bits of `{src}`")
    if strides is None and not _is_contiguous(src):
        raise KernelValueError(f"`{src}` is not contiguous, so a view of it needs explicit strides")
    return _view(src, extents, element, strides)


class _ViewError(KernelValueError, AssertionError):
    """T.view promises the one built-in type, and T.reshape the other."""


def _is_contiguous(buffer: buffers.Buffer) -> bool:
    dense = buffers.Buffer(buffer.shape, buffer.dtype).strides
    axes = zip(buffer.shape, buffer.strides, dense, strict=True)
    return all(provably(extent == 1) or provably(stride == expected) for extent, stride, expected in axes)


def reshape(src: buffers.Buffer, shape: Any) -> buffers.Buffer:
    """The same elements in another shape."""
    return view(src, shape)


def index_to_coordinates(index: Any, shape: Any) -> list[Any]:
    """The coordinates of a row-major position."""
    first, *others = unflatten(index, list(shape))
    return [first % shape[0], *others]
