"""Finding the text that Python compiled a function from, which its file may no longer hold."""

from __future__ import annotations
import __future__

import ast
import functools
import importlib.machinery
import inspect
import linecache
import os
import sys
import time
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType

from tilewright.errors import KernelError

_TIMED_CELL = "<timed exec>"  # The file name of what runs under IPython's %%time.
_CLOCK_SLACK = 2.0  # Seconds: some file systems keep coarse times.
#: Every module with a kernel imports this one, so a file that is older holds what was imported.
_UNCHANGED_BEFORE = time.time() - _CLOCK_SLACK
_seen: dict[str, list[list[str]]] = {}


def remember(function: FunctionType) -> None:
    """Keeps the lines of the function's file as they are now, for the kernels that its factories define later."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    lines, versions = linecache.getlines(file, function.__globals__), _seen.setdefault(file, [])
    if lines and not any(lines is version for version in versions):
        versions.append(lines)


def find(function: FunctionType) -> tuple[list[str], int]:
    """The lines of its file, and the index of its first."""
    code = function.__code__
    file = code.co_filename
    if file == _TIMED_CELL:
        candidates = _timed_cells()
    elif _may_have_changed(function):
        linecache.checkcache(file)
        candidates = iter([linecache.getlines(file, function.__globals__), *reversed(_seen.get(file, ()))])
    else:
        try:
            # Given only the code, `inspect` looks for its module among all that are loaded.
            return inspect.findsource(function if function.__globals__.get("__file__") == file else code)
        except OSError:
            if not _seen.get(file):
                raise _unavailable(code) from None
        candidates = reversed(_seen[file])
    flags = code.co_flags & __future__.annotations.compiler_flag
    for lines in candidates:
        if code in _functions_in("".join(lines), file, flags):
            return lines, code.co_firstlineno - 1
    if file == _TIMED_CELL:
        raise _unavailable(code)
    raise KernelError(
        f"the file has changed since `{code.co_name}` was defined, and kernels are traced from their source",
        "import the module again, or restart Python",
        file,
        code.co_firstlineno,
    )


def _unavailable(code: CodeType) -> OSError:
    return OSError(
        f"the source of `{code.co_name}` is not available ({code.co_filename}), and kernels are traced from their "
        "source. Put it in a file or a notebook cell, or register the text with `linecache`."
    )


def _may_have_changed(function: FunctionType) -> bool:
    """Also, can we tell? Other loaders, such as pytest's, compile something else than the text."""
    file, namespace = function.__code__.co_filename, function.__globals__
    if (
        type(namespace.get("__loader__")) is not importlib.machinery.SourceFileLoader
        or namespace.get("__file__") != file
    ):
        return False
    try:
        status = os.stat(file)
    except OSError:
        return False
    return max(status.st_mtime, status.st_ctime) >= _UNCHANGED_BEFORE


@functools.lru_cache(maxsize=16)
def _functions_in(text: str, file: str, flags: int) -> frozenset[CodeType]:
    """Code objects are equal if their instructions, constants, names and lines are."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The import has given them.
            waiting = [compile(text, file, "exec", flags, dont_inherit=True)]
    except (SyntaxError, ValueError):
        return frozenset()
    for code in waiting:
        waiting += inner_code(code)
    return frozenset(waiting)


def inner_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _timed_cells() -> Iterator[list[str]]:
    """IPython turns such a cell into a call, with its text as an argument, and keeps only that in `linecache`."""
    for entry in reversed(list(linecache.cache.values())):
        lines = entry[2] if len(entry) == 4 else ()
        if len(lines) == 1 and lines[0].startswith("get_ipython().run_cell_magic("):
            match ast.parse(lines[0]).body:
                case [ast.Expr(ast.Call(args=[_, _, ast.Constant(str(cell))]))]:
                    yield sys.modules["IPython"].get_ipython().transform_cell(cell).splitlines(keepends=True)
