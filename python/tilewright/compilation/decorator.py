"""`jit`, for a factory of programs (lazy) and for a function that is itself the program (eager)."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from tilewright import frameworks
from tilewright import target as targets
from tilewright.compilation import eager, functions, memo
from tilewright.compilation.kernel import FilePath, JITKernel, write_text
from tilewright.env import env
from tilewright.errors import NotTracingError
from tilewright.frameworks import is_read_by_dynamo
from tilewright.log import logger
from tilewright.target import entered_targets
from tilewright.tracing import EagerProgram, PrimFunc, defines_prim_func

if TYPE_CHECKING:
    from tilewright.explain import Explanation


_launch = eager.Shortcut.launch  # Quicker to find here than as a method.


def _tracers() -> Any:
    from tilewright.torch import tracers

    return tracers


class JITImpl:
    """A lazy one returns a JITKernel when called. An eager one launches its kernel and returns the outputs."""

    def __init__(
        self,
        func: Callable[..., Any],
        *,
        out_idx: int | Sequence[int] | None = None,
        target: targets.TargetLike = None,
        target_host: targets.TargetLike = None,
        execution_backend: str | None = None,
        verbose: bool | None = None,
        pass_configs: Mapping[Any, Any] | None = None,
        debug_root_path: FilePath | None = None,
        compile_flags: str | Iterable[str] | None = None,
    ) -> None:
        if not callable(func) or isinstance(func, PrimFunc):
            raise TypeError(f"jit decorates a function, not a {type(func).__name__}; `compile` takes a PrimFunc")
        functools.update_wrapper(self, func, updated=())
        self.func = func
        self.out_idx, self.target, self.target_host = out_idx, target, target_host
        self.execution_backend, self.verbose, self.debug_root_path = execution_backend, verbose, debug_root_path
        self.pass_configs, self.compile_flags = pass_configs, compile_flags
        self.mode = "auto"  #: "lazy" or "eager", from the first use on.
        self._name = getattr(func, "__name__", "kernel")
        self._program = EagerProgram(func)
        self.signature = self._program.signature
        self._binder = eager.Binder(self._program, self._name)
        self._kernels: dict[Hashable, JITKernel] = {}
        self._shortcuts: dict[Hashable, eager.Shortcut] = {}
        self._factory_calls: dict[Hashable, JITKernel] = {}
        self._handle = frameworks.new_handle(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_read_by_dynamo():
            return _tracers().call_function(self, args, kwargs)
        form = (entered_targets(), len(args), *kwargs) if kwargs else (entered_targets(), len(args))
        if (shortcut := self._shortcuts.get(form)) is not None and (
            outputs := _launch(shortcut, args, kwargs)
        ) is not None:
            return outputs
        if self.mode == "lazy":
            return self._call_lazy(form, args, kwargs)
        traced = self._settle_mode(args, kwargs)
        if self.mode == "lazy":
            return self._lazy_kernel(args, kwargs, traced) if traced else self._call_lazy(form, args, kwargs)
        return self._call_eager(form, args, kwargs)

    def __deepcopy__(self, memo: object) -> JITImpl:
        return self

    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        """The traced program. An eager function's tensors may be left out if its constants are given by name."""
        traced = self._settle_mode(args, kwargs)
        if self.mode == "lazy":
            return traced or self._run_factory(args, kwargs)
        call = self._binder.bind(args, kwargs)
        return self._program.trace(call.static, call.constants)

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments, which are as for `get_tir`. Nothing is launched."""
        if is_read_by_dynamo():
            return _tracers().compile_function(self, args, kwargs)
        traced = self._settle_mode(args, kwargs)
        if self.mode == "lazy":
            return self._lazy_kernel(args, kwargs, traced)
        return self._eager_kernel(self._binder.bind(args, kwargs))

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        return self.compile(*args, **kwargs).explain()

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[Any]:
        """`compile` on threads, for each dict of keywords or tuple of positional arguments."""
        jobs = [
            functools.partial(self.compile, **config)
            if isinstance(config, Mapping)
            else functools.partial(self.compile, *config)
            for config in configs
        ]
        return functions.in_parallel(jobs, num_workers, ignore_error)

    def _with_pass_configs(self, pass_configs: Mapping[Any, Any]) -> JITImpl:
        """The same function with more pass configs, and a memo of its own."""
        other = copy.copy(self)
        other.pass_configs = {**(self.pass_configs or {}), **pass_configs}
        other._kernels, other._shortcuts, other._factory_calls = {}, {}, {}
        other._handle = frameworks.new_handle(other)
        return other

    def _runtime_params(self) -> tuple[str, ...]:
        """Those that are passed to the kernel. A factory has none."""
        return () if self._is_factory or self.mode == "lazy" else self._program.runtime_params

    @functools.cached_property
    def _is_factory(self) -> bool:
        return defines_prim_func(self.func)

    def _build(self, program: PrimFunc) -> JITKernel:
        kernel = functions.compile(
            program,
            self.out_idx,
            self.execution_backend,
            self.target,
            self.target_host,
            self.verbose,
            self.pass_configs,
            self.compile_flags,
        )
        if self.debug_root_path is not None:
            write_text(os.path.join(self.debug_root_path, f"tilelang_jit_kernel_{self._name}.c"), kernel.kernel_source)
            write_text(os.path.join(self.debug_root_path, f"tilelang_jit_program_{self._name}.py"), program.script())
        return kernel

    def _settle_mode(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PrimFunc | None:
        """Gives the program if finding the mode happened to trace it."""
        traced = None
        if self.mode == "auto":
            traced = None if self._is_factory else self._try_as_factory(args, kwargs)
            self.mode = "lazy" if self._is_factory or traced is not None else "eager"
        if self.mode == "eager" and self.out_idx is not None:
            raise ValueError(f"`{self._name}` is an eager kernel, which takes no out_idx: return tensors from T.empty")
        return traced

    def _try_as_factory(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PrimFunc | None:
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError:
            return None
        try:
            result = self.func(*args, **kwargs)
        except NotTracingError:
            return None
        return result if isinstance(result, PrimFunc) else None

    def _run_factory(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PrimFunc:
        program = self.func(*args, **kwargs)
        if not isinstance(program, PrimFunc):
            raise TypeError(
                f"`{self._name}` must return the function that it defines with T.prim_func, not {program!r}"
            )
        return program

    def _call_lazy(self, form: Hashable, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> JITKernel:
        """Wrappers call their factory before every launch, so plain arguments are looked up as they stand."""
        values = (*args, *kwargs.values())
        key = (form, *map(type, values), *values)
        try:
            return self._factory_calls[key]
        except (KeyError, TypeError):
            pass
        if frameworks.is_exporting():
            return _tracers().compile_function(self, args, kwargs)
        kernel = self._lazy_kernel(args, kwargs)
        if all(map(memo.is_plain, values)) and not self._is_verbose():
            self._factory_calls[key] = kernel
        return kernel

    def _lazy_kernel(self, args: Sequence[Any], kwargs: Mapping[str, Any], traced: PrimFunc | None = None) -> JITKernel:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self._memoised(memo.key_of(bound.arguments), lambda: traced or self._run_factory(args, kwargs))

    def _call_eager(self, form: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if frameworks.is_exporting():
            return _tracers().call_function(self, args, kwargs)
        call = self._binder.bind(args, kwargs)
        inputs, kernel = self._binder.inputs(call), self._eager_kernel(call)
        if eager.Shortcut.suits(self._program) and not self._is_verbose():
            if form not in self._shortcuts:
                self._shortcuts[form] = eager.Shortcut(self._program, len(args), list(kwargs))
            self._shortcuts[form].remember(args, kwargs, call, kernel)
        return kernel(*inputs)

    def _eager_kernel(self, call: eager.Call) -> JITKernel:
        key = (memo.key_of(call.static), memo.key_of(call.constants))
        return self._memoised(key, lambda: self._program.trace(call.static, call.constants))

    def _memoised(self, arguments: Hashable, trace: Callable[[], PrimFunc]) -> JITKernel:
        key = (targets.Target.current(), arguments)
        if key not in self._kernels:
            return self._kernels.setdefault(key, self._build(trace()))
        if self._is_verbose():
            logger.info("cache hit (memo): `%s`", self._name)
        return self._kernels[key]

    def _is_verbose(self) -> bool:
        return bool(env.TILELANG_VERBOSE if self.verbose is None else self.verbose)


@overload
def jit(func: Callable[..., Any], **options: Any) -> JITImpl: ...
@overload
def jit(func: None = None, **options: Any) -> Callable[[Callable[..., Any]], JITImpl]: ...
def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Decorates a kernel, bare or with the options of JITImpl. Nothing is compiled until it is used."""
    return functools.partial(JITImpl, **options) if func is None else JITImpl(func, **options)
