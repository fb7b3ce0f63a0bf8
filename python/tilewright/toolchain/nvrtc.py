"""Finds NVRTC, in a wheel or a toolkit, and runs it."""

from __future__ import annotations

import dataclasses
import functools
import glob
import os
import re
import sys
import threading
import warnings
import zlib
from collections.abc import Iterator, Sequence

from tilewright import _core, target
from tilewright.env import env
from tilewright.errors import KernelWarning
from tilewright.toolchain import Binary, ToolchainError, refusal
from tilewright.toolchain.miscompiles import has_merged_clamp

_UNOPTIMISED = "--ptxas-options=-O0"

Version = tuple[int, int]

_OLDEST_MAJOR = 12
#: The first NVRTC that knows each architecture, where that is after 12.0.
_FIRST_FOR_SM: dict[int, Version] = {
    88: (13, 0),
    100: (12, 8),
    101: (12, 8),
    103: (12, 9),
    107: (13, 0),
    110: (13, 0),
    120: (12, 8),
    121: (12, 9),
}
_FIRST_FOR_FAMILIES: Version = (12, 9)
_FIRST_FOR_FP8_MMA: Version = (12, 4)


@dataclasses.dataclass(frozen=True)
class Nvrtc:
    path: str
    major: int
    root: str  #: Holds `include`.

    @functools.cached_property
    def identity(self) -> str:
        """Tells one build from another without loading it: the head of the file has its build id and symbol table."""
        with open(self.path, "rb") as library:
            return f"nvrtc {self.major} {os.path.getsize(self.path)} {zlib.crc32(library.read(1 << 16))}"

    @functools.cached_property
    def _companions(self) -> list[str]:
        """NVRTC opens this library by name alone, which finds it only if it is already loaded."""
        folder = glob.escape(os.path.dirname(self.path))
        return sorted(glob.glob(os.path.join(folder, f"libnvrtc-builtins.so.{self.major}.*")))[:1]

    @functools.cached_property
    def version(self) -> Version:
        """Only the companion's name tells the minor version without loading anything."""
        minor = re.search(r"\.so\.\d+\.(\d+)[\d.]*$", "".join(self._companions))
        return self.major, int(minor[1]) if minor else 0

    @property
    def _has_own_cache(self) -> bool:
        """From 12.9 it starts the driver to keep a cache there, which would go on serving when ours is turned off."""
        return self.version >= (12, 9)

    def include_folders(self) -> list[str]:
        """A toolkit of the same major version has every header; wheels may have only some."""
        toolkits = [other.root for other in installed() if other.major == self.major and other.root == env.CUDA_HOME]
        wheels = glob.glob(os.path.join(glob.escape(os.path.dirname(self.root)), "cu*_*")) if self.major == 12 else []
        roots = dict.fromkeys([*toolkits, self.root, *wheels])
        folders = (os.path.join(root, folder) for root in roots for folder in ("include", "include/cccl"))
        return [folder for folder in folders if os.path.isdir(folder)]

    def compile(self, source: str, name: str, arch: str, flags: Sequence[str]) -> Binary:
        options = [f"--gpu-architecture={arch}", "--ptxas-options=-v", *flags]
        if self._has_own_cache:
            options.append("--no-cache")
        if not any(flag.startswith("--std") for flag in flags):
            options.append("--std=c++17")
        if "#include" in source or any(flag.startswith("--pre-include") for flag in flags):
            options += [f"-I{folder}" for folder in self.include_folders()]
        # NVRTC copies the names of files into PTX without escaping their quotes.
        source = re.sub(r'(?m)^(#line \d+ ")(.*)"$', lambda line: line[1] + line[2].replace('\\"', "'") + '"', source)
        result = self._run(source, name.replace('"', "'") + ".cu", options)
        log = result.log.decode(errors="replace")
        if not result.succeeded:
            remedy = "CUDA's headers come with a toolkit, or with `pip install 'tilewright[headers]'`"
            if 'source file "tl_templates' in log or 'source file "cut' in log:
                remedy = "TileLang's and CUTLASS's headers are not part of Tilewright: give their folders with -I"
            raise refusal("NVRTC", name, log, remedy if "open source file" in log else "")
        if has_merged_clamp(result.cubin, arch) and _UNOPTIMISED not in flags:
            warnings.warn(
                f"ptxas miscompiles a comparison of a clamped integer in `{name}`, so it is compiled without ptxas's "
                "optimiser. For full speed, test the value before it is clamped",
                KernelWarning,
                stacklevel=2,
            )
            return self.compile(source, name, arch, [*flags, _UNOPTIMISED])
        return Binary(result.cubin, log, result.ptx.decode(errors="replace"))

    def _run(self, *arguments: object) -> _core.NvrtcResult:
        run = functools.partial(_core.run_nvrtc, [*self._companions, self.path], *arguments)
        seconds = env.TILELANG_COMPILE_TIMEOUT_SECONDS
        if seconds <= 0:
            return run()
        results: list[_core.NvrtcResult] = []
        worker = threading.Thread(target=lambda: results.append(run()), daemon=True)
        worker.start()
        worker.join(seconds)
        if not results:
            raise ToolchainError(f"NVRTC did not finish in TILELANG_COMPILE_TIMEOUT_SECONDS = {seconds:g}")
        return results[0]


