"""What the manual says scalar expressions mean, in Python's own numbers. It imports nothing of the compiler.

A `Value` holds an expression's result for each element of the inputs, with None where the language leaves it undefined.
"""

import dataclasses
import math
import operator
import types
from fractions import Fraction

import numpy as np

#: In order of promotion: bits of fraction, the least normal exponent, the largest value, and whether it saturates.
FLOATS = {
    "float8_e4m3fn": (3, -6, 448.0, True),
    "float8_e5m2": (2, -14, 57344.0, True),
    "bfloat16": (7, -126, 255 * 2.0**120, False),
    "float16": (10, -14, 65504.0, False),
    "float32": (23, -126, (2**24 - 1) * 2.0**104, False),
    "float64": (52, -1022, (2**53 - 1) * 2.0**971, False),
}
INTEGERS = {f"{sign}int{bits}": bits for bits in (8, 16, 32, 64) for sign in ("", "u")}
DTYPES = ["bool", *INTEGERS, *FLOATS]


class Refused(Exception):
    """The language has no such expression."""


def limits(dtype):
    bits = INTEGERS[dtype]
    return (0, 2**bits - 1) if dtype[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def holds(dtype, number):
    return limits(dtype)[0] <= number <= limits(dtype)[1]


def wrapped(number, dtype):
    return (number - limits(dtype)[0]) % 2 ** INTEGERS[dtype] + limits(dtype)[0]


def nearest(number, dtype):
    """Of an exact number, with ties to even."""
    fraction, least, largest, saturates = FLOATS[dtype]
    if number != number or number == 0:
        return float(number)
    size = abs(number)
    if size != math.inf:
        size = Fraction(size)
        exponent = size.numerator.bit_length() - size.denominator.bit_length()
        unit = Fraction(2) ** (max(exponent - (size < Fraction(2) ** exponent), least) - fraction)
        size = round(size / unit) * unit
    size = float(size) if size <= largest else largest if saturates else math.inf
    return size if number > 0 else -size


def is_narrow(dtype):
    return INTEGERS.get(dtype, 32) < 32 or dtype == "bool"


@dataclasses.dataclass(eq=False)
class Value:
    dtype: str
    items: list  #: Of one item, if it is a constant. A narrow integer's are whole, until it is stored, named or cast.
    double: "Value | None" = None  #: If its only floats are Python's: what it is beside a float64.
    factors: tuple = ()  #: Of a product that a sum would round together with itself.

    __array_ufunc__ = None

    def __neg__(self):
        return operate(lambda x: -x, self, counts=True)

    def __invert__(self):
        return cast(self == 0, "bool") if self.dtype == "bool" else operate(operator.invert, self, wraps=True)


def each(function, *values):
    columns = [value.items for value in values]
    count = max(map(len, columns))
    rows = zip(*(column * (count // len(column)) for column in columns), strict=True)
    return [None if None in row else function(*row) for row in rows]


def lifted(constant):
    if isinstance(constant, Value):
        return constant
    if isinstance(constant, bool | np.bool_):
        return Value("bool", [int(constant)])
    if isinstance(constant, int | np.integer):
        return Value(next(d for d in ("int32", "int64", "uint64") if holds(d, int(constant))), [int(constant)])
    double, single = Value("float64", [float(constant)]), nearest(float(constant), "float32")
    is_lost = constant != 0 and math.isfinite(constant) and (single == 0 or math.isinf(single))
    return double if is_lost else Value("float32", [single], double)


def cast(value, dtype):
    is_constant, value = not isinstance(value, Value), lifted(value)
    if value.double and (dtype == "float64" or is_constant):
        value = value.double

    def convert(x):
        if dtype in FLOATS:
            return nearest(x, dtype)
        if dtype == "bool":
            return int(x != 0)
        if value.dtype in FLOATS:
            return int(x) if math.isfinite(x) and holds(dtype, int(x)) else None
        return wrapped(x, dtype)

    if value.dtype == dtype and dtype in FLOATS:
        return Value(dtype, value.items, None, value.factors)
    return Value(dtype, each(convert, value))


def named(value):
    if value.dtype not in FLOATS:
        return cast(value, value.dtype)
    return Value(value.dtype, value.items, value.double and named(value.double))


def operands(given, signs_matter):
    """Values for constants too, and the dtype in which the language combines them."""
    dtypes = [lifted(x).dtype for x in given if not isinstance(x, int | np.integer) or isinstance(x, bool)]
    floats, values = [dtype for dtype in dtypes if dtype in FLOATS], []
    for x in given:
        if isinstance(x, int | np.integer) and not isinstance(x, bool):
            x = int(x)
            if floats and all(FLOATS[dtype][0] < 23 and nearest(x, dtype) != x for dtype in floats):
                x = cast(x, "float32")
            elif signs_matter and not floats and x < 0 and {"uint32", "uint64"} & {*dtypes}:
                if "uint64" in dtypes or signs_matter == "equality":
                    raise Refused
                x = cast(x, "int64")
            elif signs_matter and not floats and x >= 2**63:
                raise Refused
        values.append(lifted(x))
    dtypes = {value.dtype for value in values}
    if {"float8_e4m3fn", "float8_e5m2"} <= dtypes:
        raise Refused
    return values, max(dtypes, key=DTYPES.index)


def operate(function, *given, of_floats=None, compares=False, counts=False, wraps=False, signs_matter=False):
    """`of_floats` takes the Values and their dtype; by default, `function` is exact and its result is rounded."""
    values, dtype = operands(given, signs_matter)
    if dtype in FLOATS:
        if wraps:
            raise Refused

        def compute(dtype):
            alike = [cast(value, dtype) for value in values]
            if compares:
                return Value("bool", each(lambda *xs: int(function(*xs)), *alike))
            if of_floats:
                return of_floats(*alike)
            return Value(dtype, each(lambda *xs: rounded(function(*xs), dtype), *alike))

        is_weak = dtype == "float32" and all(value.double for value in values if value.dtype in FLOATS)
        if (
            compares
            and is_weak
            and any(not isinstance(x, Value) and abs(float(x)) >= 2**24 for x in given if not isinstance(x, int))
        ):
            return compute("float64")
        return dataclasses.replace(compute(dtype), double=compute("float64") if is_weak and not compares else None)
    computed = "int32" if is_narrow(dtype) else dtype
    results = each(function, *(Value(computed, each(lambda x: wrapped(x, computed), value)) for value in values))
    if compares:
        return Value("bool", [None if x is None else int(x) for x in results])
    overflows = computed[0] != "u" and not wraps
    items = [None if x is None or (overflows and not holds(computed, x)) else wrapped(x, computed) for x in results]
    return Value("int32" if counts and dtype == "bool" else dtype, items)


def rounded(number, dtype):
    return None if number is None else nearest(number, dtype)


def fused(a, b, c, dtype):
    if not all(map(math.isfinite, (a, b, c))):
        return nearest(c if math.isfinite(a) and math.isfinite(b) else a * b + c, dtype)
    total = Fraction(a) * Fraction(b) + Fraction(c)
    return nearest(total, dtype) if total != 0 else 0.0 if a != 0 and b != 0 else a * b + c


def sum_of(sign):
    def of_floats(a, b):
        if a.factors:
            return Value(a.dtype, each(lambda x, y, z: fused(x, y, sign * z, a.dtype), *a.factors, b))
        if b.factors:
            return Value(a.dtype, each(lambda x, y, z: fused(sign * x, y, z, a.dtype), *b.factors, a))
        return Value(a.dtype, each(lambda x, y: fused(x, 1.0, sign * y, a.dtype), a, b))

    return lambda a, b: operate(lambda x, y: x + sign * y, a, b, of_floats=of_floats, counts=True)


def product(a, b):
    def of_floats(a, b):
        items = each(lambda x, y: fused(x, y, -0.0, a.dtype), a, b)
        return Value(a.dtype, items, None, (a, b) if FLOATS[a.dtype][0] >= 23 else ())

    return operate(operator.mul, a, b, of_floats=of_floats, signs_matter=not is_long_constant(a, b))


def is_long_constant(*given):
    return any(isinstance(x, int | np.integer) and x >= 2**63 for x in given)


def quotient(a, b):
    if operands((a, b), False)[1] not in FLOATS:
        raise Refused

    def divide(x, y):
        with np.errstate(all="ignore"):
            return (
                Fraction(x) / Fraction(y)
                if x and y and math.isfinite(x) and math.isfinite(y)
                else float(np.float64(x) / y)
            )

    return operate(divide, a, b)


def towards_zero(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def division(function):
    def checked(a, b):
        values, dtype = operands((a, b), True)
        if dtype in FLOATS or any(x is None or x == 0 for x in values[1].items):
            raise Refused
        traps = limits("int32" if is_narrow(dtype) else dtype)[0], -1
        return operate(lambda x, y: None if (x, y) == traps else function(x, y), a, b, counts=True, signs_matter=True)

    return checked


def like(constant, other, keeps_sign):
    """In bit operations, a Python int takes the other operand's dtype if its bits fit."""
    if isinstance(constant, Value | bool | float | np.floating | np.bool_) or lifted(other).dtype not in INTEGERS:
        return constant
    dtype, number = lifted(other).dtype, int(constant)
    if not holds(dtype, number) and not holds(dtype.lstrip("u"), number):
        return constant
    return Value(dtype, [number if keeps_sign and is_narrow(dtype) else wrapped(number, dtype)])


def bitwise(function, shifts=False):
    def checked(a, b):
        keeps_sign = function not in (operator.or_, operator.xor)
        a, b = like(a, b, keeps_sign), like(b, a, keeps_sign)
        width = max(32, INTEGERS.get(operands((a, b), False)[1], 0))
        return operate(
            lambda x, y: function(x, y) if not shifts or 0 <= y < width else None, a, b, wraps=True, counts=shifts
        )

    return checked


def comparison(function):
    signs_matter = "equality" if function in (operator.eq, operator.ne) else True
    return lambda a, b: operate(function, a, b, compares=True, signs_matter=signs_matter)


for _name, _function in {
    "add": sum_of(1),
    "sub": sum_of(-1),
    "mul": product,
    "truediv": quotient,
    "floordiv": division(operator.floordiv),
    "mod": division(operator.mod),
    **{name: bitwise(getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")},
    **{name: bitwise(getattr(operator, name), shifts=True) for name in ("lshift", "rshift")},
    **{name: comparison(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
}.items():
    setattr(Value, f"__{_name}__", _function)
    setattr(Value, f"__r{_name}__", lambda a, b, function=_function: function(b, a))


def extremum(pick, keeps_nan=False):
    def function(x, y):
        if x != x or y != y:
            return math.nan if keeps_nan else x if y != y else y
        is_tie_of_zeros = x == y and math.copysign(1, x) != math.copysign(1, y)
        return None if is_tie_of_zeros else pick(x, y)

    return lambda a, b: operate(
        function, a, b, signs_matter=True, of_floats=lambda a, b: Value(a.dtype, each(function, a, b))
    )


def clamp(x, low, high):
    if operands((x, low, high), False)[1] not in FLOATS:
        return extremum(min)(extremum(max)(x, low), high)
    return operate(
        None, x, low, high, of_floats=lambda x, low, high: extremum(min, True)(extremum(max, True)(x, low), high)
    )


def if_then_else(condition, a, b):
    test = cast(condition, "bool")

    def choose(a, b):
        count = max(len(x.items) for x in (test, a, b))
        rows = zip(*(x.items * (count // len(x.items)) for x in (test, a, b)), strict=True)
        return Value(a.dtype, [None if taken is None else x if taken else y for taken, x, y in rows])

    values, dtype = operands((a, b), True)
    if dtype in FLOATS:
        return operate(None, a, b, of_floats=choose)
    return Value(dtype, choose(*(cast(value, "int32" if is_narrow(dtype) else dtype) for value in values)).items)


def of_floats(function):
    """A function whose operands must include a float."""

    def checked(*given):
        if operands(given, False)[1] not in FLOATS:
            raise Refused
        return operate(function, *given)

    return checked


def whole(function):
    return of_floats(lambda x: math.copysign(function(x), x) if math.isfinite(x) else x)


def square_root(x):
    return math.sqrt(x) if x >= 0 else math.nan


def remainder(x, y):
    return math.fmod(x, y) if math.isfinite(x) and y != 0 else math.nan


def truncmod(a, b):
    if operands((a, b), False)[1] in FLOATS:
        return operate(remainder, a, b)
    return division(lambda x, y: x - y * towards_zero(x, y))(a, b)


def fma(*given):
    if operands(given, False)[1] not in FLOATS:
        raise Refused
    return operate(None, *given, of_floats=lambda *xs: Value(xs[0].dtype, each(lambda *x: fused(*x, xs[0].dtype), *xs)))


def copysign(magnitude, sign):
    def function(x, y):
        return None if y != y else math.copysign(x, y)

    x = lifted(magnitude)
    if x.dtype in FLOATS and not x.double:
        return Value(x.dtype, each(function, x, lifted(sign)))
    return of_floats(function)(magnitude, sign)


def bit_count(function):
    def checked(value):
        if value.dtype not in INTEGERS:
            raise Refused
        bits = INTEGERS[value.dtype]
        return Value(value.dtype, each(lambda x: function(x % 2**bits, bits), value))

    return checked


def clamped_in_steps(x, low, high):
    """What the programs' macro of that name does with a cell and two branches."""
    return Value("int32", each(lambda n: max(min(n, high), low), cast(x, "int32")))


T = types.SimpleNamespace(
    cast=cast,
    if_then_else=if_then_else,
    min=extremum(min),
    max=extremum(max),
    clamp=clamp,
    abs=lambda x: operate(abs, x),
    truncdiv=division(towards_zero),
    truncmod=truncmod,
    fma=fma,
    sqrt=of_floats(square_root),
    floor=whole(math.floor),
    ceil=whole(math.ceil),
    trunc=whole(math.trunc),
    round=whole(round),
    copysign=copysign,
    isnan=lambda x: operate(lambda x: x != x, x, compares=True),
    popcount=bit_count(lambda x, bits: x.bit_count()),
    clz=lambda x: cast(bit_count(lambda x, bits: bits - x.bit_length())(x), "int32"),
    And=lambda a, b: cast(a, "bool") & cast(b, "bool"),
    Or=lambda a, b: cast(a, "bool") | cast(b, "bool"),
)
