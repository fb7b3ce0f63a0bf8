"""Functions of floats. Each keeps its argument's dtype, and takes an integer as float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.errors import KernelTypeError, KernelValueError
from tilewright.language._arithmetic import binary, in_dtype, unary
from tilewright.language._rounding import copysign as with_sign
from tilewright.language._rounding import stepped
from tilewright.tracing.dtypes import FLOAT32, FLOAT64
from tilewright.tracing.expressions import Expr, apply, as_expr, call, convert, select
from tilewright.tracing.state import once

_EXACT = "exp exp2 exp10 log log2 log10 log1p sqrt rsqrt erf fast_rcp".split() + [
    f"{inverse}{name}{hyperbolic}"
    for inverse in ("", "a")
    for name in ("sin", "cos", "tan")
    for hyperbolic in ("", "h")
]
_APPROXIMATE = "exp exp10 log log2 log10 sin cos tan".split()


def _named(name: str, function: Callable[..., Expr]) -> Callable[..., Expr]:
    function.__name__ = function.__qualname__ = name
    return function


def _of_pair(operation: Callable[[Any, Any], Expr]) -> Callable[..., Expr]:
    def function(x1: Any, x2: Any, dtype: Any = None) -> Expr:
        return in_dtype(operation, dtype, x1, x2)

    return function


def _as_float(x: Any) -> Expr:
    return as_expr(x) if as_expr(x).dtype.is_float else convert(x, FLOAT32.with_lanes(as_expr(x).dtype.lanes))


def _rounding(name: str) -> Callable[..., Expr]:
    return _named(name, unary(lambda x: apply(name, x) if as_expr(x).dtype.is_float else as_expr(x)))


floor, ceil, trunc, nearbyint = map(_rounding, ("floor", "ceil", "trunc", "nearbyint"))
_ROUNDING_MODES = {"ties-to-even": nearbyint, "ties-away-from-zero": _rounding("round")}


def round(x: Any, rounding_mode: str = "ties-to-even", dtype: Any = None) -> Expr:
    if rounding_mode not in _ROUNDING_MODES:
        raise KernelValueError(f"{rounding_mode!r} is no rounding mode", f"use {' or '.join(_ROUNDING_MODES)}")
    return _ROUNDING_MODES[rounding_mode](x, dtype)


def _sigmoid(x: Any) -> Expr:
    return 1 / (1 + apply("exp", -_as_float(x)))


def _ldexp(x: Any, exponent: Any) -> Expr:
    value, power = _as_float(x), as_expr(exponent)
    # Beyond these, every float64 overflows or vanishes anyway.
    steps = call("max", call("min", convert(power, FLOAT32.with_lanes(power.dtype.lanes)), 4096), -4096)
    return convert(apply("ldexp", value, steps), value.dtype)


def _nextafter(start: Any, goal: Any) -> Expr:
    start, goal = (once(value) if isinstance(value, Expr) else value for value in (start, goal))
    # A Python number only shows the way, so it does not widen the result.
    kinds = [_as_float(value) for value in (start, goal) if isinstance(value, Expr)] or [_as_float(start)]
    kind = call("max", kinds[0], kinds[-1]).dtype
    if kind.lanes > 1 or kind == "float8_e8m0fnu":
        raise KernelTypeError(f"T.nextafter is not supported for {kind}")
    x, y = convert(start, kind), convert(goal, kind)
    least = convert(apply("copysign", stepped(convert(0, kind), True), y), kind)
    neighbour = select(x == 0, least, stepped(x, (x < y) == (x > 0)))
    return select(call("or", x < y, y < x), neighbour, select(x == x, y, x))


def isnan(x: Any) -> Expr:
    value = once(x)
    return call("!=", value, value)


def _magnitude(x: Any) -> Expr:
    value = as_expr(x)
    return abs(value if value.dtype is FLOAT64 else convert(value, FLOAT32.with_lanes(value.dtype.lanes)))


def isinf(x: Any) -> Expr:
    return call("==", _magnitude(x), math.inf)


def isfinite(x: Any) -> Expr:
    return call("<", _magnitude(x), math.inf)


def _rounded(name: str, values: tuple[Any, ...], mode: str) -> Expr:
    """One correctly rounded operation, which is never fused or approximated."""
    if mode not in ("rn", "rz", "ru", "rd"):
        raise KernelValueError(f"Invalid rounding mode {mode!r}", "use rn, rz, ru or rd")
    if mode == "rn":
        return call("fma", *values) if name == "fma" else apply(f"{name}_rn", *values)
    kind = call("+", values[0], values[-1]).dtype
    if kind not in (FLOAT32, FLOAT64):
        raise KernelTypeError(f"rounding_mode={mode!r} needs float32 or float64, not {kind}")
    return apply(f"{name}_{mode}", *(convert(value, kind) for value in values))


def ieee_add(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    return _rounded("add", (x, y), rounding_mode)


def ieee_sub(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    return _rounded("add", (x, -y), rounding_mode)


def ieee_mul(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    return _rounded("mul", (x, y), rounding_mode)


def ieee_fdiv(x: Any, y: Any, rounding_mode: str = "rn") -> Expr:
    return _rounded("div", (x, y), rounding_mode)


def ieee_fmaf(x: Any, y: Any, z: Any, rounding_mode: str = "rn") -> Expr:
    return _rounded("fma", (x, y, z), rounding_mode)


def ieee_frcp(x: Any, rounding_mode: str = "rn") -> Expr:
    return _rounded("div", (1, x), rounding_mode)


def ieee_fsqrt(x: Any, rounding_mode: str = "rn") -> Expr:
    return _rounded("sqrt", (x,), rounding_mode)


def ieee_frsqrt(x: Any) -> Expr:
    if as_expr(x).dtype.scalar == FLOAT64:
        raise KernelTypeError(
            "T.ieee_frsqrt is not supported for float64, in which no GPU rounds it correctly",
            "use T.rsqrt, or convert the operand to float32",
        )
    return apply("rsqrt_rn", x)


def fmul(x: Any, y: Any) -> Expr:
    """A product that is rounded even if it is then added to something."""
    return ieee_mul(x, y)


_FUNCTIONS = {
    **{name: unary(partial(apply, name)) for name in _EXACT},
    **{f"__{name}": unary(partial(apply, f"fast_{name}")) for name in _APPROXIMATE},
    **{name: _of_pair(partial(apply, name)) for name in ("atan2", "hypot")},
    "copysign": _of_pair(with_sign),
    "fmod": binary(partial(apply, "fmod")),
    "ldexp": _of_pair(_ldexp),
    "nextafter": _of_pair(_nextafter),
    "sigmoid": unary(_sigmoid),
}
_GENERATED = {name: _named(name, function) for name, function in _FUNCTIONS.items()}
globals().update(_GENERATED)

__all__ = [
    *_GENERATED,
    "ceil",
    "floor",
    "fmul",
    "ieee_add",
    "ieee_fdiv",
    "ieee_fmaf",
    "ieee_frcp",
    "ieee_frsqrt",
    "ieee_fsqrt",
    "ieee_mul",
    "ieee_sub",
    "isfinite",
    "isinf",
    "isnan",
    "nearbyint",
    "round",
    "trunc",
]