def _roots() -> Iterator[str]:
    for site in sys.path:
        yield from sorted(glob.glob(os.path.join(glob.escape(site), "nvidia", "cu*")))
    if env.CUDA_HOME:
        yield env.CUDA_HOME


def _in_folder(folder: str) -> Iterator[Nvrtc]:
    for path in sorted(glob.glob(os.path.join(folder, "libnvrtc.so.*"))):
        version = re.search(r"\.so\.(\d+)$", path)
        if version and int(version[1]) >= _OLDEST_MAJOR:
            yield Nvrtc(path, int(version[1]), os.path.dirname(os.path.dirname(path)))


@functools.cache
def installed() -> list[Nvrtc]:
    """Wheels first, then the toolkit."""
    return [nvrtc for root in _roots() for nvrtc in _in_folder(os.path.join(glob.escape(root), "lib*"))]


@functools.cache
def _chosen(choice: str) -> list[Nvrtc]:
    """Those of a version, such as 12 or 12.8, or else in a library's file, its folder or the folder above."""
    if re.fullmatch(r"\d+(\.\d+)?", choice):
        found = [nvrtc for nvrtc in installed() if f"{_dotted(nvrtc.version)}.".startswith(f"{choice}.")]
    else:
        path = os.path.abspath(choice)
        folder = glob.escape(os.path.dirname(path) if os.path.isfile(path) else path)
        found = [*_in_folder(folder), *_in_folder(os.path.join(folder, "lib*"))]
        found = [nvrtc for nvrtc in found if os.path.isdir(path) or os.path.samefile(nvrtc.path, path)]
    if not found:
        raise ToolchainError(f"TILEWRIGHT_NVRTC is {choice}, but there is no such NVRTC. {_inventory(installed())}")
    return found


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def _inventory(compilers: Sequence[Nvrtc]) -> str:
    return "Found: " + (", ".join(f"{_dotted(nvrtc.version)} at {nvrtc.path}" for nvrtc in compilers) or "none")


def _need(arch: str | None, source: str) -> tuple[Version, str]:
    """The oldest version that will do, and what for."""
    needs = [((_OLDEST_MAJOR, 0), "")]
    if arch is not None:
        needs.append((_FIRST_FOR_SM.get(target.machine(arch).sm, (0, 0)), arch))
        needs += [(_FIRST_FOR_FAMILIES, arch)] * arch.endswith("f")
    if re.search(r"\bmma\.sync\S*\.e[45]m[23]", source):
        needs.append((_FIRST_FOR_FP8_MMA, "an fp8 product"))
    return max(needs, key=lambda need: need[0])


def find(arch: str | None = None, source: str = "") -> Nvrtc:
    """The first NVRTC that can compile `source` for `arch`, and whose machine code the driver, if any, can load."""
    choice = env.TILEWRIGHT_NVRTC
    offered = _chosen(choice) if choice else installed()
    # Whoever chooses may be building for another machine.
    newest = _core.driver_version() // 1000 if not choice and target.probe_gpus()[0] else None
    loadable = [nvrtc for nvrtc in offered if newest is None or nvrtc.major <= newest]
    oldest, purpose = _need(arch, source)
    for nvrtc in loadable:
        if nvrtc.version >= oldest:
            return nvrtc
    package = "nvidia-cuda-nvrtc-cu12" if newest == 12 else "nvidia-cuda-nvrtc"
    install = f"pip install {'-U ' * bool(loadable)}{package}"
    remedy = "change TILEWRIGHT_NVRTC" if choice else f"`{install}`, or set CUDA_HOME to a toolkit"
    if newest is not None and newest < oldest[0]:
        remedy = f"it also needs a driver for CUDA {oldest[0]}, and this one runs CUDA {newest}"
    if loadable:
        raise ToolchainError(f"{purpose} needs NVRTC {_dotted(oldest)} or later: {remedy}. {_inventory(offered)}")
    suiting = "" if newest is None else f" that suits this driver, which runs CUDA {newest},"
    raise ToolchainError(f"no NVRTC{suiting} was found: {remedy}")


def is_available(arch: str, source: str = "") -> bool:
    try:
        find(arch, source)
    except ToolchainError:
        return False
    return True


def find_nvdisasm() -> str | None:
    import shutil

    return shutil.which("nvdisasm") or shutil.which("nvdisasm", path=os.pathsep.join(f"{r}/bin" for r in _roots()))


def disassemble(cubin: bytes) -> str:
    import subprocess
    import tempfile

    nvdisasm = find_nvdisasm()
    if nvdisasm is None:
        raise ToolchainError("SASS is read by nvdisasm, which was not found: `pip install nvidia-cuda-nvdisasm`")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([nvdisasm, "--print-code", "--print-line-info-inline", file.name], text=True)
