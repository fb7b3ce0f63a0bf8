"""Device values: Python operators over the IR's expressions, whose constructors promote, check and fold."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from tilewright._core import ir
from tilewright.errors import KernelError, KernelTypeError, KernelValueError
from tilewright.tracing.dtypes import BOOL, FLOAT32, FLOAT64, HANDLE, INT32, INT64, UINT64, dtype

if TYPE_CHECKING:
    from tilewright.tracing.buffers import Element


as_dtype = dtype  # For functions that have a parameter of that name.


def _operator(op: str, swapped: bool = False) -> Callable[[Expr, Any], Any]:
    is_bitwise = op in ("&", "|", "^", "<<", ">>")

    def method(self: Expr, other: Any) -> Any:
        if not is_scalar(other):
            return NotImplemented
        apply = bitwise if is_bitwise else call
        result = apply(op, other, self) if swapped else apply(op, self, other)
        is_folded = type(result) is IntImm and (type(self) is not IntImm or type(other) is Folded)
        return Folded(result.node) if is_folded else result

    return method


class Expr:
    """A value that the device computes."""

    __slots__ = ("node",)
    __array_ufunc__ = None  # Makes NumPy scalars defer to our operators.
    node: ir.Expr

    def __init__(self, node: ir.Expr) -> None:
        self.node = node

    @property
    def dtype(self) -> dtype:
        return dtype(self.node.type_name)

    def astype(self, dtype: Any) -> Expr:
        return convert(self, dtype)

    def same_as(self, other: object) -> bool:
        return isinstance(other, Expr) and self.node.is_same(other.node)

    def __repr__(self) -> str:
        return str(self.node)

    def __hash__(self) -> int:
        if self.dtype is not HANDLE and not _is_identity_meant(self):
            raise KernelTypeError(
                f"`{self}` is known only on the device, so Python cannot look it up in a set or a dict",
                "compare it with each key, in a kernel or a T.macro",
            )
        return hash(self.node.hash)

    def __bool__(self) -> bool:
        raise KernelValueError(
            f"`{self}` is known only on the device, so Python cannot test it",
            "use T.min, T.max, T.And, T.Or or T.if_then_else, or make the function that tests it a T.macro",
        )

    def __index__(self) -> int:
        raise KernelTypeError(
            f"`{self}` is known only on the device, and a Python int is needed here",
            "a loop over range(...) runs on the device too; loop over a list or tuple to get Python values",
        )

    def __float__(self) -> float:
        raise KernelTypeError(
            f"`{self}` is known only on the device, and a Python float is needed here",
            "use T.exp, T.sqrt and their like instead of `math`'s, and T.float32(x) instead of float(x)",
        )

    def __iter__(self) -> Any:
        raise KernelTypeError(f"the device value `{self}` is not iterable", "to count up to it, use range(...)")

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", True)
    __lt__, __gt__ = _operator("<"), _operator("<", True)
    __le__, __ge__ = _operator("<="), _operator("<=", True)

    def __eq__(self, other: Any) -> Any:
        return self._compare("==", other)

    def __ne__(self, other: Any) -> Any:
        return self._compare("!=", other)

    def _compare(self, op: str, other: Any) -> Any:
        if not is_scalar(other):
            return NotImplemented
        result = call(op, self, other)
        return result if isinstance(result, Literal) else Equality(result.node, op, self, other)

    def equal(self, other: Any) -> Expr:
        return call("==", self, other)

    def __truediv__(self, other: Any) -> Any:
        return divide(self, other) if is_scalar(other) else NotImplemented

    def __rtruediv__(self, other: Any) -> Any:
        return divide(other, self) if is_scalar(other) else NotImplemented

    def __pow__(self, other: Any) -> Expr:
        return power(self, other)

    def __rpow__(self, other: Any) -> Expr:
        return power(other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return call("abs", self)

    def __invert__(self) -> Expr:
        return call("not" if self.dtype is BOOL else "bit_not", self)


def _is_identity_meant(*values: Any) -> bool:
    """May the code that called `__hash__` or `__bool__` tell `values` apart by identity? The language's own functions
    mean just that. An author means their values, unless they are symbols or no program is being traced."""
    from tilewright.tracing import state

    trace, module = state.active(), sys._getframe(2).f_globals.get("__name__", "")
    is_ours = module.startswith("tilewright.") and module != "tilewright.tracing.operators"
    return trace is None or not trace.frames or is_ours or all(trace.is_symbolic(as_expr(value)) for value in values)


class Equality(Expr):
    """`a == b` or `a != b`. Of symbols, plain Python sees it as a test of identity, which keeps them usable as keys."""

    __slots__ = ("_op", "_sides")

    def __init__(self, node: ir.Expr, op: str, a: Expr, b: Any) -> None:
        self.node = node
        self._op, self._sides = op, (a, b)

    def __bool__(self) -> bool:
        a, b = self._sides
        is_same = a.same_as(b)
        if not (is_same or _is_identity_meant(a, b)):
            return super().__bool__()
        return is_same == (self._op == "==")


class Unwrapped(Expr):
    """An 8- or 16-bit integer shifted left. As in C, it keeps its high bits until it is named or reinterpreted."""

    __slots__ = ("_dtype",)

    def __init__(self, wide: ir.Expr, narrow: dtype) -> None:
        self.node = wide
        self._dtype = narrow

    @property
    def dtype(self) -> dtype:
        return self._dtype


class Literal(Expr):
    """A typed constant. It is static: Python can test it and use it as a number."""

    __slots__ = ()

    def __init__(self, dtype: Any, value: Any = None) -> None:
        self.node = dtype if value is None else convert(value, dtype).node

    @property
    def value(self) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(bool(self) if self.dtype is BOOL else self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)


class IntImm(Literal):
    __slots__ = ()

    @property
    def value(self) -> int:
        return self.node.integer % 2**64 if self.dtype is UINT64 else self.node.integer


class Folded(IntImm):
    """What is left of a device value, as of `block % 1`. As an index it never counts from the end."""

    __slots__ = ()


class FloatImm(Literal):
    __slots__ = ()

    @property
    def value(self) -> float:
        return self.node.real


class Var(Expr):
    """A symbol, a scalar parameter, an index or a snapshot."""

    __slots__ = ("element",)

    def __init__(self, name: str | ir.Expr, dtype: Any = INT32) -> None:
        self.node = ir.make_var(name, as_dtype(dtype).type) if isinstance(name, str) else name
        self.element: Element | None = None  #: What a snapshot was read from: a start point, to a tile operation.

    @property
    def name(self) -> str:
        return self.node.text


class StaticInt(int):
    """A constant extent: a Python int that also answers as a constant expression does."""

    dtype = INT32

    @property
    def value(self) -> int:
        return int(self)

    def astype(self, dtype: Any) -> Expr:
        return convert(self, dtype)


_WRAPPERS: dict[str, type[Expr]] = {"int": IntImm, "float": FloatImm, "var": Var}


def wrap(node: ir.Expr) -> Expr:
    return _WRAPPERS.get(node.op, Expr)(node)


def is_scalar(value: object) -> bool:
    return isinstance(value, (Expr, int, float, numbers.Real))


def is_device_value(value: object) -> bool:
    return isinstance(value, Expr) and not isinstance(value, Literal)


def node_of(value: Any) -> ir.Expr:
    """A Python int is int32 if it fits, and a Python float is float32."""
    if isinstance(value, Expr):
        return value.node
    if isinstance(value, bool):
        return ir.make_bool(value)
    if isinstance(value, (int, numbers.Integral)):
        number = int(value)
        return _integer(number, INT32 if -(2**31) <= number < 2**31 else INT64 if number < 2**63 else UINT64)
    if isinstance(value, (float, numbers.Real)):
        return ir.make_float(float(value), FLOAT32.type)
    _refuse_as_scalar(value)


def _refuse_as_scalar(value: object) -> NoReturn:
    if hasattr(value, "region"):
        raise KernelTypeError(
            f"`{value}` is a whole tile, and a single value is needed here",
            "index its elements in a T.Parallel loop, or use a tile operation such as T.copy or T.fill",
        )
    raise KernelTypeError(f"expected a number or a device value, but got {type(value).__name__} `{value}`")


def _integer(value: int, kind: dtype) -> ir.Expr:
    if not -(2**63) <= value < 2**64:
        raise KernelValueError(f"{value} does not fit in 64 bits")
    return ir.make_int(value - 2**64 if value >= 2**63 else value, kind.type)


def as_expr(value: Any) -> Expr:
    return value if isinstance(value, Expr) else wrap(node_of(value))


def operands(values: Sequence[Any]) -> list[ir.Expr]:
    """The nodes of values that are about to be combined. Beside a float64, a Python float keeps all its digits."""
    if float in map(type, values) and any(isinstance(v, Expr) and v.dtype is FLOAT64 for v in values):
        return [ir.make_float(v, FLOAT64.type) if type(v) is float else node_of(v) for v in values]
    return [node_of(v) for v in values]


def call(op: str, *values: Any) -> Expr:
    """The operation that the IR's text form calls `op`."""
    return wrap(ir.call(op, operands(values)))


