"""An author's function as we need it: its syntax tree, the variables it can see, and its rewritten code."""

from __future__ import annotations
import __future__

import ast
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from tilewright.errors import KernelError, KernelTypeError
from tilewright.tracing import source_text
from tilewright.tracing.rewriter import Rewriter, parameters_of
from tilewright.tracing.source_text import inner_code

if sys.version_info >= (3, 14):
    import annotationlib

# From 3.14 on, annotations are evaluated on demand, and those of local names leave no trace in the closure.
_HAS_LAZY_ANNOTATIONS = sys.version_info >= (3, 14)


class _Source:
    """What all functions made from one `def` share."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self.file = code.co_filename
        self._local_names = code.co_varnames + code.co_cellvars
        self._compiled: dict[tuple[str, ...], CodeType] = {}
        lines, first = source_text.find(function)
        text = "".join(inspect.getblock(lines[first:]))
        # Padding keeps the line numbers, and the `if` keeps the indentation.
        self._is_indented = text[:1].isspace()
        self._text = "\n" * (first - 1) + "if 1:\n" + text if self._is_indented else "\n" * first + text
        self.definition = self._parse()

    def _parse(self) -> ast.FunctionDef:
        statement: Any = ast.parse(self._text, self.file).body[0]
        definition = statement.body[0] if self._is_indented else statement
        if not isinstance(definition, ast.FunctionDef):
            raise KernelTypeError("a kernel or macro must be written with `def`", "", self.file, definition.lineno)
        return definition

    @cached_property
    def annotation_names(self) -> set[str]:
        """The outer variables that annotations mention, which Python may have left out of the closure."""
        in_signature = _names_in(p.annotation for p in parameters_of(self.definition.args))
        in_body = _names_in(s.annotation for s in _statements_in(self.definition) if isinstance(s, ast.AnnAssign))
        return in_signature | in_body.difference(self._local_names)

    def compiled(self, outer_names: tuple[str, ...]) -> CodeType:
        if outer_names not in self._compiled:
            function = Rewriter(self.file, self._local_names).rewrite(self._parse())
            name, function.name = function.name, "_tw_function"
            module: Any = ast.parse(f"def _tw_outer({', '.join(outer_names)}): pass")
            module.body[0].body = [function]
            (outer,) = inner_code(compile(module, self.file, "exec", dont_inherit=True))
            (code,) = inner_code(outer)
            self._compiled[outer_names] = code.replace(co_name=name)
        return self._compiled[outer_names]


def _statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    for statement in (*getattr(node, "body", ()), *getattr(node, "orelse", ())):
        yield statement
        yield from _statements_in(statement)


def _names_in(annotations: Iterable[ast.expr | None]) -> set[str]:
    names = set()
    for annotation in filter(None, annotations):
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            annotation = ast.parse(annotation.value, mode="eval").body
        names |= {node.id for node in ast.walk(annotation) if isinstance(node, ast.Name)}
    return names


def _encloses(outer: CodeType, inner: CodeType) -> bool:
    return any(code is inner or _encloses(code, inner) for code in inner_code(outer))


# By identity: code objects from different files, or with different annotations, can compare equal.
_sources: dict[int, _Source] = {}


def _source_of(function: FunctionType) -> _Source:
    code = function.__code__
    if id(code) not in _sources:
        _sources[id(code)] = _Source(function)
        weakref.finalize(code, _sources.pop, id(code), None)
    return _sources[id(code)]


class SourceFunction:
    """A function, with its closure as it was when it was decorated."""

    def __init__(self, function: Callable[..., Any]) -> None:
        function = inspect.unwrap(function)
        if not isinstance(function, FunctionType):
            raise KernelTypeError(f"expected a Python function, but got {function!r}")
        self.function = function
        self.name = function.__name__
        code = function.__code__
        self._cells = dict(zip(code.co_freevars, map(_copy_cell, function.__closure__ or ()), strict=True))
        self.annotations = _annotations_of(function)
        source_text.remember(function)
        is_postponed = _HAS_LAZY_ANNOTATIONS or code.co_flags & __future__.annotations.compiler_flag
        if code.co_flags & inspect.CO_NESTED and (is_postponed or str in map(type, self.annotations.values())):
            self._capture_from_enclosing_frames()

    def _capture_from_enclosing_frames(self) -> None:
        try:
            missing = self._source.annotation_names.difference(self._cells)
        except (OSError, SyntaxError, KernelError):
            return  # A plain factory needs no source, and anything else reports this when it is traced.
        frame: FrameType | None = sys._getframe()
        while missing and frame is not None:
            if frame.f_locals is not frame.f_globals and _encloses(frame.f_code, self.function.__code__):
                found = {name: CellType(value) for name, value in frame.f_locals.items() if name in missing}
                self._cells.update(found)
                missing = missing.difference(found)
            frame = frame.f_back

    @property
    def _source(self) -> _Source:
        return _source_of(self.function)

    @property
    def definition(self) -> ast.FunctionDef:
        return self._source.definition

    @cached_property
    def signature(self) -> inspect.Signature:
        if sys.version_info >= (3, 14):
            return inspect.signature(self.function, annotation_format=annotationlib.Format.FORWARDREF)
        return inspect.signature(self.function)

    @property
    def position(self) -> tuple[str, int]:
        return self._source.file, self.definition.lineno

    def statements(self) -> Iterator[ast.stmt]:
        """All of the body's, at any depth."""
        return _statements_in(self.definition)

    def evaluate(self, expression: str | ast.expr) -> Any:
        """The value of `expression` beside the `def`."""
        text = expression if isinstance(expression, str) else ast.unparse(expression)
        visible = {name: cell.cell_contents for name, cell in self._cells.items() if _is_filled(cell)}
        return eval(text, {**self.function.__globals__, **visible})

    def annotation(self, parameter: str) -> Any:
        """The parameter's annotation, evaluated, or None."""
        value = self.annotations.get(parameter)
        try:
            while type(value) is str:
                value = self.evaluate(value)
        except KernelError as error:
            error.file, error.line = self.position
            raise
        return value

    @cached_property
    def rewritten(self) -> Callable[..., Any]:
        """Takes an `Activation`, then the original's arguments."""
        code = self._source.compiled(tuple(sorted(self._cells)))
        closure = tuple(self._cells[name] for name in code.co_freevars)
        result = FunctionType(code, self.function.__globals__, self.name, self.function.__defaults__, closure)
        result.__kwdefaults__ = self.function.__kwdefaults__
        result.__qualname__ = self.function.__qualname__
        return result


def _annotations_of(function: FunctionType) -> dict[str, Any]:
    """As they are now. If one names something that only type checkers see, they are all left as text."""
    if sys.version_info >= (3, 14):
        try:
            return function.__annotations__
        except NameError:
            return annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
    return function.__annotations__


def _is_filled(cell: CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def _copy_cell(cell: CellType) -> CellType:
    # An empty cell is filled later, as the one by which a macro calls itself is.
    return CellType(cell.cell_contents) if _is_filled(cell) else cell
