"""What a rewritten function calls: the meaning of assignment and control flow in a kernel."""

from __future__ import annotations

import builtins
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tilewright._core import ir
from tilewright.errors import (
    KernelAssertionError,
    KernelError,
    KernelTypeError,
    KernelValueError,
    Note,
    UnsupportedError,
)
from tilewright.tracing.buffers import Address, Barriers, Buffer, Cell, Element, Region
from tilewright.tracing.dtypes import INT32
from tilewright.tracing.expressions import (
    Expr,
    Literal,
    Var,
    as_condition,
    call,
    is_device_value,
    is_scalar,
    node_of,
    select,
)
from tilewright.tracing.frames import Branch, Frame, Loop
from tilewright.tracing.loops import SerialLoop
from tilewright.tracing.parameters import EmptyTensor, TensorParameter
from tilewright.tracing.rewriter import Pattern
from tilewright.tracing.source import SourceFunction
from tilewright.tracing.state import Block, BlockKind, Operation, Trace


class _Keys:
    def __getitem__(self, key: Any) -> Any:
        return key


class _StaticBranch:
    def __init__(self, taken: bool) -> None:
        self._taken = taken

    def then(self) -> bool:
        return self._taken

    def otherwise(self) -> bool:
        return not self._taken

    def end(self) -> None:
        pass


class _DeviceLoop:
    """Runs the Python body once, inside the blocks that were opened above `depth`."""

    def __init__(self, trace: Trace, depth: int, item: Any) -> None:
        self._trace, self._depth, self._item = trace, depth, item

    def __iter__(self) -> Iterator[Any]:
        yield self._item
        self._trace.close_to(self._depth)

    def jump(self, kind: str) -> bool:
        self._trace.emit(ir.jump(self._trace.loc(), ir.JumpKind[kind]))
        return False


class _PythonLoop:
    """Runs the Python body once for each item."""

    def __init__(self, trace: Trace, items: Iterable[Any]) -> None:
        self._trace, self._depth, self._items = trace, len(trace.blocks), items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def jump(self, kind: str) -> bool:
        if any(block.kind is BlockKind.BRANCH for block in self._trace.blocks[self._depth :]):
            raise UnsupportedError(
                f"`{kind.lower()}` under a device condition cannot leave a loop that is unrolled while tracing",
                "loop over range(...) or T.serial(...) instead",
            )
        return True


def _names_in(pattern: Pattern) -> list[str]:
    return [pattern] if isinstance(pattern, str) else [name for part in pattern for name in _names_in(part)]


