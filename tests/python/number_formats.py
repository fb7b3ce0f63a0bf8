"""The language's conversions, and values to test with, written with NumPy alone."""

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
SATURATING = ["float4_e2m1fn", "float8_e4m3fn", "float8_e5m2"]
FLOATS = [*SATURATING, "float8_e8m0fnu", "float16", "bfloat16", "float32", "float64"]


def exactly(values):
    """A long double holds every value of every type."""
    values = np.asarray(values)
    with np.errstate(invalid="ignore"):
        return (values if values.dtype.kind in "biu" else values.astype(np.float64)).astype(np.longdouble)


def rounded(values, dtype):
    """Long doubles, rounded once to a float format."""
    values, limits = np.asarray(values, np.longdouble), ml_dtypes.finfo(dtype)
    largest = float(limits.max)
    with np.errstate(all="ignore"):
        fraction, exponent = np.frexp(values)
        if dtype == "float8_e8m0fnu":
            power = np.ldexp(np.longdouble(1), exponent - (np.abs(fraction) == 0.5))
            return np.clip(np.where(np.isfinite(values) & (values != 0), power, np.abs(values)), 2.0**-127, largest)
        last_place = np.maximum(exponent - 1, limits.minexp) - limits.nmant
        result = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)
    if dtype == "float4_e2m1fn":
        result = np.where(np.isnan(result), largest, result)
    return np.where(np.abs(result) > largest, np.copysign(largest if dtype in SATURATING else np.inf, result), result)


def small_integers(*shape, dtype="float32"):
    """Random whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng(0).integers(-4, 5, shape).astype(dtype)


def every_value(dtype):
    """Of a type of at most 16 bits, in the order of their bits."""
    if dtype == "bool":
        return np.array([False, True])
    width = np.dtype(dtype).itemsize
    return np.arange(16 if dtype == "float4_e2m1fn" else 256**width, dtype=f"uint{8 * width}").view(dtype)


def hard_cases(dtype):
    """Of a wider type: each value of the narrow floats, each tie between two, and the neighbours of both."""
    with np.errstate(all="ignore"):
        ladders = [np.unique(every_value(narrow).astype(np.float64)) for narrow in FLOATS[:6]]
        points = np.concatenate([part[:: 1 + len(part) // 999] for x in ladders for part in (x, (x[1:] + x[:-1]) / 2)])
        if dtype in FLOATS:
            points = np.append(points, [np.inf, -np.inf, np.nan, -0.0, 65520, 1e300, 1e-300]).astype(dtype)
            return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    limits = np.iinfo(dtype)
    points = np.append(points[(limits.min < points) & (points < limits.max)].astype(dtype), np.zeros(1, dtype))
    return np.concatenate([points, points + 1, points - 1, np.array([limits.min, limits.max], dtype)])


def assert_same(result, expected, what):
    """The signs of zeros count; those of NaNs do not."""
    result, expected = exactly(result), np.asarray(expected).astype(np.longdouble)
    np.testing.assert_array_equal(result, expected, err_msg=what)
    np.testing.assert_array_equal(np.signbit(result[result == 0]), np.signbit(expected[result == 0]), err_msg=what)
