"""The names that a function's code mentions, those of the functions inside it included."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType

from tilewright.errors import KernelError
from tilewright.tracing.source import SourceFunction

_LOAD_GLOBAL, _IMPORT_NAME = dis.opmap["LOAD_GLOBAL"], dis.opmap["IMPORT_NAME"]
_NAME_SHIFT = 1 if sys.version_info >= (3, 11) else 0
#: The attributes of a tensor that say nothing of its values.
_OUTLINE = frozenset(
    "shape dtype ndim dim size numel stride strides device element_size itemsize is_contiguous".split()
)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _outer_names(code: CodeType) -> Iterator[tuple[int, str]]:
    """The globals and the modules, each with its operation. `dis.get_instructions` is too slow for every trace."""
    high, words = 0, code.co_code
    for operation, argument in zip(words[::2], words[1::2], strict=True):
        if operation in (_LOAD_GLOBAL, _IMPORT_NAME):
            yield operation, code.co_names[(high | argument) >> (_NAME_SHIFT if operation == _LOAD_GLOBAL else 0)]
        high = (high | argument) << 8 if operation == dis.EXTENDED_ARG else 0


def _annotations(function: FunctionType) -> Iterator[ast.AST]:
    """The nodes of those in its body, which Python does not compile but a trace evaluates."""
    try:
        statements = list(SourceFunction(function).statements())
    except (OSError, KernelError):
        return
    for statement in statements:
        if isinstance(statement, ast.AnnAssign):
            yield from ast.walk(statement.annotation)
        elif isinstance(statement, ast.FunctionDef):
            for parameter in statement.args.args:
                yield from ast.walk(parameter.annotation) if parameter.annotation else ()


class Mentions:
    def __init__(self, function: FunctionType, is_traced: bool) -> None:
        codes = list(_nested(function.__code__))
        self._code = weakref.ref(function.__code__)
        is_postponed = codes[0].co_flags & __future__.annotations.compiler_flag
        nodes = list(_annotations(function)) if is_traced or (is_postponed and len(codes) > 1) else []
        self._annotated = {node.id for node in nodes if isinstance(node, ast.Name)}
        local = {name for code in codes for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)}
        outer = {pair for code in codes for pair in _outer_names(code)}
        self.imports = {name for operation, name in outer if operation == _IMPORT_NAME}
        self.globals = {name for operation, name in outer if operation == _LOAD_GLOBAL} | (self._annotated - local)
        #: With any string, as it may be given to `getattr`.
        self.attributes = {
            *(name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)),
            *(node.attr for node in nodes if isinstance(node, ast.Attribute)),
        }

    def reads_values_of(self, name: str) -> bool:
        """Does the code do more with the tensor of this name than ask for its shape and the like?"""
        return name in self._annotated or name in self._read_whole

    @functools.cached_property
    def assigned(self) -> set[str]:
        """The outer variables and the attributes that it assigns to."""
        codes = list(_nested(self._code()))  # type: ignore[arg-type]
        return {
            it.argval
            for code in codes
            for it in dis.get_instructions(code)
            if it.opname in ("STORE_GLOBAL", "STORE_ATTR")
            or (it.opname == "STORE_DEREF" and it.argval in codes[0].co_freevars)
        }

    @functools.cached_property
    def _read_whole(self) -> set[str]:
        names: set[str] = set()
        for code in _nested(self._code()):  # type: ignore[arg-type]
            instructions = (it for it in dis.get_instructions(code) if it.opcode != dis.EXTENDED_ARG)
            for this, following in itertools.pairwise(instructions):
                is_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
                is_outline = (is_attribute and following.argval in _OUTLINE) or following.opname.endswith("_NONE")
                if "LOAD_" in this.opname and this.opname != "LOAD_CLOSURE":
                    loaded = this.argval if isinstance(this.argval, tuple) else (this.argval,)
                    names.update(name for name in loaded[: -1 if is_outline else None] if isinstance(name, str))
        return names


# By identity, as code objects that differ only in their annotations can compare equal.
_known: dict[tuple[int, bool], Mentions] = {}


def mentions_of(function: FunctionType, is_traced: bool) -> Mentions:
    key = (id(function.__code__), is_traced)
    if key not in _known:
        _known[key] = Mentions(function, is_traced)
        weakref.finalize(function.__code__, _known.pop, key, None)
    return _known[key]
