"""Expressions as TVM's classes show them. Each is a device value too, so Python's operators work on it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from tilewright._core import ir
from tilewright.errors import KernelTypeError, UnsupportedError
from tilewright.language import _arithmetic
from tilewright.tracing.buffers import Buffer, Element, access_named, as_element
from tilewright.tracing.dtypes import HANDLE
from tilewright.tracing.expressions import Expr, as_dtype, call, node_of, nodes_of, require_int, wrap

_buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()


def remember(buffer: Buffer) -> Buffer:
    """Makes `buffer` itself what the nodes that mention it show."""
    _buffers[buffer.node.id] = buffer
    return buffer


def buffer_of(node: ir.Buffer) -> Buffer:
    known = _buffers.get(node.id)
    if known is not None:
        return known
    strides = views(node.strides) if node.space is ir.Space.Global else None
    base = None if node.base is None else buffer_of(node.base)
    return remember(Buffer(views(node.shape), node.type_name, node.space, strides, base, node.name).standing_for(node))


class Op:
    """What a Call calls. There is one for each name."""

    _known: ClassVar[dict[str, Op]] = {}

    def __init__(self, name: str) -> None:
        self.name = name

    @staticmethod
    def get(op_name: str) -> Op:
        name = "tirx." + op_name.removeprefix("tir.") if op_name.startswith("tir.") else op_name
        name = _FORMER_NAMES.get(name, name)
        return Op._known.setdefault(name, Op(name))

    def same_as(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"Op({self.name})"


class _Node(Expr):
    """The IR's constructors fold and normalise, so one of these may return an expression of another class."""

    __slots__ = ()
    _make: ClassVar[Callable[..., Any]]

    def __new__(cls, *operands: Any, span: Any = None, **named: Any) -> Any:
        return shown(cls._make(*operands, **named))

    def __init__(self, *operands: Any, **named: Any) -> None:
        pass


def _operand(position: int) -> Any:
    return property(lambda self: view(self.node.args[position]))


class BinaryOpExpr(_Node):
    __slots__ = ()
    a, b = _operand(0), _operand(1)


def _binary(name: str, make: Callable[[Any, Any], Any]) -> Any:
    return type(name, (BinaryOpExpr,), {"__slots__": (), "_make": staticmethod(make)})


