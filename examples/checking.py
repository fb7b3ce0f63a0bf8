"""What the examples share: random inputs, a place to run, and a comparison with NumPy."""

import ml_dtypes  # noqa: F401  (teaches NumPy the names "bfloat16" and "float8_e4m3fn")
import numpy as np

from tilewright.target import gpu_arch

_generator = np.random.default_rng(0)


def normal(*shape: int, dtype: str) -> np.ndarray:
    return _generator.standard_normal(shape, np.float32).astype(dtype)


def place() -> str:
    arch = gpu_arch()
    return f"on the GPU ({arch})" if arch else "in the simulator (no GPU was found)"


def run(kernel, *arrays: np.ndarray):
    """Runs a kernel on NumPy arrays: on the GPU if there is one, else in the simulator."""
    return kernel.offload(*arrays) if gpu_arch() else kernel.simulate(*arrays)


def assert_close(result: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    """Each element may be off by `tolerance` of its own size, plus as much of the size typical of its row."""
    typical = np.sqrt(np.mean(np.square(expected), axis=-1, keepdims=True))
    size = np.abs(expected) + typical + np.finfo(np.float32).tiny
    np.testing.assert_array_less(np.abs(result.astype(np.float32) - expected) / size, tolerance)


def check(what: str, result: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    assert_close(result, expected, tolerance)
    print(f"{what} ran {place()} and agrees with NumPy.")
