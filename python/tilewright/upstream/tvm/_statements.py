"""Statements as TVM's classes show them. They are records: nothing is checked until a PrimFunc is made of them."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from tilewright.errors import KernelTypeError
from tilewright.tracing.buffers import Buffer, Span
from tilewright.tracing.expressions import Expr, Var, as_index
from tilewright.tracing.state import Operation
from tilewright.upstream.tvm._expressions import remember, shown


class ForKind(enum.IntEnum):
    SERIAL = 0
    PARALLEL = 1
    VECTORIZED = 2
    UNROLLED = 3
    THREAD_BINDING = 4


class Range(Span):
    """The indices from `begin` up to `end`."""

    def __new__(cls, begin: Any, end: Any = None, span: Any = None) -> Range:
        begin, end = (0, begin) if end is None else (begin, end)
        return cls.from_min_extent(begin, end - begin)

    @classmethod
    def from_min_extent(cls, min_value: Any, extent: Any, span: Any = None) -> Range:
        return tuple.__new__(cls, (as_index(min_value), as_index(extent), True))


class IterVar:
    """What a loop over blocks is bound to."""

    ThreadIndex = 1

    def __init__(self, dom: Range | None, var: Var | str, iter_type: int, thread_tag: str = "") -> None:
        self.dom, self.iter_type, self.thread_tag = dom, iter_type, thread_tag
        self.var = Var(var) if isinstance(var, str) else var


class Stmt:
    #: The fields that hold expressions and statements, in the order of a walk.
    _parts: ClassVar[tuple[str, ...]] = ()
    span: Any = None  #: Where the author wrote it.

    def same_as(self, other: object) -> bool:
        return self is other

    def script(self, **options: Any) -> str:
        """An outline, for people to read."""
        return "\n".join(self._lines())

    def __repr__(self) -> str:
        return self.script()

    def _lines(self) -> Iterator[str]:
        raise NotImplementedError


def _under(heading: str, body: Stmt) -> Iterator[str]:
    yield f"{heading}:"
    yield from (f"    {line}" for line in list(body._lines()) or ["pass"])


def as_stmt(value: Any) -> Stmt:
    if isinstance(value, Stmt):
        return value
    if isinstance(value, Operation):
        from tilewright.upstream.tvm._reading import read_operation

        return read_operation(value)
    raise KernelTypeError(f"a statement is needed here, but got `{value}`", "put an expression in an Evaluate")


class SeqStmt(Stmt):
    _parts = ("seq",)

    def __init__(self, seq: Sequence[Stmt], span: Any = None) -> None:
        self.seq, self.span = [as_stmt(member) for member in seq], span

    def __getitem__(self, index: int) -> Stmt:
        return self.seq[index]

    def __len__(self) -> int:
        return len(self.seq)

    def _lines(self) -> Iterator[str]:
        return (line for member in self.seq for line in member._lines())


def stmt_seq(*statements: Any) -> Stmt:
    """One statement for all of them, with nested sequences flattened."""
    flat = [
        member for given in statements for member in stmt_list(Evaluate(given) if isinstance(given, Expr) else given)
    ]
    return Evaluate(0) if not flat else flat[0] if len(flat) == 1 else SeqStmt(flat)


def stmt_list(statement: Any) -> list[Stmt]:
    statement = as_stmt(statement)
    return (
        [inner for member in statement.seq for inner in stmt_list(member)]
        if isinstance(statement, SeqStmt)
        else [statement]
    )


class Bind(Stmt):
    """Names a value, to the end of the enclosing body."""

    _parts = ("value",)

    def __init__(self, var: Var, value: Any, span: Any = None) -> None:
        self.var, self.value, self.span = var, shown(value), span

    def _lines(self) -> Iterator[str]:
        yield f"{self.var} = {self.value}"


class AllocBuffer(Stmt):
    _parts = ("pointer",)

    def __init__(self, buffer: Buffer, annotations: Mapping[str, Any] | None = None, span: Any = None) -> None:
        self.buffer, self.annotations, self.span = remember(buffer), dict(annotations or {}), span
        self.pointer: Expr | None = None  #: Of a tensor at a computed address.

    def _lines(self) -> Iterator[str]:
        yield _allocation(self.buffer)


def _allocation(buffer: Buffer) -> str:
    return f'{buffer} = T.alloc_buffer({buffer.shape}, "{buffer.dtype}", scope="{buffer.scope()}")'


class BufferStore(Stmt):
    _parts = ("value", "indices")
    predicate = None

    def __init__(
        self, buffer: Buffer, value: Any, indices: Sequence[Any], predicate: None = None, span: Any = None
    ) -> None:
        if predicate is not None:
            raise KernelTypeError("a BufferStore takes no predicate", "put it in an IfThenElse")
        self.buffer, self.value, self.span = remember(buffer), shown(value), span
        self.indices = [shown(index) for index in indices]

    def _lines(self) -> Iterator[str]:
        yield f"{self.buffer}{self.indices} = {self.value}"


class Evaluate(Stmt):
    _parts = ("value",)

    def __new__(cls, value: Any = None, span: Any = None) -> Any:
        # T.copy and its like are statements already.
        return as_stmt(value) if isinstance(value, Operation) else super().__new__(cls)

    def __init__(self, value: Any, span: Any = None) -> None:
        if not isinstance(value, Operation):
            self.value, self.span = shown(value), span

    def _lines(self) -> Iterator[str]:
        yield str(self.value)


class AssertStmt(Stmt):
    _parts = ("condition",)

    def __init__(self, kind: Any, condition: Any, message_parts: Sequence[Any] | None = None, span: Any = None) -> None:
        self.kind, self.condition, self.span = kind, shown(condition), span
        self.message_parts = [shown(part) for part in message_parts or ()]

    def _lines(self) -> Iterator[str]:
        yield f"assert {self.condition}"


class IfThenElse(Stmt):
    _parts = ("condition", "then_case", "else_case")

    def __init__(self, condition: Any, then_case: Stmt, else_case: Stmt | None = None, span: Any = None) -> None:
        self.condition, self.then_case, self.span = shown(condition), as_stmt(then_case), span
        self.else_case = None if else_case is None else as_stmt(else_case)

    def _lines(self) -> Iterator[str]:
        yield from _under(f"if {self.condition}", self.then_case)
        if self.else_case is not None:
            yield from _under("else", self.else_case)


class For(Stmt):
    _parts = ("min", "extent", "step", "body")

    def __init__(
        self,
        loop_var: Var,
        min: Any,
        extent: Any,
        kind: int,
        body: Stmt,
        thread_binding: IterVar | None = None,
        annotations: Mapping[str, Any] | None = None,
        step: Any = None,
        span: Any = None,
    ) -> None:
        self.loop_var, self.min, self.extent, self.kind = loop_var, shown(min), shown(extent), ForKind(kind)
        self.body, self.thread_binding, self.annotations = as_stmt(body), thread_binding, dict(annotations or {})
        self.step, self.span = None if step is None else shown(step), span

    def _lines(self) -> Iterator[str]:
        return _under(f"for {self.loop_var} in T.{self.kind.name.lower()}({self.min}, extent={self.extent})", self.body)


class While(Stmt):
    _parts = ("condition", "body")

    def __init__(self, condition: Any, body: Stmt, span: Any = None) -> None:
        self.condition, self.body, self.span = shown(condition), as_stmt(body), span

    def _lines(self) -> Iterator[str]:
        return _under(f"while {self.condition}", self.body)


class AttrStmt(Stmt):
    """A hint about its body. No traced program has one."""

    _parts = ("value", "body")

    def __init__(self, node: Any, attr_key: str, value: Any, body: Stmt, span: Any = None) -> None:
        self.node, self.attr_key, self.value, self.body, self.span = node, attr_key, shown(value), as_stmt(body), span

    def _lines(self) -> Iterator[str]:
        return _under(f'with T.attr("{self.attr_key}", {self.value})', self.body)


class SBlock(Stmt):
    """The program's root, or a kernel's, with the buffers that it allocates and what is said of it as a whole."""

    _parts = ("body",)

    def __init__(
        self,
        iter_vars: Sequence[IterVar],
        reads: Sequence[Any],
        writes: Sequence[Any],
        name_hint: str,
        body: Stmt,
        init: Stmt | None = None,
        alloc_buffers: Sequence[Buffer] | None = None,
        match_buffers: Sequence[Any] | None = None,
        annotations: Mapping[str, Any] | None = None,
        span: Any = None,
    ) -> None:
        self.iter_vars, self.reads, self.writes = list(iter_vars), list(reads), list(writes)
        self.name_hint, self.body, self.init, self.span = name_hint, as_stmt(body), init, span
        self.alloc_buffers, self.match_buffers = list(alloc_buffers or ()), list(match_buffers or ())
        self.annotations = dict(annotations or {})

    def _lines(self) -> Iterator[str]:
        body = stmt_seq(*map(AllocBuffer, self.alloc_buffers), self.body)
        return _under(f'with T.sblock("{self.name_hint}")', body)


class SBlockRealize(Stmt):
    _parts = ("predicate", "block")

    def __init__(self, iter_values: Sequence[Any], predicate: Any, block: SBlock, span: Any = None) -> None:
        self.iter_values, self.predicate, self.block, self.span = list(iter_values), shown(predicate), block, span

    def _lines(self) -> Iterator[str]:
        return self.block._lines()


def map_parts(statement: Stmt, change: Callable[[Any], Any]) -> Stmt:
    """`statement` with `change` applied to each expression and statement in it; itself if that changes none."""

    def changed(old: Any) -> Any:
        if isinstance(old, list):
            members = [changed(member) for member in old]
            return old if all(a is b for a, b in zip(old, members, strict=True)) else members
        new = old if old is None else change(old)
        return old if new is old else as_stmt(new) if isinstance(old, Stmt) else shown(new)

    result = statement
    for name in statement._parts:
        old = getattr(statement, name)
        new = changed(old)
        if new is not old:
            result = copy.copy(statement) if result is statement else result
            setattr(result, name, new)
    return stmt_seq(result) if isinstance(result, SeqStmt) and result is not statement else result