def _calling(op: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: call(op, a, b)


def _divide(a: Any, b: Any) -> Expr:
    return call("/" if any(wrap(node_of(value)).dtype.is_float for value in (a, b)) else "trunc_div", a, b)


Add, Sub, Mul = _binary("Add", _calling("+")), _binary("Sub", _calling("-")), _binary("Mul", _calling("*"))
Div, Mod = _binary("Div", _divide), _binary("Mod", _calling("trunc_mod"))
FloorDiv, FloorMod = _binary("FloorDiv", _arithmetic.floordiv), _binary("FloorMod", _arithmetic.floormod)
Min, Max = _binary("Min", _arithmetic.Min), _binary("Max", _arithmetic.Max)
And, Or = _binary("And", _arithmetic.And), _binary("Or", _arithmetic.Or)
EQ, NE = _binary("EQ", _calling("==")), _binary("NE", _calling("!="))
LT, LE = _binary("LT", _calling("<")), _binary("LE", _calling("<="))
GT, GE = _binary("GT", lambda a, b: call("<", b, a)), _binary("GE", lambda a, b: call("<=", b, a))


class Not(_Node):
    __slots__ = ()
    _make = staticmethod(_arithmetic.Not)
    a = _operand(0)


class Cast(_Node):
    __slots__ = ()
    _make = staticmethod(_arithmetic.Cast)
    value = _operand(0)


class Select(_Node):
    """Every choice evaluates only the chosen arm, so each shows as a Call of `tirx.if_then_else`."""

    __slots__ = ()
    _make = staticmethod(_arithmetic.Select)


class StringImm(_Node):
    __slots__ = ()
    _make = staticmethod(lambda value: Expr(ir.make_string(value)))

    @property
    def value(self) -> str:
        return self.node.text

    def __eq__(self, other: object) -> bool:
        return self.value == (other.value if isinstance(other, StringImm) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.value)


class Call(Expr):
    """An operation by name. That of a tile operation, or of one of its regions, is no value: only Evaluate takes it."""

    __slots__ = ("_dtype", "_node", "annotations", "args", "op", "span")

    def __init__(
        self,
        dtype: Any,
        op: Op | str,
        args: Sequence[Any],
        annotations: Mapping[str, Any] | None = None,
        span: Any = None,
    ) -> None:
        self._dtype = as_dtype(dtype or "void")
        self.op = op if isinstance(op, Op) else Op.get(op)
        self.args = [shown(arg) for arg in args]
        self.annotations = dict(annotations or {})
        self.span = span
        self._node: ir.Expr | None = None

    @property
    def dtype(self) -> Any:
        return self._dtype

    @property
    def node(self) -> ir.Expr:  # type: ignore[override]
        if self._node is None:
            self._node = _node_of_call(self)
        return self._node

    def same_as(self, other: object) -> bool:
        return self is other

    def __eq__(self, other: Any) -> Any:
        return super().__eq__(other) if self._is_number() else self is other

    def __ne__(self, other: Any) -> Any:
        return super().__ne__(other) if self._is_number() else self is not other

    def _is_number(self) -> bool:
        return self._dtype not in (HANDLE, "void")

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"T.{self.op.name.rpartition('.')[2]}({', '.join(map(repr, self.args))})"


_CLASSES: dict[str, type[Expr]] = {
    "+": Add,
    "-": Sub,
    "*": Mul,
    "/": Div,
    "trunc_div": Div,
    "trunc_mod": Mod,
    "//": FloorDiv,
    "%": FloorMod,
    "min": Min,
    "max": Max,
    "==": EQ,
    "!=": NE,
    "<": LT,
    "<=": LE,
    "and": And,
    "or": Or,
    "not": Not,
    "cast": Cast,
    "string": StringImm,
}

#: The operations whose operands stand as TileLang's do. Any other is `tilewright.` and its name in the text form.
_NAMES = {
    "select": "tirx.if_then_else",
    "bitcast": "tirx.reinterpret",
    "abs": "tirx.fabs",
    "fma": "tirx.fma",
    "&": "tirx.bitwise_and",
    "|": "tirx.bitwise_or",
    "^": "tirx.bitwise_xor",
    "bit_not": "tirx.bitwise_not",
    "<<": "tirx.shift_left",
    ">>": "tirx.shift_right",
    "popcount": "tirx.popcount",
    "leading_zeros": "tirx.clz",
    "assume": "tirx.assume",
    "assert": "tl.device_assert_with_msg",
    "sync_grid": "tl.sync_grid",
    "sync_warp": "tl.sync_warp",
    "cp_async_commit": "tirx.ptx_commit_group",
    "cp_async_wait": "tirx.ptx_wait_group",
    "wgmma_wait": "tl.wait_wgmma",
    "fence_proxy_async": "tl.fence_proxy_async",
    "mbar_arrive": "tirx.ptx_arrive_barrier",
    "mbar_arrive_expect": "tirx.ptx_arrive_barrier_expect_tx",
    "mbar_expect": "tl.mbarrier_expect_tx",
    "mbar_wait": "tl.mbarrier_wait_parity",
    "atomic_add": "tl.atomic_add_elem_op",
    "atomic_max": "tl.atomic_max_elem_op",
    "atomic_min": "tl.atomic_min_elem_op",
    "atomic_load": "tl.atomic_load_elem_op",
    "atomic_store": "tl.atomic_store_elem_op",
}
_OPERATIONS = {name: op for op, name in _NAMES.items()}
_FORMER_NAMES = {"tl.tileop.region": "tl.region", "tl.loop_break": "tirx.break_loop"}
_OWN, _EXTERNS = "tilewright.", ("tirx.call_extern", "tirx.call_pure_extern")
_SYNC, _SYNC_OP = "tirx.tvm_storage_sync", "sync_threads"


def view(node: ir.Expr) -> Expr:
    op = node.op
    if op in ("int", "float", "var"):
        return wrap(node)
    if op in _CLASSES:
        shell = object.__new__(_CLASSES[op])
        shell.node = node
        return shell
    if op == "load":
        element = element_of(node)
        element.node = node  # It may read a vector.
        return element
    name, args = _call_parts(node)
    result = Call(node.type_name, name, args)
    result._node = node
    return result


def views(nodes: Sequence[ir.Expr]) -> list[Expr]:
    return [view(node) for node in nodes]


def shown(value: Any) -> Any:
    """`value`, which may be a number or a value that the language made, as one of TVM's classes."""
    if isinstance(value, (Call, _Node)):
        return value
    if isinstance(value, str):
        return view(ir.make_string(value))
    if isinstance(value, Element) and all(isinstance(index, Expr) for index in value.indices):
        return value
    if not isinstance(value, Expr) and hasattr(value, "region"):
        return value
    result = view(node_of(value))
    return value if type(value) is type(result) else result


def element_of(access: ir.Expr) -> Element:
    """What a load reads, or an address points at."""
    return Element(buffer_of(access.buffer), views(access.args))


def _call_parts(node: ir.Expr) -> tuple[str, list[Any]]:
    op = node.op
    if op == "address":
        return "tl.access_ptr", [element_of(node), 1, node.access]
    if op == _SYNC_OP:
        return _SYNC, ["shared"]
    args = views(node.args)
    if op == "extern":
        return _EXTERNS[node.integer], [node.text, *args]
    if op == "math":
        return f"tirx.{node.text}", args
    if op.startswith("mbar_") and node.args[0].op == "address":
        args[0] = element_of(node.args[0])
    return _NAMES.get(op, _OWN + op), args


def _node_of_call(value: Call) -> ir.Expr:
    name, args = value.op.name, value.args
    if name in ("tl.access_ptr", "tirx.address_of"):
        mask = require_int(args[2], "an access mask") if len(args) == 3 else "rw"
        return as_element(args[0], f"the operand of {name}").address(access_named(mask)).node
    if name in _EXTERNS:
        return ir.extern_call(value.dtype.type, args[0].value, nodes_of(args[1:]), name == _EXTERNS[1])
    if name == _SYNC and len(args) == 1 and args[0] in ("shared", "shared.dyn"):
        return ir.call(_SYNC_OP, [])
    if name.startswith("tl.tileop.") or name == "tl.region":
        raise KernelTypeError(f"`{value}` has no value", "a tile operation stands alone, in an Evaluate")
    op = name.removeprefix(_OWN) if name.startswith(_OWN) else _OPERATIONS.get(name)
    if op is None and name.startswith("tirx.") and ir.is_math_function(name.removeprefix("tirx.")):
        return ir.math(name.removeprefix("tirx."), nodes_of(args))
    if op is None:
        raise UnsupportedError(
            f"a Call of `{name}` cannot be made here", "call the function of `tilelang.language` that does the same"
        )
    if op.startswith("mbar_") and isinstance(args[0], Element):
        args = [args[0].address(), *args[1:]]
    nodes = nodes_of(args)
    match op:
        case "select":
            return ir.select(*nodes)
        case "bitcast":
            return ir.bitcast(value.dtype.type, *nodes)
        case "pack":
            return ir.pack(nodes)
        case "lane":
            return ir.lane(nodes[0], nodes[1].integer)
        case "atomic_add" | "atomic_max" | "atomic_min" if len(nodes) == 2:
            nodes.append(node_of(0))
    return ir.call(op, nodes)


def map_operands(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to each operand; `value` itself if that changes none."""
    if isinstance(value, Call):
        keys = [key for key, note in value.annotations.items() if isinstance(note, Expr)]
        old = [*value.args, *(value.annotations[key] for key in keys)]
    else:
        old = views(value.node.args) if isinstance(value, Expr) else []
    new = [change(operand) for operand in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if not isinstance(value, Call):
        return view(ir.with_args(value.node, nodes_of(new)))
    count = len(value.args)
    annotations = {**value.annotations, **dict(zip(keys, new[count:], strict=True))}
    return Call(value.dtype, value.op, new[:count], annotations, value.span)