class Activation:
    """One call of a rewritten function. It knows which names hold cells, and in which block each was bound."""

    keys = _Keys()

    def __init__(self, trace: Trace, references: frozenset[str] = frozenset()) -> None:
        self.trace = trace
        self._references = references
        self._depth = len(trace.blocks)
        self._cells: dict[str, Cell] = {}
        self._homes: dict[str, tuple[Block, int]] = {}
        self._undeclared: dict[str, TensorParameter] = {}

    def run(self, function: SourceFunction, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
        frames, depth = self.trace.frames, len(self.trace.frames)
        caller = self.trace.position() if frames else None
        try:
            return function.rewritten(self, *args, **kwargs)
        except KernelError as error:
            self._locate(error, function, caller)
            raise
        finally:
            del frames[depth:]

    def _locate(self, error: KernelError, function: SourceFunction, caller: tuple[str, int] | None) -> None:
        entry = error.__traceback__ and error.__traceback__.tb_next
        if entry is None or entry.tb_frame.f_code.co_filename != function.position[0]:
            return
        position = entry.tb_frame.f_code.co_filename, entry.tb_lineno
        if error.file is None:
            error.file, error.line = position
        if caller is not None:
            error.notes.append(Note(*caller, f"the macro `{function.name}` is called here"))

    def begin(self) -> None:
        self.trace.frames.append(sys._getframe(1))

    # Names.

    def parameter(self, name: str, value: Any) -> Any:
        if isinstance(value, TensorParameter) and value.buffer is None:
            self._undeclared[name] = value
        elif name in self._references:
            value = self._refer(name, value)
        elif isinstance(value, Cell):
            value = value.element
        return self.bind(name, value) if isinstance(value, Expr) else value

    def _refer(self, name: str, value: Any) -> Any:
        if isinstance(value, Element):
            return Cell(value.frozen())
        if isinstance(value, Region):
            return value.frozen()
        if isinstance(value, (Cell, Buffer)):
            return value
        raise KernelValueError(
            f"`{name}` is a T.Ref, but `{value}` cannot be assigned to", "pass a T.alloc_var, an element or a slice"
        )

    def is_parameter(self, name: str) -> bool:
        return name in self._undeclared

    def declare(self, name: str, annotation: Any) -> Any:
        parameter = self._undeclared[name]
        return parameter.declare(annotation) if isinstance(annotation, Buffer) else parameter

    def read(self, name: str, value: Any) -> Any:
        home = self._homes.get(name)
        if home is None:
            return value
        if not home[0].is_open:
            raise KernelError(
                f"Immutable variable `{name}` is used outside its defining region",
                "to carry a value out of a loop or a branch, create it before with T.alloc_var",
                notes=[(self.trace.position()[0], home[1], f"`{name}` is bound here, in a region that has ended")],
            )
        return value.element if type(value) is Cell else value

    def assign(self, name: str, value: Any) -> Any:
        cell = self._cells.get(name)
        if cell is not None and self._homes[name][0].is_open and is_scalar(value) and type(value) is not Cell:
            cell.element.store(value)
            return cell
        return self.bind(name, value)

    def bind(self, name: str, value: Any) -> Any:
        """Gives `name` a new meaning, whatever it held."""
        value = self.settle(name, value)
        self._cells.pop(name, None)
        if name != "_" and isinstance(value, (Expr, Buffer, Region)):
            self._homes[name] = self.trace.blocks[-1], self.trace.frames[-1].f_lineno
            if type(value) is Cell:
                self._cells[name] = value
        else:
            self._homes.pop(name, None)
        return value

    def settle(self, name: str, value: Any) -> Any:
        """What a name keeps of `value`."""
        if isinstance(value, Expr):
            return self._settle_expr(name, value)
        if isinstance(value, Buffer):
            value.take_name(name)
        elif isinstance(value, Frame):
            return value.open(self.trace, [name])
        elif isinstance(value, EmptyTensor):
            output = TensorParameter(name)
            self.trace.outputs.append(output)
            return output.declare(value.spec)
        elif isinstance(value, Operation):
            value.emit(self.trace)
            return None
        return value

    def _settle_expr(self, name: str, value: Expr) -> Any:
        if isinstance(value, Cell):
            if not value.buffer.shape:
                value.buffer.take_name(name)
            return value
        if isinstance(value, (Var, TensorParameter)):
            return value
        if isinstance(value, Literal):
            return value.value if value.dtype is INT32 else value
        if isinstance(value, Address):
            return value.frozen()
        if isinstance(value, Element):
            if isinstance(value.buffer, Barriers):
                return value.frozen()
            return self.trace.snapshot(name, value, value)
        return self.trace.snapshot(name, value)

    def unpack(self, pattern: Pattern, value: Any) -> list[Any]:
        if isinstance(pattern, str):
            return [self.settle(pattern, value)]
        if isinstance(value, Frame):
            value = value.open(self.trace, _names_in(pattern))
        items = [value] if isinstance(value, Expr) else list(value)
        if len(items) != len(pattern):
            raise KernelValueError(
                f"cannot unpack {len(items)} value{'s' * (len(items) != 1)} into {len(pattern)} targets",
                "name one variable for each value; T.Kernel and T.Parallel give one for each extent",
            )
        return [leaf for part, item in zip(pattern, items, strict=True) for leaf in self.unpack(part, item)]

    def store(self, value: Any, container: Any, key: Any) -> None:
        container[key] = value

    def update(self, op: str, name: str, old: Any, operand: Any) -> Any:
        if isinstance(old, (Buffer, Region)):
            raise KernelError(
                f"augmented assignment cannot update the whole buffer `{name}`",
                f"update its elements, as `{name}[i]`, in a loop",
            )
        return self.assign(name, getattr(operator, f"i{op}")(old, operand))

    def update_item(self, op: str, container: Any, key: Any, operand: Any) -> None:
        old = container[key]
        if isinstance(old, Region):
            raise KernelError(
                f"augmented assignment cannot update the whole tile `{old}`", "update its elements in a loop"
            )
        if isinstance(container, (Buffer, Region, Expr)):
            place = old if old.node.is_pure else old.frozen()
            place.store(getattr(operator, f"i{op}")(place, operand))
        else:
            container[key] = getattr(operator, f"i{op}")(old, operand)

    # Conditions.

    def _test(self, value: Any) -> bool | Expr:
        if is_device_value(value):
            condition = as_condition(value)
            return bool(condition) if isinstance(condition, Literal) else condition
        if isinstance(value, (Buffer, Region)):
            raise KernelTypeError(
                f"the buffer `{value}` cannot be used as a condition", "test one of its elements, or use T.any_of"
            )
        return bool(value)

    def _guarded(self, operand: Callable[[], Any]) -> Any:
        self.trace.guarded_operands += 1
        try:
            return operand()
        finally:
            self.trace.guarded_operands -= 1

    def both(self, left: Any, right: Callable[[], Any]) -> Any:
        test = self._test(left)
        if isinstance(test, bool):
            return test and right()
        return call("and", test, self._test(self._guarded(right)))

    def either(self, left: Any, right: Callable[[], Any]) -> Any:
        test = self._test(left)
        if isinstance(test, bool):
            return test or right()
        return call("or", test, self._test(self._guarded(right)))

    def negate(self, value: Any) -> Any:
        test = self._test(value)
        return not test if isinstance(test, bool) else call("not", test)

    def choose(self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        test = self._test(condition)
        if isinstance(test, bool):
            return if_true() if test else if_false()
        return select(test, self._guarded(if_true), self._guarded(if_false))

    def static_filter(self, condition: Any) -> bool:
        test = self._test(condition)
        if not isinstance(test, bool):
            raise KernelTypeError(
                f"a comprehension runs while tracing, so it cannot test the device value `{test}`",
                "write a loop with an `if` statement",
            )
        return test

    def check(self, condition: Any, message: Callable[[], Any] | None) -> None:
        test, trace = self._test(condition), self.trace
        if test is True:
            return
        text = "Assertion failed" if message is None else str(message())
        if test is False:
            raise KernelAssertionError(text)
        if trace.launch is not None or not trace.require(test):
            trace.emit(ir.evaluate(trace.loc(), ir.call("assert", [node_of(test), ir.make_string(text)])))

    # Statements.

    def evaluate(self, value: Any) -> None:
        if isinstance(value, Frame):
            value.open(self.trace, ())
        else:
            self.trace.evaluate(value)

    def branch(self, condition: Any) -> Branch | _StaticBranch:
        test = self._test(condition)
        return _StaticBranch(test) if isinstance(test, bool) else Branch(self.trace, test)

    def device_range(self, function: Any) -> Any:
        return SerialLoop if function is builtins.range else function

    def loop(self, pattern: Pattern, iterable: Any) -> _DeviceLoop | _PythonLoop:
        if isinstance(iterable, range):
            iterable = SerialLoop(iterable.start, iterable.stop, iterable.step)
        if not isinstance(iterable, Loop):
            return _PythonLoop(self.trace, iterable)
        depth = len(self.trace.blocks)
        return _DeviceLoop(self.trace, depth, iterable.open(self.trace, _names_in(pattern)))

    def repeat(self, condition: Callable[[], Any]) -> _DeviceLoop | tuple[()]:
        trace, depth, loc = self.trace, len(self.trace.blocks), self.trace.loc()
        block = trace.open(BlockKind.LOOP, lambda body: None)
        test = self._test(condition())
        if test is True:
            raise KernelError(
                "Infinite while loop: its condition is always true",
                "test a T.alloc_var or an element that the body changes",
            )
        if test is False:
            trace.warn("this loop's condition is always false, so its body never runs")
            block.finish = lambda body: body
            trace.close_to(depth)
            return ()
        head = test.node
        if block.statements:  # A macro in the condition must run before every test.
            trace.emit(ir.when(loc, ir.call("not", [head]), ir.jump(loc, ir.JumpKind.Break), ir.seq([])))
            head = ir.make_bool(True)
        block.finish = lambda body: ir.while_loop(loc, head, body)
        return _DeviceLoop(trace, depth, None)

    def context(self, pattern: Pattern, manager: Any) -> Any:
        return self._inside(manager, _names_in(pattern)) if isinstance(manager, Frame) else manager

    @contextmanager
    def _inside(self, frame: Frame, names: list[str]) -> Iterator[Any]:
        depth = len(self.trace.blocks)
        yield frame.open(self.trace, names)
        self.trace.close_to(depth)

    def depth(self) -> int:
        return len(self.trace.blocks)

    def recover(self, depth: int) -> None:
        if len(self.trace.blocks) != depth:
            raise UnsupportedError(
                "an exception was caught that left a device loop or branch half traced",
                "put the `try` inside that loop or branch",
            )

    def leave(self, value: Any) -> Any:
        if any(block.kind is not BlockKind.KERNEL for block in self.trace.blocks[self._depth :]):
            raise UnsupportedError(
                "`return` is not supported under a device condition or in a device loop",
                "keep the result in a T.alloc_var and return that afterwards; to end a thread, use T.thread_return()",
            )
        return value
