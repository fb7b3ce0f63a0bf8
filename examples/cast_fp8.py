"""Quantises each row to float8_e4m3fn, with a scale that maps its greatest magnitude to the format's."""

import numpy as np
from checking import check, normal, run

import tilelang
import tilelang.language as T

LARGEST = 448.0
LEAST_PEAK = 1e-4  # Keeps a row of zeros from dividing by zero.


def cast_fp8(
    rows: int, columns: int, dtype: str = "bfloat16", block_rows: int = 1, threads: int = 128, in_shared: bool = False
):
    """Rows too long for several blocks to fit in an SM's registers can wait `in_shared` memory instead."""

    @T.prim_func
    def quantize(
        X: T.Tensor((rows, columns), dtype),
        Y: T.Tensor((rows, columns), T.float8_e4m3fn),
        Scale: T.Tensor((rows,), T.float32),
    ):
        with T.Kernel(T.ceildiv(rows, block_rows), threads=threads) as bx:
            row = (T.alloc_shared if in_shared else T.alloc_fragment)((block_rows, columns), dtype)
            x = T.alloc_fragment((block_rows, columns), T.float32)
            peak = T.alloc_fragment((block_rows,), T.float32)
            gain = T.alloc_fragment((block_rows,), T.float32)

            T.copy(X[bx * block_rows, 0], row)
            T.copy(row, x)
            T.reduce_absmax(x, peak, dim=1)
            for i in T.Parallel(block_rows):
                gain[i] = LARGEST / T.max(peak[i], LEAST_PEAK)
                Scale[bx * block_rows + i] = T.max(peak[i], LEAST_PEAK) / LARGEST
            for i, j in T.Parallel(block_rows, columns):
                Y[bx * block_rows + i, j] = row[i, j] * gain[i]

    return quantize


def dequantize(y: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return y.astype(np.float32) * scale[:, None]


if __name__ == "__main__":
    x = normal(37, 1024, dtype="bfloat16")
    kernel = tilelang.compile(cast_fp8(*x.shape), out_idx=[1, 2], target="cuda")
    check("A cast of 37 x 1024 to fp8", dequantize(*run(kernel, x)), x.astype(np.float32), 2**-4)