def bitwise(op: str, a: Any, b: Any) -> Expr:
    """`&`, `|`, `^` or a shift. Here alone, a Python int takes the other operand's dtype, if it fits."""
    typed = [_like(a, b), _like(b, a)]
    if Unwrapped in (type(a), type(b)) or (op == "<<" and int in (type(a), type(b))):
        narrow = call(op, *(exact(as_expr(value)) for value in typed))
        if narrow.dtype.bits < 32 and narrow.dtype.lanes == 1 and not isinstance(narrow, Literal):
            return Unwrapped(call(op, *(convert(value, INT32) for value in typed)).node, narrow.dtype)
    return call(op, *typed)


def _like(value: Any, other: Any) -> Any:
    if not (isinstance(value, int) and isinstance(other, Expr) and other.dtype.is_integer):
        return value
    kind = other.dtype
    fits = -(2 ** (kind.bits - 1)) <= value < 2 ** (kind.bits - (not kind.is_unsigned))
    return convert(value, kind) if fits else value


def exact(value: Expr) -> Expr:
    """`value` with just the bits of its dtype."""
    return convert(value, value.dtype) if isinstance(value, Unwrapped) else value


def convert(value: Any, to: Any) -> Expr:
    target = dtype(to)
    if isinstance(value, str) and target.is_float:  # "inf", "-inf" and "nan".
        value = float(value)
    node = ir.make_float(value, FLOAT64.type) if isinstance(value, float) and target.bits == 64 else node_of(value)
    return wrap(ir.cast(target.type, node))


