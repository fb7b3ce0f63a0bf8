"""Writes a kernel of many scalar expressions from a seed. Every part of an expression is a result too."""

import dataclasses
import math
import random
import re

import numpy as np

from . import scalar_model as model
from .scalar_model import DTYPES, FLOATS, INTEGERS, Value

ELEMENTS = 64
#: The lines around the expressions. They decide the width of vectors, and whether halves are paired.
FORMS = {
    "threads": (ELEMENTS, "for i in T.Parallel({n}):"),
    "vectors": (4, "for i in T.Parallel({n}):"),
    "pairs": (ELEMENTS // 2, "for i in T.Parallel({n}):"),
    "serial": (1, "for i in T.serial({n}):"),
    "constants": (1, "for i in T.serial({n}):"),
}
SMALL = [0, 1, 2, 3, 4, 7, 8, 15, 16, 31, 60, 64, 127, 128, 255, 256, -1, -2, -3, -16, -128]
LARGE = [257, 2049, 5000, 32768, 65535, 70000, 2**24 + 1, 600_000_000, 1_700_000_000, 2**31 - 1, -(2**31), 2**31]
HUGE = [2**32 - 1, 2654435761, 2**40 + 1, 2**53 + 1, -(2**62), 2**63 - 1, 2**63, 2**64 - 1]
REALS = ["0.1", "0.5", "-2.5", "1e-3", "3.0", "16777217.0", "1e10", "-1e30", "1e40", "1e-50", "-0.0", "float('inf')"]
NUMPY = [
    "np.float64(0.3)",
    "np.float32(0.7)",
    "np.float16(1.5)",
    "np.int64(5)",
    "np.uint8(200)",
    "np.int8(-7)",
    "np.True_",
]

ANY = [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "T.min({}, {})",
    "T.max({}, {})",
    "(-{})",
    "T.abs({})",
    "T.truncmod({}, {})",
]
TESTS = ["({} < {})", "({} <= {})", "({} > {})", "({} >= {})", "({} == {})", "({} != {})"]
OF_INTEGERS = ["({} // {})", "({} % {})", "T.truncdiv({}, {})", "({} & {})", "({} | {})", "({} ^ {})", "(~{})"]
OF_INTEGERS += ["({} << {})", "({} >> {})", "T.popcount({})", "T.clz({})", "({} + {})", "({} - {})", "({} * {})"]
OF_FLOATS = ["({} / {})", "T.sqrt({})", "T.floor({})", "T.ceil({})", "T.trunc({})", "T.round({})", "T.isnan({})"]
OF_FLOATS += ["T.copysign({}, {})", "T.fma({}, {}, {})", "({} * {} + {})", "({} - {} * {})"]
#: Each @ becomes one of STEPS.
INDEXING = [
    "(({} * @ + {}) // @)",
    "(({} * @ + {}) % @)",
    "(({} - @ - @) // @)",
    "(({} - {}) * @)",
    "({} // @ * @ + {} % @)",
]
INDEXING += [
    "({} + @ < {} - @)",
    "(({} + @) * ({} - @))",
    "({} * @ <= {} + @)",
    "T.min({} + @, {} - @)",
    "(@ - {} - {} + @)",
]
STEPS = [1, 2, 3, 4, 8, 16, 60, 64, 1000, 4096, 65536, 600_000_000, 2**30, 1_700_000_000]
CLAMPS = [
    "T.max({low}, T.min({high}, {x}))",
    "T.min(T.max({x}, {low}), {high})",
    "T.clamp({x}, {low}, {high})",
    "T.if_then_else({x} < {low}, {low}, T.if_then_else({x} > {high}, {high}, {x}))",
    "T.max(T.max({x}, {high}), {low})",
]
HEAD = """import numpy as np
import tilelang.language as T


@T.macro
def clamped_in_steps(x, low, high):
    n = T.alloc_var("int32")
    n = T.cast(x, "int32")
    if n > high:
        n = high
    if n < low:
        n = low
    return n


@T.prim_func
def main({parameters}):
    with T.Kernel(1, threads={threads}):
        {loop}
"""


@dataclasses.dataclass
class Result:
    text: str
    dtype: str  #: Of the tensor that receives it.
    row: int
    expected: list


class ScalarProgram:
    def __init__(self, seed, count=40, form=None, dtypes=DTYPES, accepts=lambda program, text, value: True):
        self.random, self._all_dtypes, self._accepts = random.Random(seed), dtypes, accepts
        self.form = form or self.random.choice([*FORMS])
        self.elements = 1 if self.form == "constants" else ELEMENTS
        self.dtypes = self.random.sample(dtypes, self.random.choice([2, 3, 5]))
        self.dtypes += [
            dtype for dtype in self.random.sample(["int32", "uint8", "float32"], 1) if dtype not in self.dtypes
        ]
        if self.random.random() < 0.25:  # The types that the simplifier rewrites.
            self.dtypes = ["int32", "int64"][: self.random.choice([1, 2])]
        self.inputs = {dtype: [self._column(dtype) for _ in range(3)] for dtype in self.dtypes}
        self.names = {"T": model.T, "np": np, "clamped_in_steps": model.clamped_in_steps}
        self.lines, self.results, self.pool = [], [], []
        for dtype, columns in self.inputs.items():
            for row, column in enumerate(columns):
                name = f"{dtype}_{row}"
                self.names[name] = Value(dtype, column)
                constant = f"float('{column[0]}')" if dtype in FLOATS else column[0]
                self.lines.append(
                    f"{name} = " + (f"T.cast({constant}, '{dtype}')" if self.elements == 1 else f"X_{dtype}[{row}, i]")
                )
                self.pool.append((name, self.names[name]))
        if self.elements > 1:  # Its range is known, so the simplifier has something to work on.
            self.names["i"] = Value("int32", list(range(self.elements)))
            self.pool += [("i", self.names["i"])] * 2
        for _ in range(50 * count):
            if len(self.results) < count:
                self._step()

    def _column(self, dtype):
        return [self._number(dtype) for _ in range(self.elements)]

    def _number(self, dtype):
        choice, kind = self.random.choice, self.random.random()
        if dtype == "bool":
            return choice([0, 1])
        if dtype in FLOATS:
            _, least, largest, saturates = FLOATS[dtype]
            edges = [0.0, -0.0, math.nan, largest, 2.0**least, 2.0 ** (least - 2), 0.5, 1.5, 2.5, 64.0, math.inf]
            number = choice(edges) if kind < 0.25 else self.random.gauss(0, choice([1, 1, 100, 1e5]))
            if self.elements == 1 and saturates and not math.isfinite(number):
                number = largest
            return model.nearest(number * choice([1, -1]), dtype)
        low, high = model.limits(dtype)
        edges = [low, low + 1, high - 1, high, high // 2 + 1, 63, 64, 65]
        number = (
            choice(edges)
            if kind < 0.2
            else self.random.randint(-9, 70)
            if kind < 0.6
            else self.random.randint(low, high)
        )
        number = number >> self.random.randrange(INTEGERS[dtype]) if kind > 0.85 else number
        return model.wrapped(number, dtype)

    def _constant(self, is_integer):
        kinds = [SMALL, SMALL, SMALL, LARGE, HUGE, NUMPY[3:]] + ([] if is_integer else [REALS, REALS, REALS, NUMPY])
        return f"({self.random.choice(self.random.choice(kinds))})"

    def _operand(self, is_wanted=lambda dtype: True):
        fitting = [text for text, value in self.pool if is_wanted(value.dtype) and len(text) < 160] or [self.pool[0][0]]
        text = self.random.choice(fitting[-8:] if self.random.random() < 0.5 else fitting)
        return (
            f"T.cast({text}, 'int32')"
            if self.elements == 1 and text.isidentifier() and self.names[text].dtype == "int32"
            else text
        )

    def _filled(self, pattern, is_wanted, is_integer=False):
        count = pattern.count("{}")
        parts = [self._operand(is_wanted) for _ in range(count)]
        if count > 1 and self.random.random() < 0.5:
            parts[self.random.choice([0, *[count - 1] * 3])] = self._constant(is_integer)
        if pattern in ("({} << {})", "({} >> {})"):
            parts[1] = self.random.choice([str(self.random.randrange(32)), f"({parts[1]} & 7)", parts[1]])
        elif pattern in OF_INTEGERS[:3] and self.random.random() < 0.5:
            parts[1] = f"({parts[1]} | 1)"
        return pattern.format(*parts)

    def _step(self):
        choice, anything = self.random.choice, lambda dtype: True
        is_integer, is_float = (lambda dtype: dtype not in FLOATS), (lambda dtype: dtype in FLOATS)
        kind = choice(["any"] * 4 + ["integers"] * 5 + ["floats"] * 3 + ["test", "test", "cast", "select", "clamp"])
        if not any(map(is_float, self.dtypes)) and self.random.random() < 0.5:
            pattern = choice(INDEXING).format(self._operand(is_integer), self._operand(is_integer))
            return self._add(re.sub("@", lambda _: str(choice(STEPS)), pattern), self.random.random() < 0.25)
        if kind == "clamp":
            return self._clamp(self._operand(choice([is_integer, is_integer, anything])))
        if kind == "cast":
            text = f"T.cast({self._operand()}, '{choice(self._all_dtypes)}')"
        elif kind == "select":
            arms = choice(["{}, {}", "{}, {}", f"{choice(REALS)}, {choice(REALS[:5])}"])
            text = self._filled(f"T.if_then_else({self._filled(choice(TESTS), anything)}, {arms})", anything)
        elif kind == "floats":
            text = self._filled(choice(OF_FLOATS), is_float)
        elif kind == "integers":
            text = self._filled(choice(OF_INTEGERS), is_integer, True)
        else:
            text = self._filled(choice(TESTS + ["T.And({}, {})", "T.Or({}, {})"] if kind == "test" else ANY), anything)
        return self._add(text, is_named=self.random.random() < 0.25)

    def _clamp(self, x):
        """With a test of the result against a bound, or against what was clamped."""
        choice = self.random.choice
        low, high = choice([0, 0, 0, 1, -8]), choice([64, 64, 7, 255])
        bound = choice([high, high, self._operand(lambda dtype: dtype not in FLOATS)])
        if self.random.random() < 0.2:
            name, bound = self._add(f"clamped_in_steps({x}, {low}, {high})", is_named=True, is_macro=True), high
        else:
            name = self._add(choice(CLAMPS).format(x=x, low=low, high=bound), is_named=self.random.random() < 0.7)
        if name:
            self._add(
                choice(TESTS[3:] + TESTS[4:] + TESTS[:1]).format(name, choice([bound, bound, low, x])), is_named=False
            )

    def _add(self, text, is_named, is_macro=False):
        try:
            value = eval(text, self.names)
        except (model.Refused, TypeError, OverflowError):
            return None
        if not isinstance(value, Value):
            return None
        defined = [x for x in value.items if x is not None]
        is_constant = len({repr(x) for x in defined}) == 1
        # A product of constants is rounded before a sum can see it, and so a constant must not hide or reveal one.
        hides_product = is_constant and value.dtype in ("float32", "float64") and "*" in text
        if 2 * len(defined) < len(value.items) or (is_constant and self.elements > 1 and value.dtype != "bool"):
            return None
        if (hides_product and (not is_named or re.search(" [-+] ", text))) or not self._accepts(self, text, value):
            return None
        # The name of an int32 constant is a Python int, which Python itself would compute with.
        if is_named and (is_macro or self.elements > 1 or value.dtype != "int32"):
            name, value = f"v{len(self.lines)}", model.named(value)
            self.lines.append(f"{name} = {text}")
            self.names[name], text = value, name
        if not is_macro:
            self.pool.append((text, value))
        wide = "float64" if value.dtype in FLOATS else "int64"
        dtype = self.random.choice([value.dtype, wide, wide, "float32", self.random.choice(self._all_dtypes)])
        row = sum(result.dtype == dtype for result in self.results)
        self.results.append(Result(text, dtype, row, model.cast(value, dtype).items))
        self.lines.append(f"Y_{dtype}[{row}, i] = {text}")
        return text

    def names_in(self, text):
        return [name for name in dict.fromkeys(re.findall(r"\w+", text)) if isinstance(self.names.get(name), Value)]

    def definition(self, text):
        """What a name stands for. Any other expression stands for itself."""
        return dict(line.split(" = ", 1) for line in self.lines).get(text, text)

    @property
    def outputs(self):
        """How many rows each dtype's tensor has."""
        return {result.dtype: result.row + 1 for result in self.results}

    @property
    def source(self):
        tensors = [(f"X_{dtype}", 3, dtype) for dtype in self.inputs]
        tensors += [(f"Y_{dtype}", rows, dtype) for dtype, rows in self.outputs.items()]
        parameters = ", ".join(
            f"{name}: T.Tensor(({rows}, {self.elements}), '{dtype}')" for name, rows, dtype in tensors
        )
        threads, loop = FORMS[self.form]
        head = HEAD.format(parameters=parameters, threads=threads, loop=loop.format(n=self.elements))
        return head + "".join(f"            {line}\n" for line in self.lines)
