"""Scalar arithmetic, logic and conversions, under their names in `T`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelTypeError, KernelValueError, UnsupportedError
from tilewright.language._rounding import MODES, rounded
from tilewright.tracing.dtypes import BOOL
from tilewright.tracing.expressions import (
    Expr,
    FloatImm,
    IntImm,
    Literal,
    StaticInt,
    apply,
    as_condition,
    as_dtype,
    as_expr,
    bitwise,
    call,
    combine,
    convert,
    exact,
    is_scalar,
    power,
    require_int,
    select,
    static_int,
    wrap,
)
from tilewright.tracing.state import once

__all__ = [
    "And",
    "Broadcast",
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
    "clamp_symmetric",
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


def in_dtype(function: Callable[..., Expr], dtype: Any, *values: Any) -> Expr:
    """The result of `function` as the `dtype=` that its caller gave. If that is the wider, it is also computed so."""
    result = function(*values)
    if not dtype or as_dtype(dtype) == result.dtype:
        return result
    kind = as_dtype(dtype)
    is_wider = kind.is_float == result.dtype.is_float and kind.bits > result.dtype.bits
    return convert(function(*(convert(value, kind) for value in values)) if is_wider else result, kind)


def unary(operation: Callable[[Any], Expr]) -> Callable[..., Expr]:
    def function(x: Any, dtype: Any = None) -> Expr:
        return in_dtype(operation, dtype, x)

    return function


def binary(operation: Callable[[Any, Any], Expr]) -> Callable[..., Expr]:
    def function(x: Any, y: Any, dtype: Any = None) -> Expr:
        return in_dtype(operation, dtype, x, y)

    return function


def _division(operation: Callable[[Any, Any], Expr]) -> Callable[..., Expr]:
    def function(a: Any, b: Any, dtype: Any = None) -> Expr:
        return in_dtype(operation, dtype, a, b)

    return function


def _folding(op: str) -> Callable[..., Expr]:
    def function(a: Any, b: Any, *more: Any, dtype: Any = None) -> Expr:
        return in_dtype(lambda *values: reduce(partial(call, op), values), dtype, a, b, *more)

    function.__qualname__ = op
    return function


def _remainder(a: Any, b: Any) -> Expr:
    return apply("fmod", a, b) if as_expr(a).dtype.is_float or as_expr(b).dtype.is_float else call("trunc_mod", a, b)


floordiv, floormod, truncdiv = (_division(partial(call, op)) for op in ("//", "%", "trunc_div"))
truncmod = _division(_remainder)
bitwise_and, bitwise_or, bitwise_xor, shift_left, shift_right = (
    binary(partial(bitwise, op)) for op in ("&", "|", "^", "<<", ">>")
)
add2, sub2, mul2, min2, max2 = (binary(partial(call, op)) for op in ("+", "-", "*", "min", "max"))
abs = fabs = abs2 = unary(partial(call, "abs"))
popcount = unary(lambda x: call("popcount", exact(as_expr(x))))
min = Min = _folding("min")
max = Max = _folding("max")


def fma(x: Any, y: Any, z: Any, dtype: Any = None) -> Expr:
    """x * y + z, rounded once."""
    return in_dtype(partial(call, "fma"), dtype, x, y, z)


fma2 = fma


def bitwise_not(x: Any) -> Expr:
    return ~as_expr(x)


def clz(x: Any) -> Expr:
    """The number of zero bits above the highest one."""
    return convert(call("leading_zeros", exact(as_expr(x))), "int32")


def pow(x: Any, y: Any, dtype: Any = None) -> Expr:
    """A constant exponent that is a natural number multiplies repeatedly."""
    return in_dtype(lambda base: power(base, y), dtype, x)


def And(a: Any, b: Any) -> Expr:
    return call("and", as_condition(a), as_condition(b))


def Or(a: Any, b: Any) -> Expr:
    return call("or", as_condition(a), as_condition(b))


def Not(a: Any) -> Expr:
    return call("not", as_condition(a))


def likely(cond: Any) -> Any:
    return cond


def if_then_else(cond: Any, t: Any, f: Any, dtype: Any = None) -> Expr:
    """`t` or `f`, promoted to one dtype. Only the chosen one is evaluated."""
    return in_dtype(partial(select, cond), dtype, t, f)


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
    values = [as_expr(value) for value in (dst, min_val, max_val)]
    if all(not x.dtype.is_float or (isinstance(x, Literal) and not math.isnan(x)) for x in values):
        return call("min", call("max", dst, min_val), max_val)

    def build(nodes: list[ir.Expr]) -> ir.Expr:
        kind = as_dtype(ir.call("min", [ir.call("max", nodes[:2]), nodes[2]]).type_name)
        x, low, high = (ir.cast(kind.type, node) for node in nodes)
        return ir.math("minimum", [ir.math("maximum", [x, low]), high])

    return combine(build, (dst, min_val, max_val))


def clamp_symmetric(x: Any, limit: Any) -> Expr:
    """`x` with its magnitude cut to `limit`, which is positive; NaN if either is."""
    value = once(x)
    kind = value.dtype
    if kind.scalar not in ("float16", "bfloat16", "float32"):
        raise KernelTypeError("T.clamp_symmetric requires float16, bfloat16, or float32 operands")
    if isinstance(limit, Expr) and limit.dtype.scalar != kind.scalar:
        raise KernelTypeError("T.clamp_symmetric requires matching operand dtypes", "convert the limit with T.cast")
    return apply("copysign", apply("minimum", call("abs", value), convert(limit, kind)), value)


def cast(value: Any, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None) -> Expr:
    """Converts: to an integer by truncating, to a float by rounding to nearest, saturating at 8 bits or fewer.

    `round` is "rn" (to nearest even), "rz" (towards zero), "rp" (upwards) or "rm" (downwards).
    """
    target, mode = as_dtype(dtype), round or ""
    if mode not in ("", "rs", *MODES):
        raise KernelValueError(f"Invalid round {mode!r}", f"use one of {', '.join(MODES)}")
    if not isinstance(sat, bool):
        raise KernelValueError(f"Invalid sat {sat!r}", "use True or False")
    if (mode == "rs") != (rbits is not None):
        raise KernelValueError(
            "rbits is required when round='rs'" if rbits is None else "rbits is only valid with round='rs'"
        )
    if mode == "rs":
        raise UnsupportedError(
            "T.cast with round='rs' and rbits is not supported", "leave them out, to round to nearest"
        )
    if not sat and target.is_float and target.bits <= 8:
        raise UnsupportedError(f"T.cast to {target} always saturates", "leave out sat=False")
    return rounded(value, target, mode, sat) if mode else convert(value, target)


def Cast(dtype: Any, value: Any, annotations: Mapping[str, Any] | None = None) -> Expr:
    """`annotations` holds T.cast's further arguments."""
    options = {
        key: given if key == "rbits" else getattr(given, "value", given) for key, given in (annotations or {}).items()
    }
    if "sat" in options:
        options["sat"] = bool(options["sat"])
    return cast(value, dtype, **options)


def Broadcast(value: Any, lanes: int) -> Expr:
    """A vector with `value` in every lane."""
    return convert(once(value), as_expr(value).dtype.with_lanes(require_int(lanes, "a vector's number of lanes")))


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
        return 0.0 if kind.scalar == "float8_e8m0fnu" else -largest, largest  # It has no sign, and 0 becomes its least.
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
    """The least finite value."""
    return convert(_limits(dtype)[0], dtype)
