"""Conversions that round in a stated direction, and steps from one float to the next."""

from __future__ import annotations

from typing import Any

from tilewright._core import ir
from tilewright.errors import UnsupportedError
from tilewright.tracing.dtypes import FLOAT32, FLOAT64, dtype
from tilewright.tracing.expressions import Expr, apply, as_expr, call, convert, exact, select, wrap
from tilewright.tracing.state import once

#: PTX's name of each mode, and the function that rounds so to a whole number.
MODES = {"rn": "nearbyint", "rz": "trunc", "rp": "ceil", "rm": "floor"}
_TF32_UNIT = 1 << 13  # Its last place, among float32's bits.


def _bits(value: Expr) -> Expr:
    return wrap(ir.bitcast(dtype(f"uint{value.dtype.bits}").type, value.node))


def _from_bits(bits: Expr, kind: dtype) -> Expr:
    return wrap(ir.bitcast(kind.type, convert(bits, f"uint{kind.bits}").node))


def stepped(value: Expr, outwards: Any) -> Expr:
    """The neighbour of a float that lies away from zero, or else towards it."""
    bits, unit = _bits(value), _TF32_UNIT if value.dtype == "tfloat32" else 1
    return _from_bits(select(outwards, bits + unit, bits - unit), value.dtype)


def _nearest_tfloat32(value: Expr, saturates: bool) -> Expr:
    """With ties to even, where a plain conversion has them away from zero."""
    kind, single = dtype("tfloat32"), convert(value, FLOAT32)
    if saturates:
        largest = ir.largest_finite(kind.type)
        single = apply("minimum", apply("maximum", single, -largest), largest)
    bits = _bits(single)
    even = (bits + (_TF32_UNIT // 2 - 1) + bits // _TF32_UNIT % 2) & -_TF32_UNIT
    return _from_bits(select(call("==", single, single), even, bits), kind)


def rounded(value: Any, target: dtype, mode: str, saturates: bool) -> Expr:
    source = once(value)
    if target.lanes > 1:
        lanes = [wrap(ir.lane(exact(source).node, lane % source.dtype.lanes)) for lane in range(target.lanes)]
        return target(*(rounded(lane, target.with_lanes(1), mode, saturates) for lane in lanes))
    if not target.is_float:
        return convert(apply(MODES[mode], source) if source.dtype.is_float and target.is_integer else source, target)
    if mode == "rn":
        return _nearest_tfloat32(source, saturates) if target == "tfloat32" else convert(source, target)
    if target == "float8_e8m0fnu" or (source.dtype.is_integer and source.dtype.bits == 64):
        raise UnsupportedError(f"T.cast from {source.dtype} to {target} cannot take round={mode!r}", "leave it out")
    # Where the nearest lies on the wrong side, its neighbour is the answer.
    common = FLOAT32 if source.dtype.is_float and source.dtype.bits <= 32 and not source.digits else FLOAT64
    true, nearest = convert(source, common), convert(source, target)
    outwards = False if mode == "rz" else call("<", 0, true) if mode == "rp" else call("<", true, 0)
    near, far = abs(convert(nearest, common)), abs(true)
    is_stuck = call("==", near, ir.largest_finite(target.type)) if target.bits <= 8 else False
    falls_short = call("and", near < far, call("not", is_stuck))
    return select(select(outwards, falls_short, far < near), stepped(nearest, outwards), nearest)


def copysign(magnitude: Any, sign: Any) -> Expr:
    """A float keeps its dtype. The sign is moved as a bit, since a conversion could lose that of a NaN."""
    x, y = as_expr(magnitude), as_expr(sign)
    kind = x.dtype
    if not kind.is_float or x.digits or kind.lanes * y.dtype.lanes > 1 or "float8_e8m0fnu" in (kind, y.dtype):
        return apply("copysign", magnitude, sign)
    if y.dtype != kind:
        is_negative = _bits(y) >> (y.dtype.bits - 1) if y.dtype.is_float else call("<", y, 0)
        y = _from_bits(convert(is_negative, f"uint{kind.bits}") << (kind.bits - 1), kind)
    return apply("copysign", x, y)
