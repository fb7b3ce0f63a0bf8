"""Finds NVRTC, in a wheel or a toolkit, and runs it."""

from __future__ import annotations

import dataclasses
import functools
import glob
import os
import re
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence

from tilewright import _core, target
from tilewright.env import env
from tilewright.toolchain import Binary, ToolchainError, refusal

_OLDEST_MAJOR = 12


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
        return sorted(glob.glob(os.path.join(glob.escape(os.path.dirname(self.path)), "libnvrtc-builtins.so.*")))[:1]

    @property
    def _has_own_cache(self) -> bool:
        """From 12.9 it starts the driver to keep a cache there, which would go on serving when ours is turned off."""
        return self.major > 12 or any(name.endswith(".12.9") for name in self._companions)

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
            raise refusal("NVRTC", name, log, remedy if "open source file" in log else "")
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


@functools.cache
def installed() -> list[Nvrtc]:
    """Wheels first, then the toolkit."""
    found = []
    for root in _roots():
        for path in sorted(glob.glob(os.path.join(glob.escape(root), "lib*", "libnvrtc.so.*"))):
            version = re.search(r"\.so\.(\d+)$", path)
            if version and int(version[1]) >= _OLDEST_MAJOR:
                found.append(Nvrtc(path, int(version[1]), root))
    return found


def find() -> Nvrtc:
    """The first NVRTC whose machine code the driver, if there is one, can load."""
    newest = _core.driver_version() // 1000 if target.probe_gpus()[0] else None
    for nvrtc in installed():
        if newest is None or nvrtc.major <= newest:
            return nvrtc
    package = "nvidia-cuda-nvrtc-cu12" if newest == 12 else "nvidia-cuda-nvrtc"
    suiting = "" if newest is None else f" that suits this driver, which runs CUDA {newest},"
    raise ToolchainError(f"no NVRTC{suiting} was found: `pip install {package}`, or set CUDA_HOME to a toolkit")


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
