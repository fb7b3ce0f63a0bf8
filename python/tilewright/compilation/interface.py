"""The shapes of a program's outputs, told from those of its inputs. Sizes may be a framework's own symbolic ints."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright._core import ir
from tilewright.tracing import Buffer, Expr, PrimFunc, Var, dtype
from tilewright.tracing.parameters import TensorParameter

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "neg": operator.neg,
    "cast": lambda value: value,
    "min": min,
    "max": max,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    "select": lambda condition, first, second: first if condition else second,
}


class Outline(NamedTuple):
    """A tensor, but for its memory."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    bits: int  #: Of an element.

    def stride(self, axis: int) -> Any:
        return self.strides[axis]


def _value(size: Any, known: dict[int, Any]) -> Any:
    """Raises KeyError for a symbol that is not known."""
    if isinstance(size, int):
        return int(size)
    node = size.node if isinstance(size, Expr) else size
    if node.op in ("int", "var"):
        return node.integer if node.op == "int" else known[node.id]
    if node.op in _OPERATIONS:
        return _OPERATIONS[node.op](*(_value(operand, known) for operand in node.args))
    symbols = node.vars()
    values = [ir.make_int(int(known[symbol.id]), dtype(symbol.type_name).type) for symbol in symbols]
    return ir.substitute(node, symbols, values).integer


def _is_linear(node: ir.Expr, symbol: ir.Expr) -> bool:
    users = [operand for operand in node.args if any(map(symbol.is_same, operand.vars()))]
    is_allowed = node.op in ("+", "-", "neg", "cast") or (node.op == "*" and len(users) == 1)
    return not users or (is_allowed and all(_is_linear(operand, symbol) for operand in users))


def _solve(node: ir.Expr, given: Any, known: dict[int, Any]) -> bool:
    """Binds the one unknown symbol of a size that is linear in it."""
    unknown = [symbol for symbol in node.vars() if symbol.id not in known]
    if len(unknown) != 1 or not _is_linear(node, unknown[0]):
        return False
    at_zero, at_one = (_value(node, {**known, unknown[0].id: trial}) for trial in (0, 1))
    if at_zero == at_one:
        return False
    known[unknown[0].id] = (given - at_zero) // (at_one - at_zero)
    return True


def _rescaled(outline: Outline, bits: int) -> Outline:
    """The same rows, counted in elements of another size."""
    if bits == outline.bits or not outline.shape:
        return outline
    last = outline.shape[-1] * outline.bits // bits
    return Outline((*outline.shape[:-1], last), (*(s * outline.bits // bits for s in outline.strides[:-1]), 1), bits)


def _bits(element: dtype) -> int:
    return element.bits * element.lanes


def _stored(declared: Outline, element: dtype) -> Outline:
    """As a framework holds an output: vectors are spread out, and 4-bit values are paired."""
    bits = max(8, element.bits)
    in_rows = (*declared.shape[-1:], *declared.strides[:-1])
    if bits == declared.bits or (declared.strides[-1:] == (1,) and all(n * declared.bits % bits == 0 for n in in_rows)):
        return _rescaled(declared, bits)
    last = sum((extent - 1) * step for extent, step in zip(declared.shape, declared.strides, strict=True))
    return Outline((((last + 1) * declared.bits + bits - 1) // bits,), (1,), bits)


@dataclasses.dataclass(frozen=True)
class Interface:
    """What a program takes and gives. It checks nothing: the launch does."""

    name: str
    inputs: dict[str, Buffer | Var]  #: A Var is a scalar, or a pointer with no shape.
    outputs: list[Buffer]

    @staticmethod
    def of(func: PrimFunc, out_idx: Sequence[int]) -> Interface:
        params = [param for position, param in enumerate(func.params) if position not in out_idx]
        inputs = {param.name: func.buffer_map.get(param, param) for param in params}
        return Interface(func.name, inputs, [func.buffer_map[func.params[position]] for position in out_idx])

    @staticmethod
    def of_declarations(
        name: str, params: Sequence[Var | TensorParameter], outputs: Sequence[TensorParameter]
    ) -> Interface:
        def declared(param: Var | TensorParameter) -> Buffer | Var:
            if isinstance(param, Var):
                return param
            return Var(param.name, param.dtype) if param.buffer is None or param.is_pointer else param.buffer

        return Interface(name, {param.name: declared(param) for param in params}, [it.storage() for it in outputs])

    def output_outlines(self, inputs: Sequence[Any]) -> list[Outline]:
        """`inputs` has an Outline in the place of each tensor."""
        known = self._symbols(inputs)
        outlines = []
        for output in self.outputs:
            try:
                shape, strides = (tuple(_value(n, known) for n in sizes) for sizes in (output.shape, output.strides))
            except KeyError:
                raise RuntimeError(
                    f"kernel {self.name} cannot tell the shape of {output.name} from these inputs: see that "
                    "each has as many dimensions as it is declared with"
                ) from None
            outlines.append(_stored(Outline(shape, strides, _bits(output.dtype)), output.dtype))
        return outlines

    def __str__(self) -> str:
        def show(declared: Buffer | Var) -> str:
            return f"{declared.dtype}{declared.shape}{declared.strides}" if isinstance(declared, Buffer) else "scalar"

        return " ".join(f"{it.name}: {show(it)}" for it in (*self.inputs.values(), *self.outputs))

    def _symbols(self, inputs: Sequence[Any]) -> dict[int, Any]:
        pairs = list(zip(self.inputs.values(), inputs, strict=True))
        known = {declared.node.id: given for declared, given in pairs if isinstance(declared, Var)}
        tensors = [(declared, given) for declared, given in pairs if isinstance(declared, Buffer)]
        sizes = [size for field in ("shape", "strides") for size in _symbolic_sizes(tensors, field)]
        while any(_solve(node, given, known) for node, given in sizes):
            pass
        for declared, given in tensors:
            if not isinstance(given, Outline):
                symbols = (var for size in declared.shape if isinstance(size, Expr) for var in size.node.vars())
                known = {symbol.id: 0 for symbol in symbols} | known
        return known


def _symbolic_sizes(tensors: Sequence[tuple[Buffer, Any]], field: str) -> Iterator[tuple[ir.Expr, Any]]:
    for declared, given in tensors:
        if isinstance(given, Outline) and len(given.shape) == len(declared.shape):
            is_packed = declared.dtype.bits < 8 or declared.dtype.lanes > 1
            actual = getattr(_rescaled(given, _bits(declared.dtype)) if is_packed else given, field)
            pairs = zip(getattr(declared, field), actual, strict=True)
            yield from ((size.node, value) for size, value in pairs if isinstance(size, Expr))