def as_condition(value: Any) -> Expr:
    value = as_expr(value)
    return value if value.dtype.scalar == "bool" else call("!=", value, convert(0, value.dtype))


def select(condition: Any, if_true: Any, if_false: Any) -> Expr:
    return wrap(ir.select(as_condition(condition).node, *operands((if_true, if_false))))


def divide(a: Any, b: Any) -> Expr:
    kinds = as_expr(a).dtype, as_expr(b).dtype
    if any(kind.is_float for kind in kinds):
        return call("/", a, b)
    if any(kind.is_unsigned for kind in kinds):
        return call("trunc_div", a, b)
    raise KernelError(
        f"`/` between the integers `{a}` and `{b}` is ambiguous",
        "use // for floor division or T.truncdiv for C's, or convert one side to a float",
    )


def power(base: Any, exponent: Any) -> Expr:
    count = static_int(exponent)
    if count is None or count < 0:
        nodes = operands((base, exponent))
        if not any(dtype(node.type_name).is_float for node in nodes):
            raise KernelTypeError(
                f"the integer power `{base} ** {exponent}` needs a constant exponent that is not negative",
                "convert the base to a float, or shift for a power of two",
            )
        return wrap(ir.math("pow", nodes))
    factor = as_expr(base)
    if count > 1 and not factor.node.is_pure:
        raise KernelError(f"`{base}` has an effect, so it cannot be repeated", "assign it to a variable first")
    result = factor if count else convert(1, factor.dtype)
    for _ in range(count - 1):
        result = result * factor
    return result


def static_int(value: Any) -> int | None:
    """The value of a Python integer or an integer constant."""
    if isinstance(value, Expr):
        return value.value if isinstance(value, IntImm) else None
    return int(value) if isinstance(value, (int, numbers.Integral)) else None


def require_int(value: Any, what: str) -> int:
    number = static_int(value)
    if number is None:
        raise KernelTypeError(f"{what} must be an integer known while tracing, but is `{value}`")
    return number


Index = int | Expr


def as_index(value: Any, what: str = "an index") -> Index:
    """An integer, as a Python one if it is constant."""
    number = static_int(value)
    if number is not None:
        return StaticInt(number)
    if isinstance(value, Expr):
        kind = value.dtype
        if kind.is_integer:
            return value
        if kind is BOOL:
            return convert(value, INT32)
    is_quotient = isinstance(value, (float, Expr))
    remedy = "use // rather than / to divide integers" if is_quotient else ""
    raise KernelTypeError(f"{what} must be an integer, but is `{value}`", remedy)


def nodes_of(values: Sequence[Any]) -> list[ir.Expr]:
    return [node_of(value) for value in values]
