"""Runs a kernel that is written in thread IR, on a GPU or in the simulator, and compares what it wrote."""

import dataclasses
import hashlib
import pathlib
import re

import ml_dtypes
import numpy as np

from tilewright import _core
from tilewright.toolchain import nvrtc

ARCH = "sm_90a"
RECORDING = pathlib.Path(__file__).with_name("h100.npz")
FORMAT_VERSION = 1

_EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, 448.0, 465.0, 65504.0, 65520.0, 3e9, -3e9, 1e19, 1e-7, 1e-40]


def _numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def _values(kind, dtype, count, random):
    """The recording depends on each draw from `random`, even one that goes unused."""
    if kind == "bits":
        values = random.randint(0, 256, count * dtype.itemsize).astype(np.uint8)
        if dtype.itemsize == 1:  # A byte can take each of its values.
            values = np.resize(random.permutation(256).astype(np.uint8), count)
        return values.view(dtype)
    if kind == "small":  # Sums of their products are exact.
        return random.randint(0 if dtype.kind == "u" else -3, 4, count).astype(dtype)
    if kind == "unit":
        return random.uniform(0.01, 0.99, count).astype(dtype)
    values = random.standard_normal(count)
    if kind == "wide":
        values = np.ldexp(values, random.randint(-12, 13, count))
        edges = [*_EDGES, np.inf, -np.inf, np.nan] * 3
        values[random.permutation(count)[: len(edges)]] = edges
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def _agree(ours, theirs, tolerance):
    """Element by element. No tolerance brings a number close to an infinity."""
    bits = f"u{ours.itemsize}"
    with np.errstate(all="ignore"):
        a, b = ours.astype(np.float64), theirs.astype(np.float64)
        is_same = (ours.view(bits) == theirs.view(bits)) | (np.isnan(a) & np.isnan(b))
        is_close = np.isfinite(b) & (np.abs(a - b) <= tolerance * np.maximum(np.abs(b), 1))
    return is_same | is_close if tolerance else is_same


class _Launcher(_core.Launcher):
    def __init__(self, names, executable):
        super().__init__("fidelity", names, [])
        self._loaded = executable

    def _executable(self, *_):
        return self._loaded


@dataclasses.dataclass(frozen=True)
class Case:
    """Tensors whose names start with `out` are compared: bit for bit, but for NaNs, unless there is a `tolerance`."""

    name: str
    params: str
    body: str
    inputs: str = "bits"  #: Or "small" integers, the "unit" interval, "normal", or "wide" with special values.
    threads: int = 32
    grid: str = "1"
    attributes: str = "shared_bytes 1024"
    tolerance: float = 0.0  #: Of a result, or of 1 if the result is smaller.

    @property
    def tensors(self):
        return re.findall(r"(\w+): (\w+)\[(\d+)\]", self.params)

    @property
    def text(self):
        buffers = ", ".join(name for name, _, _ in self.tensors)
        return (
            f"function fidelity({self.params}) {{\n"
            f"kernel fidelity(bx < {self.grid}) threads(tid < {self.threads}) {self.attributes} {{\n"
            f"buffers {buffers}\n{self.body}\n}}\n}}"
        )

    def key(self, tensor):
        """A recording counts only for the very kernel that made it."""
        digest = hashlib.sha256(" ".join([self.inputs, *self.text.split()]).encode()).hexdigest()[:12]
        return f"{self.name}/{digest}/{tensor}"

    def simulate(self):
        return self._run(_core.load_in_simulator(self._function(), [], _core.Target.cuda(ARCH)))

    def compile(self):
        source = _core.emit_cuda(self._function(), _core.Target.cuda(ARCH))
        return nvrtc.find().compile(source, self.name, ARCH, []).code

    def record(self):
        """The bytes that it writes on a GPU, by key."""
        outputs = self._run(_core.offloaded(_core.load_on_gpu(self._function(), [], self.compile(), 0)))
        return {self.key(name): array.view(np.uint8) for name, array in outputs.items()}

    def _function(self):
        return _core.parse_function(self.text)

    def _run(self, executable):
        random = np.random.RandomState(0)  # The one generator whose stream NumPy will never change.
        arrays = {
            name: _values("small" if name.startswith("out") else self.inputs, _numpy_type(dtype), int(count), random)
            for name, dtype, count in self.tensors
        }
        _Launcher(list(arrays), executable)._launch(tuple(arrays.values()))
        return {name: array for name, array in arrays.items() if name.startswith("out")}

    def differences(self, simulated, recorded):
        """A line for each tensor that differs. `recorded` holds bytes, by key."""
        for name, ours in simulated.items():
            if self.key(name) not in recorded:
                yield f"{self.name} is not recorded: on an H100, run `python -m fidelity` in tests/python"
                return
            theirs = recorded[self.key(name)].view(ours.dtype)
            same = _agree(ours, theirs, self.tolerance)
            if not same.all():
                at = int(np.argmin(same))
                line = next((line.strip() for line in self.body.splitlines() if f"{name}[" in line), name)
                yield f"{self.name}: {(~same).sum()} differ, first [{at}] {ours[at]}, not {theirs[at]}: {line}"
