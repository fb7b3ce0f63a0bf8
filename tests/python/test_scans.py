"""Running sums and maxima, whether a thread or several lanes take each line."""

import numpy as np
import pytest

import tilelang.language as T


@pytest.mark.parametrize(
    ("shape", "dim", "reverse", "space", "dtype", "by_shuffles"),
    [
        ((1000,), 0, False, "shared", "float32", True),
        ((77,), 0, True, "fragment", "int32", True),
        ((3, 50), 1, True, "shared", "float16", True),
        ((20, 13), 0, False, "fragment", "float32", True),
        ((2, 3, 9), 2, False, "shared", "int64", True),
        ((64, 12), 1, False, "fragment", "float32", False),
    ],
)
def test_scans(device, shape, dim, reverse, space, dtype, by_shuffles):
    allocate = getattr(T, f"alloc_{space}")

    @T.prim_func
    def main(X: T.Tensor(shape, dtype), Sums: T.Tensor(shape, dtype), Peaks: T.Tensor(shape, dtype)):
        with T.Kernel(1, threads=256):
            tile, peaks = allocate(shape, dtype), allocate(shape, dtype)
            with T.ws(1):
                T.copy(X, tile)
                T.cummax(tile, peaks, dim=dim, reverse=reverse)
                T.cumsum(tile, dim=dim, reverse=reverse)
                T.copy(tile, Sums)
                T.copy(peaks, Peaks)

    x = (np.random.default_rng(0).integers(-9, 9, shape) - 5).astype(dtype)
    kernel = device.kernel(main, [1, 2])
    sums, peaks = device.run(kernel, x)
    order = (lambda array: np.flip(array, dim)) if reverse else (lambda array: array)
    assert (sums == order(np.cumsum(order(x), dim))).all()
    assert (peaks == order(np.maximum.accumulate(order(x), dim))).all()
    assert ("__shfl_up_sync" in kernel.get_kernel_source()) == by_shuffles
