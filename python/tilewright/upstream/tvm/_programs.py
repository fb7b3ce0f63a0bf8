"""Whole programs: making one from a body, and passes over them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, ItemsView, Mapping, Sequence
from typing import Any

from tilewright import tracing
from tilewright.errors import KernelTypeError
from tilewright.upstream.tvm._building import build_program
from tilewright.upstream.tvm._functors import rewriting
from tilewright.upstream.tvm._statements import Stmt


class _AnyProgram(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, tracing.PrimFunc)


class PrimFunc(metaclass=_AnyProgram):
    """Makes a program of a body. Every program is an instance, however it was made."""

    def __new__(
        cls,
        params: Sequence[Any],
        body: Stmt,
        ret_type: Any = None,
        buffer_map: Mapping[tracing.Var, tracing.Buffer] | None = None,
        attrs: Mapping[str, Any] | None = None,
        span: Any = None,
    ) -> Any:
        return build_program(params, body, buffer_map, attrs)


class IRModule:
    """Programs by name."""

    def __init__(self, functions: Mapping[str, tracing.PrimFunc] | None = None) -> None:
        self.functions = dict(functions or {})

    @staticmethod
    def from_expr(expr: tracing.PrimFunc) -> IRModule:
        return IRModule({expr.name: expr})

    def __getitem__(self, name: str) -> tracing.PrimFunc:
        return self.functions[name]

    def __setitem__(self, name: str, function: tracing.PrimFunc) -> None:
        self.functions[name] = function

    def functions_items(self) -> ItemsView[str, tracing.PrimFunc]:
        return self.functions.items()

    def script(self, **options: Any) -> str:
        return "\n".join(function.script() for function in self.functions.values())


class PrimFuncPass:
    """Applies `transform_function(func, mod, ctx)` to each program of a module."""

    transform_function: Callable[..., Any]

    def __call__(self, mod: IRModule) -> IRModule:
        if not isinstance(mod, IRModule):
            raise KernelTypeError("a pass takes an IRModule", "make one with IRModule.from_expr(program)")
        with rewriting():
            return IRModule({name: self.transform_function(func, mod, None) for name, func in mod.functions.items()})


def prim_func_pass(
    pass_func: Any = None, opt_level: int | None = None, name: str | None = None, required: Any = None, **options: Any
) -> Any:
    """Makes a pass of a function, or of a class with a `transform_function`."""
    if pass_func is None:
        return prim_func_pass
    if inspect.isclass(pass_func):
        return type(pass_func.__name__, (pass_func, PrimFuncPass), {"__doc__": pass_func.__doc__})
    made = PrimFuncPass()
    made.transform_function = pass_func
    return made
