"""`tilewright doctor`: tries each thing that Tilewright depends on, and says what is missing."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable

from tilewright import _core, cache, target
from tilewright.env import env
from tilewright.errors import UnsupportedError
from tilewright.toolchain import cc, nvrtc


def _nvrtc() -> str:
    arch = target.gpu_arch() or target.ARCH_WITHOUT_GPU
    compiler = nvrtc.find(arch)
    compiler.compile("__global__ void probe() {}", "probe", arch, [])
    return f"{compiler.version[0]}.{compiler.version[1]} at {compiler.path} compiles for {arch}"


def _headers() -> str:
    compiler = nvrtc.find()
    try:
        compiler.compile("#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n", "probe", "sm_80", [])
    except RuntimeError:
        raise RuntimeError("only imported CUDA source needs them: pip install 'tilewright[headers]'") from None
    return compiler.include_folders()[0]


def _nvdisasm() -> str:
    path = nvrtc.find_nvdisasm()
    if path is None:
        raise RuntimeError("only show_sass needs it: pip install nvidia-cuda-nvdisasm")
    return path


def _gpus() -> str:
    gpus, why_none = target.probe_gpus()
    if not gpus:
        raise RuntimeError(
            f"{why_none}. Kernels can still be compiled, explained and simulated. To run them, install NVIDIA's "
            "driver, see that nvidia-smi works, and that CUDA_VISIBLE_DEVICES hides nothing"
        )
    major, rest = divmod(_core.driver_version(), 1000)
    found = f"{', '.join(map(_describe_gpu, range(len(gpus))))}; the driver runs CUDA {major}.{rest // 10}"
    if target.gpu_arch() is None:
        raise RuntimeError(f"{found}. Kernels can still be compiled, explained, simulated and run on the CPU")
    return found


def _describe_gpu(index: int) -> str:
    gpu = target.gpu_at(index)
    try:
        return f"cuda:{index} {gpu.name} ({target.arch_of(index)}, {gpu.sm_count} multiprocessors)"
    except UnsupportedError:
        return f"cuda:{index} {gpu.name} (sm_{gpu.sm}, which is not supported)"


def _c_compiler() -> str:
    compiler = cc.find()
    compiler.compile("int probe(void) { return 0; }", "probe", "c", [])
    return compiler.command[0]


def _torch() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeError("the profiler and the autotuner need it: pip install torch") from None


def _cache() -> str:
    if not env.is_cache_enabled():
        raise RuntimeError("TILELANG_DISABLE_CACHE turns it off: unset that")
    if not cache.disk().write(cache.make_key("the doctor's trial"), []):
        raise RuntimeError(f"{cache.folder()} is full or read-only, or others can write to it: set TILELANG_CACHE_DIR")
    return cache.folder()


#: Each check, and whether no GPU kernel can be compiled without it.
_CHECKS: list[tuple[str, Callable[[], str], bool]] = [
    ("GPUs", _gpus, False),
    ("NVRTC", _nvrtc, True),
    ("CUDA headers", _headers, False),
    ("nvdisasm", _nvdisasm, False),
    ("C compiler", _c_compiler, False),
    ("torch", _torch, False),
    ("disk cache", _cache, False),
]


def examine() -> int:
    """Prints a line for each check. The exit status is 1 if something essential is missing."""
    status = 0
    for name, check, is_essential in _CHECKS:
        try:
            print(f"ok       {name}: {check()}")
        except RuntimeError as error:
            print(f"missing  {name}: {error}")
            status |= is_essential
    return status
