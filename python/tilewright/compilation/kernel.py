"""A compiled kernel."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tilewright import _core, frameworks, simulation
from tilewright import target as targets
from tilewright.compilation.build import Build, Variant
from tilewright.compilation.params import KernelParam, output_positions, params_of
from tilewright.compilation.settings import Settings
from tilewright.env import env
from tilewright.errors import UnsupportedError
from tilewright.toolchain import Binary
from tilewright.tracing import PrimFunc

if TYPE_CHECKING:
    from pathlib import Path

    from tilewright.explain import Explanation
    from tilewright.profiler import Profiler, TensorSupplyType

FilePath = str | os.PathLike[str]


class Watcher(Protocol):
    """Follows what a program does with its kernels, as `tilewright explain` does."""

    def made(self, kernel: JITKernel) -> None: ...
    def launching(self, kernel: JITKernel) -> None: ...


watchers: list[Watcher] = []


def _call_in_dynamo(kernel: JITKernel, *inputs: Any) -> Any:
    from tilewright.torch import tracers

    return tracers.call(kernel._handle, list(inputs))


@frameworks.read_by_dynamo_as(_call_in_dynamo)
def _call(kernel: JITKernel, *inputs: Any) -> Any:
    return kernel._launch(inputs)


class JITKernel(_core.Launcher):
    """Call it with the inputs, in order. On a GPU it returns at once, with the work on the framework's stream."""

    def __init__(
        self,
        func: PrimFunc,
        out_idx: int | Sequence[int] | None = None,
        execution_backend: str | None = None,
        target: targets.TargetLike = None,
        target_host: targets.TargetLike = None,
        verbose: bool | None = None,
        pass_configs: Mapping[Any, Any] | None = None,
        compile_flags: str | Iterable[str] | None = None,
    ) -> None:
        if not isinstance(func, PrimFunc):
            raise TypeError(f"a kernel is compiled from a PrimFunc, which @T.prim_func makes, not from {func!r}")
        self.prim_func = func
        self.out_idx = output_positions(func, out_idx)
        super().__init__(func.name, [param.name for i, param in enumerate(func.params) if i not in self.out_idx])
        self.execution_backend = execution_backend or env.TILELANG_EXECUTION_BACKEND
        self.pass_configs = dict(pass_configs or {})
        self.compile_flags = compile_flags
        self.verbose = bool(env.TILELANG_VERBOSE if verbose is None else verbose)
        self.config: dict[str, Any] | None = None
        self.latency: float | None = None
        self.ref_latency: float | None = None

        named = targets.requested(target)
        self._follows_arguments = named is None
        self._named_arch = targets.named_arch(named)
        program = func.for_cpu() if self._named_arch == "c" else func
        self._build = Build(program, Settings.of(func, pass_configs, compile_flags), self.out_idx, self.verbose)
        self._build.prepare(Variant(self._arch()), self._machine_at_hand())
        self._handle = frameworks.new_handle(self)
        for watcher in watchers:
            watcher.made(self)

    if TYPE_CHECKING:

        def __call__(self, *inputs: Any) -> Any: ...

    def __deepcopy__(self, memo: object) -> JITKernel:
        """Like a function, a kernel is shared by the copies of a model that holds it."""
        return self

    def simulate(self, *arrays: Any) -> Any:
        """As a call, but runs the GPU program in the simulator, on NumPy or torch CPU arrays."""
        return self._call("simulate", arrays)

    def offload(self, *arrays: Any) -> Any:
        """As a call, but copies NumPy or torch CPU arrays to the GPU and back. It needs no GPU framework."""
        return self._call("offload", arrays)

    def precompile(self, *archs: str) -> None:
        """Caches every variant that a call could need on these GPUs, such as "sm_90a". None need be here."""
        from tilewright.compilation import ahead

        ahead.precompile(self._build, self._lowered_archs(archs))

    def export(self, path: FilePath, *archs: str) -> tuple[Path, Path]:
        """Writes `path`.h and `path`.c, with a C function of that name that launches the kernel on these GPUs."""
        from tilewright.compilation import ahead

        if self._named_arch == "c":
            raise ValueError(f"`{self.prim_func.name}` is compiled for the CPU, but an export is for GPUs")
        return ahead.export(self._build, self._lowered_archs(archs), path)

    @functools.cached_property
    def params(self) -> list[KernelParam]:
        return params_of(self.prim_func)

    @property
    def target(self) -> targets.Target:
        return targets.Target("c" if self._named_arch == "c" else {"kind": "cuda", "arch": self._arch()})

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self._build.lowering(Variant(self._arch())).source

    def get_host_source(self) -> str:
        """There is no host code. This is the launch plan that the runtime follows in its place."""
        return _core.print_function(self._build.lowering(Variant(self._arch())).plan, bodies=False)

    kernel_source = property(get_kernel_source)
    host_source = property(get_host_source)

    @property
    def cubin(self) -> bytes:
        return self._gpu_binary().code

    @property
    def compile_log(self) -> str:
        """What the device compiler said: ptxas gives each kernel's registers and spills."""
        return self._binary().log

    def explain(self) -> Explanation:
        """What the compiler did with each line, and why it did not do better. Print it, or show it in a notebook."""
        from tilewright.explain import Explanation

        return Explanation(self.prim_func, self._build, Variant(self._arch()))

    def show_source(self, which: str = "kernel") -> None:
        if which not in ("kernel", "host", "both"):
            raise ValueError(f'show_source takes "kernel", "host" or "both", not {which!r}')
        if which != "host":
            print(self.get_kernel_source())
        if which != "kernel":
            print(self.get_host_source())

    def export_sources(self, kernel_path: FilePath | None = None, host_path: FilePath | None = None) -> None:
        if kernel_path is None and host_path is None:
            raise ValueError("export_sources needs kernel_path, host_path or both")
        if kernel_path is not None:
            write_text(kernel_path, self.get_kernel_source())
        if host_path is not None:
            write_text(host_path, self.get_host_source())

    def show_ptx(self) -> None:
        print(self._gpu_binary().ptx)

    def export_ptx(self, path: FilePath) -> None:
        write_text(path, self._gpu_binary().ptx)

    def show_sass(self) -> None:
        print(self._sass())

    def export_sass(self, path: FilePath) -> None:
        write_text(path, self._sass())

    def export_library(self, path: FilePath) -> None:
        raise UnsupportedError("a kernel cannot be exported as a library", "use kernel.export, which writes C")

    def get_profiler(self, tensor_supply_type: TensorSupplyType | None = None) -> Profiler:
        from tilewright.profiler import Profiler, TensorSupplyType

        for watcher in watchers:
            watcher.launching(self)
        return Profiler(self, tensor_supply_type or TensorSupplyType.Auto)

    def get_tuner_result(self) -> dict[str, Any]:
        if self.latency is None:
            raise ValueError("this kernel did not come from the autotuner")
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    def __repr__(self) -> str:
        return f"<JITKernel {self.prim_func.name}({', '.join(param.name for param in self.prim_func.params)})>"

    def _writes(self) -> list[bool]:
        """For each input, whether the kernel writes to it."""
        written = _core.written_params(self._build.lowering(Variant(self._arch())).plan)
        return [writes for position, writes in enumerate(written) if position not in self.out_idx]

    def _output_dtypes(self) -> list[str]:
        """The types in which a framework holds the outputs."""
        scalars = (self.params[position].dtype.with_lanes(1) for position in self.out_idx)
        return [str(scalar.with_lanes(2 if scalar.bits < 8 else 1).type) for scalar in scalars]

    def _lowered_archs(self, machines: Sequence[str]) -> dict[str, str]:
        """For each of these GPUs, or else the one at hand, the architecture that the program is lowered as."""
        archs = {}
        for name in machines or [self._machine_at_hand() or self._arch()]:
            machine = targets.machine(name).arch if name != "c" else name
            archs[machine] = self._named_arch or machine
            if archs[machine] != machine and (
                "c" in (machine, self._named_arch) or not targets.runs_on(archs[machine], machine)
            ):
                raise ValueError(
                    f"`{self.prim_func.name}` is compiled for {self._named_arch}, which {machine} cannot run"
                )
        return archs

    def _arch(self) -> str:
        return self._named_arch or targets.default_arch()

    def _machine_at_hand(self) -> str | None:
        """What a call here would need machine code for, if anything."""
        if self._named_arch == "c":
            return "c"
        gpu = None if simulation.active_arch() else targets.gpu_arch()
        return gpu if gpu is not None and targets.runs_on(self._arch(), gpu) else None

    def _binary(self) -> Binary:
        return self._build.binary(Variant(self._arch()), self._machine_at_hand() or self._arch())

    def _gpu_binary(self) -> Binary:
        if self._named_arch == "c":
            raise ValueError(f"`{self.prim_func.name}` is compiled for the CPU, so it has no GPU code")
        return self._binary()

    def _sass(self) -> str:
        from tilewright.toolchain import nvrtc

        return nvrtc.disassemble(self.cubin)

    def _executable(self, how: str | None, gpu: int | None, on_host: bool, *assumed: bool) -> _core.Executable | str:
        """Called by the launcher: what runs this call, or else the device on which its tensors should have been.

        The tensors are on `gpu`, or `on_host`, or there are none.
        """
        for watcher in watchers:
            watcher.launching(self)
        if gpu is not None:
            return "cpu" if how is not None or self._named_arch == "c" else self._on_gpu(gpu, assumed)
        if self._named_arch == "c" and how is not None:
            raise ValueError(f"`{self.prim_func.name}` is compiled for the CPU: call it instead of `{how}`")
        if self._named_arch != "c":
            if how == "simulate" or simulation.active_arch():
                return self._build.simulated(Variant(self._arch(), *assumed))
            if how == "offload":
                return _core.offloaded(self._on_gpu(targets.require_gpu(), assumed))
            if not self._follows_arguments and on_host:
                return "cuda (host arrays go to `simulate` or `offload`)"
            if not self._follows_arguments or (not on_host and targets.current_gpu() is not None):
                return self._on_gpu(targets.require_gpu(), assumed)
        return self._build.executable(Variant("c", *assumed), None)

    def _on_gpu(self, gpu: int, assumed: Sequence[bool]) -> _core.Executable:
        machine = targets.arch_of(gpu)
        arch = self._named_arch or machine
        if not targets.runs_on(arch, machine):
            raise RuntimeError(
                f"kernel {self.prim_func.name} is compiled for {arch}, which cuda:{gpu} ({targets.gpu_at(gpu).name}, "
                f'{machine}) cannot run: compile it with target="cuda"'
            )
        return self._build.executable(Variant(arch, *assumed), gpu)


def write_text(path: FilePath, text: str) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)


# Dynamo can follow only a `__call__` that is written in Python.
_core.show_call_as(JITKernel, _call)
