"""Functions of floats. Each keeps its argument's dtype, and takes an integer as float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilewright._core import ir
from tilewright.errors import KernelTypeError, KernelValueError
from tilewright.language._arithmetic import restated
from tilewright.tracing.dtypes import FLOAT32, FLOAT64
from tilewright.tracing.expressions import Expr, as_expr, call, convert, operands, wrap
from tilewright.tracing.state import once

_EXACT = "exp exp2 exp10 log log2 log10 log1p sqrt rsqrt erf fmod copysign atan2 hypot".split() + [
    f"{inverse}{name}{hyperbolic}"
    for inverse in ("", "a")
    for name in ("sin", "cos", "tan")
    for hyperbolic in ("", "h")
]
_APPROXIMATE = "exp exp10 log log2 log10 sin cos tan".split()


def apply(name: str, *values: Any) -> Expr:
    return wrap(ir.math(name, operands(values)))


def _function(name: str) -> Callable[..., Expr]:
    def function(*values: Any, dtype: Any = None) -> Expr:
        return restated(apply(name, *values), dtype)

    function.__name__ = function.__qualname__ = name
    return function


def _rounding(name: str) -> Callable[..., Expr]:
    def function(x: Any, dtype: Any = None) -> Expr:
        return restated(apply(name, x) if as_expr(x).dtype.is_float else as_expr(x), dtype)

    function.__name__ = function.__qualname__ = name
    return function


floor, ceil, trunc, nearbyint = map(_rounding, ("floor", "ceil", "trunc", "nearbyint"))
_ROUNDING_MODES = {"ties-to-even": nearbyint, "ties-away-from-zero": _rounding("round")}


def round(x: Any, rounding_mode: str = "ties-to-even", dtype: Any = None) -> Expr:
    if rounding_mode not in _ROUNDING_MODES:
        raise KernelValueError(f"{rounding_mode!r} is no rounding mode", f"use {' or '.join(_ROUNDING_MODES)}")
    return restated(_ROUNDING_MODES[rounding_mode](x), dtype)


def sigmoid(x: Any, dtype: Any = None) -> Expr:
    value = as_expr(x) if as_expr(x).dtype.is_float else convert(x, FLOAT32)
    one = convert(1, value.dtype)
    return restated(one / (one + apply("exp", -value)), dtype)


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
    return _rounded("div", (convert(1, as_expr(x).dtype), x), rounding_mode)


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


_GENERATED = {
    **{name: _function(name) for name in (*_EXACT, "fast_rcp")},
    **{f"__{name}": _function(f"fast_{name}") for name in _APPROXIMATE},
}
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
    "sigmoid",
    "trunc",
]
