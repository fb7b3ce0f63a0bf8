"""The operators that Python does not let a value define: `and`, `or`, `not`, `in`, `is`, conditionals and chains."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from tilewright._core import ir
from tilewright.errors import KernelTypeError
from tilewright.tracing.buffers import Buffer, Region
from tilewright.tracing.dtypes import BOOL
from tilewright.tracing.expressions import (
    Expr,
    Literal,
    as_condition,
    as_expr,
    call,
    convert,
    is_device_value,
    is_scalar,
    select,
)
from tilewright.tracing.snapshots import Contents, Mark, in_order
from tilewright.tracing.state import BlockKind, Trace, once

Delayed = Callable[[], Any]


def truth(value: Any) -> bool | Expr:
    if is_device_value(value):
        condition = as_condition(value)
        return bool(condition) if isinstance(condition, Literal) else condition
    if isinstance(value, (Buffer, Region)):
        raise KernelTypeError(
            f"the buffer `{value}` cannot be used as a condition", "test one of its elements, or use T.any_of"
        )
    return bool(value)


def negation(value: Any) -> bool | Expr:
    test = truth(value)
    return not test if isinstance(test, bool) else call("not", test)


def _combined(op: str, tests: list[Any]) -> Any:
    """`and` or `or` of conditions that are all evaluated already."""
    tests, decisive = [truth(test) for test in tests], op == "or"
    if any(test is decisive for test in tests):
        return decisive
    unknown = [test for test in tests if isinstance(test, Expr)]
    return functools.reduce(functools.partial(call, op), unknown) if unknown else not decisive


def _has_device_values(value: Any) -> bool:
    return any(map(_has_device_values, value)) if isinstance(value, (tuple, list)) else is_device_value(value)


def equal(a: Any, b: Any) -> Any:
    """`==`, which compares tuples and lists item by item."""
    kind = tuple if isinstance(a, tuple) else list
    if isinstance(a, kind) and isinstance(b, kind) and _has_device_values((a, b)):
        pairs = [(x, y) for x, y in zip(a, b, strict=False) if x is not y]
        return len(a) == len(b) and _combined("and", [equal(x, y) for x, y in pairs])
    return a == b


def unequal(a: Any, b: Any) -> Any:
    return negation(equal(a, b)) if isinstance(a, (tuple, list)) and _has_device_values((a, b)) else a != b


def within(item: Any, items: Any) -> Any:
    if isinstance(items, range) and is_device_value(item) and item.dtype.is_integer:
        item, ends = once(item), sorted((*items[:1], *items[-1:]))
        steps = [(item - ends[0]) % items.step == 0] if ends and abs(items.step) > 1 else []
        return bool(ends) and _combined("and", [item >= ends[0], item <= ends[-1], *steps])
    is_listed = isinstance(items, Collection) and not isinstance(items, (str, bytes))
    if not (is_listed and (_has_device_values(item) or _has_device_values(items))):
        return item in items
    item = once(item) if is_device_value(item) else item
    return _combined("or", [item is other or equal(item, other) for other in items])


def identical(a: Any, b: Any) -> Any:
    """`is`. A device condition is True or False, as a Python one is."""
    for flag, other in ((a, b), (b, a)):
        if isinstance(flag, Expr) and isinstance(other, bool) and flag.dtype is BOOL:
            return truth(flag) if other else negation(flag)
    return a is b


#: By the name of the syntax tree's node.
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "MatMult": operator.matmul,
    "Div": operator.truediv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Pow": operator.pow,
    "LShift": operator.lshift,
    "RShift": operator.rshift,
    "BitOr": operator.or_,
    "BitXor": operator.xor,
    "BitAnd": operator.and_,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Eq": equal,
    "NotEq": unequal,
    "In": within,
    "NotIn": lambda item, items: negation(within(item, items)),
    "Is": identical,
    "IsNot": lambda a, b: negation(identical(a, b)),
}


class _Arm(NamedTuple):
    value: Any
    statements: list[ir.Stmt]

    @property
    def has_statements(self) -> bool:
        return not all(statement.is_empty for statement in self.statements)


class Operators:
    """The hooks of a rewritten function's expressions."""

    negate = staticmethod(negation)

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def mark(self) -> Mark:
        return Mark.here(self.trace)

    def in_order(self, *marked: Any) -> list[Any]:
        return in_order(self.trace, marked)

    def item(self, mark: Mark, value: Any) -> Any:
        """An item of a comprehension. If making it took statements, those of the next may change what it reads."""
        return value if mark == self.mark() else Contents(self.trace, "item").keep(value)

    def apply(self, op: str, left: Any, right: Any) -> Any:
        return OPERATORS[op](left, right)

    def invoke(self, function: Callable[..., Any], keywords: tuple[str, ...], *values: Any) -> Any:
        count = len(values) - len(keywords)
        return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    def chain(self, left: Any, middle: Any, op: str, next_op: str, right: Delayed, *rest: Any) -> Any:
        """`left op middle next_op right ...`, where each operand is evaluated at most once."""
        if isinstance(middle, Expr) and not middle.node.is_pure:
            left, middle = once(left) if isinstance(left, Expr) else left, once(middle)

        def others() -> Any:
            return self.chain(middle, right(), next_op, *rest) if rest else self.apply(next_op, middle, right())

        return self.both(self.apply(op, left, middle), others)

    def _arm(self, condition: Expr, operand: Delayed) -> _Arm:
        """Traces an operand that is evaluated only where `condition` holds."""
        trace, depth = self.trace, len(self.trace.blocks)
        bodies: list[ir.Stmt] = []
        trace.open(BlockKind.BRANCH, bodies.append).run_only_if(condition.node)
        trace.guarded_operands += 1
        try:
            return _Arm(operand(), bodies)
        finally:
            trace.guarded_operands -= 1
            trace.close_to(depth)

    def _select(self, test: Expr, *arms: _Arm) -> Expr:
        """An expression; or a real branch, if an arm needs statements, as a macro does."""
        chosen = select(test, *(arm.value for arm in arms))
        if not any(arm.has_statements for arm in arms):
            return chosen
        cell, loc = Buffer((), chosen.dtype, ir.Space.Local, name="chosen"), self.trace.loc()
        bodies = (
            ir.seq([*arm.statements, ir.store(loc, cell.node, [], convert(arm.value, cell.dtype).node)]) for arm in arms
        )
        self.trace.emit(ir.alloc(loc, cell.node))
        self.trace.emit(ir.when(loc, test.node, *bodies))
        return self.trace.snapshot("chosen", cell.first)

    def both(self, left: Any, right: Delayed, is_test: bool = False) -> Any:
        return self._logical("and", left, right, is_test)

    def either(self, left: Any, right: Delayed, is_test: bool = False) -> Any:
        return self._logical("or", left, right, is_test)

    def _logical(self, op: str, left: Any, right: Delayed, is_test: bool) -> Any:
        """One of the operands, as in Python; but in a test, only its truth matters."""
        is_number = not is_test and is_device_value(left) and left.dtype is not BOOL
        left = once(left) if is_number else left
        test = truth(left)
        if isinstance(test, bool):
            return left if test == (op == "or") else right()
        other = self._arm(test if op == "and" else call("not", test), right)
        if is_test or not (is_number or (is_scalar(other.value) and as_expr(other.value).dtype is not BOOL)):
            other = other._replace(value=truth(other.value))
            if not other.has_statements:
                return call(op, test, other.value)
        decided = _Arm(left if is_number else op == "or", [])
        return self._select(test, decided, other) if op == "or" else self._select(test, other, decided)

    def choose(self, condition: Any, if_true: Delayed, if_false: Delayed) -> Any:
        test = truth(condition)
        if isinstance(test, bool):
            return if_true() if test else if_false()
        return self._select(test, self._arm(test, if_true), self._arm(call("not", test), if_false))

    def static_filter(self, condition: Any) -> bool:
        test = truth(condition)
        if not isinstance(test, bool):
            raise KernelTypeError(
                f"a comprehension runs while tracing, so it cannot test the device value `{test}`",
                "write a loop with an `if` statement",
            )
        return test
