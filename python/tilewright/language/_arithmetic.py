"""Scalar arithmetic, logic and conversions, under their names in `T`."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelTypeError, KernelValueError, KernelWarning, NotTracingError, UnsupportedError
from tilewright.tracing.dtypes import BOOL
from tilewright.tracing.expressions import (
    Expr,
    FloatImm,
    IntImm,
    Literal,
    StaticInt,
    as_condition,
    as_dtype,
    as_expr,
    bitwise,
    call,
    convert,
    exact,
    is_scalar,
    power,
    require_int,
    select,
    static_int,
    wrap,
)
from tilewright.tracing.state import current

__all__ = [
    "And",
    "Cast",
    "FloatImm",
    "IntImm",
    "Max",
    "Min",
    "Not",
    "Or",
    "Select",
    "abs",
    "abs2",
    "add2",
    "align_up",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cast",
    "cdiv",
    "ceildiv",
    "clamp",
    "clz",
    "extract_lane",
    "fabs",
    "floordiv",
    "floormod",
    "fma",
    "fma2",
    "if_then_else",
    "infinity",
    "likely",
    "max",
    "max2",
    "max_value",
    "min",
    "min2",
    "min_value",
    "mul2",
    "popcount",
    "pow",
    "reinterpret",
    "shift_left",
    "shift_right",
    "sub2",
    "truncdiv",
    "truncmod",
]


def restated(result: Expr, dtype: Any) -> Expr:
    """A function's `dtype=` only repeats what its operands decide. One that says otherwise is warned of."""
    if dtype and as_dtype(dtype) != result.dtype:
        message = f"dtype={dtype} converts nothing, and `{result}` is {result.dtype}: use T.cast on the operands"
        try:
            current().warn(message)
        except NotTracingError:
            warnings.warn(message, KernelWarning, stacklevel=3)
    return result


def _function(op: str) -> Callable[..., Expr]:
    def function(*values: Any, dtype: Any = None) -> Expr:
        return restated(call(op, *values), dtype)

    return function


def _bitwise(op: str) -> Callable[..., Expr]:
    def function(x: Any, y: Any, dtype: Any = None) -> Expr:
        return restated(bitwise(op, x, y), dtype)

    return function


def _folding(op: str) -> Callable[..., Expr]:
    def function(a: Any, b: Any, *more: Any, dtype: Any = None) -> Expr:
        return restated(functools.reduce(functools.partial(call, op), more, call(op, a, b)), dtype)

    function.__qualname__ = op
    return function


floordiv, floormod, truncdiv, truncmod = map(_function, ("//", "%", "trunc_div", "trunc_mod"))
bitwise_and, bitwise_or, bitwise_xor, shift_left, shift_right = map(_bitwise, ("&", "|", "^", "<<", ">>"))
popcount, add2, sub2, mul2 = map(_function, ("popcount", "+", "-", "*"))
abs = fabs = abs2 = _function("abs")
fma = fma2 = _function("fma")
min = Min = min2 = _folding("min")
max = Max = max2 = _folding("max")


def bitwise_not(x: Any) -> Expr:
    return ~as_expr(x)


def clz(x: Any) -> Expr:
    """The number of zero bits above the highest one."""
    return convert(call("leading_zeros", x), "int32")


def pow(x: Any, y: Any, dtype: Any = None) -> Expr:
    """A constant exponent that is a natural number multiplies repeatedly."""
    return restated(power(x, y), dtype)


def And(a: Any, b: Any) -> Expr:
    return call("and", as_condition(a), as_condition(b))


def Or(a: Any, b: Any) -> Expr:
    return call("or", as_condition(a), as_condition(b))


def Not(a: Any) -> Expr:
    return call("not", as_condition(a))


def likely(cond: Any) -> Any:
    return cond


def if_then_else(cond: Any, t: Any, f: Any) -> Expr:
    """`t` or `f`, promoted to one dtype. Only the chosen one is evaluated."""
    return select(cond, t, f)


def Select(condition: Any, true_value: Any, false_value: Any) -> Expr:
    return select(condition, true_value, false_value)


def ceildiv(lhs: Any, rhs: Any) -> Any:
    """(lhs + rhs - 1) // rhs. Of two Python ints it is one too, also outside a kernel."""
    if not isinstance(lhs, Expr) and not isinstance(rhs, Expr):
        a, b = static_int(lhs), static_int(rhs)
        if a is not None and b:
            return StaticInt((a + b - 1) // b)
    return call("//", as_expr(lhs) + (rhs - 1), rhs)


cdiv = ceildiv


def align_up(x: Any, y: Any) -> Any:
    """The least multiple of `y` that is not below `x`."""
    return ceildiv(x, y) * y


def clamp(dst: Any, min_val: Any, max_val: Any) -> Expr:
    """min(max(dst, min_val), max_val), or NaN if any of the three is."""
    plain = call("min", call("max", dst, min_val), max_val)
    values = [as_expr(value) for value in (dst, min_val, max_val)]
    if all(not x.dtype.is_float or (isinstance(x, Literal) and not math.isnan(x)) for x in values):
        return plain
    x, low, high = (convert(value, plain.dtype).node for value in (dst, min_val, max_val))
    return wrap(ir.math("minimum", [ir.math("maximum", [x, low]), high]))


def cast(value: Any, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None) -> Expr:
    """Converts: to an integer by truncating, to a float by rounding to nearest even, saturating at 8 bits or fewer."""
    target = as_dtype(dtype)
    if rbits is not None:
        raise UnsupportedError("T.cast with rbits is not supported", "leave it out, to round to nearest")
    if round not in ("", "rn", None):
        raise UnsupportedError(f"T.cast with round={round!r} is not supported", "leave it out, to round to nearest")
    if not sat and target.is_float and target.bits <= 8:
        raise UnsupportedError(f"T.cast to {target} always saturates", "leave out sat=False")
    return convert(value, target)


def Cast(dtype: Any, value: Any) -> Expr:
    return convert(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Expr:
    """The same bits as another dtype of the same width. The two arguments may come in either order."""
    if is_scalar(dtype):
        value, dtype = dtype, value
    return wrap(ir.bitcast(as_dtype(dtype).type, exact(as_expr(value)).node))


def extract_lane(vector: Expr, lane: int) -> Expr:
    return wrap(ir.lane(as_expr(vector).node, require_int(lane, "a lane's number")))


def infinity(dtype: Any) -> Expr:
    kind = as_dtype(dtype)
    if not kind.is_float or (kind.bits <= 8 and kind.scalar != "float8_e5m2"):
        raise KernelValueError(f"{kind} has no infinity", "use T.max_value or T.min_value")
    return wrap(ir.cast(kind.type, ir.make_float(math.inf, kind.with_lanes(1).type)))


def _limits(dtype: Any) -> tuple[Any, Any]:
    kind = as_dtype(dtype)
    if kind.is_float:
        largest = ir.largest_finite(kind.type)
        return -largest, largest
    if kind is BOOL:
        return False, True
    if not kind.is_integer:
        raise KernelTypeError(f"{kind} is no number type, so it has no limits")
    lowest = 0 if kind.is_unsigned else -(2 ** (kind.bits - 1))
    return lowest, lowest + 2**kind.bits - 1


def max_value(dtype: Any) -> Expr:
    """The largest finite value."""
    return convert(_limits(dtype)[1], dtype)


def min_value(dtype: Any) -> Expr:
    """The most negative finite value."""
    return convert(_limits(dtype)[0], dtype)
