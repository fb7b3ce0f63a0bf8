"""The softmax of each row. A block holds whole rows, so memory is read and written once."""

import math

import numpy as np
from checking import check, normal, run

import tilelang
import tilelang.language as T


def softmax(
    rows: int, columns: int, dtype: str = "bfloat16", block_rows: int = 1, threads: int = 128, in_shared: bool = False
):
    """Rows too long for several blocks to fit in an SM's registers can wait `in_shared` memory instead."""

    def weight(value, peak):
        return T.exp2((value - peak) * math.log2(math.e))

    @T.prim_func
    def softmax_rows(X: T.Tensor((rows, columns), dtype), Y: T.Tensor((rows, columns), dtype)):
        T.annotate_pass_configs({tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
        with T.Kernel(T.ceildiv(rows, block_rows), threads=threads) as bx:
            row = (T.alloc_shared if in_shared else T.alloc_fragment)((block_rows, columns), dtype)
            x = T.alloc_fragment((block_rows, columns), T.float32)
            peak = T.alloc_fragment((block_rows,), T.float32)
            mass = T.alloc_fragment((block_rows,), T.float32)

            T.copy(X[bx * block_rows, 0], row)
            T.copy(row, x)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(block_rows, columns):
                x[i, j] = weight(row[i, j], peak[i])
            T.reduce_sum(x, mass, dim=1)
            for i, j in T.Parallel(block_rows, columns):
                Y[bx * block_rows + i, j] = (weight(row[i, j], peak[i]) if in_shared else x[i, j]) / mass[i]

    return softmax_rows


def reference(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float32)
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


if __name__ == "__main__":
    x = normal(37, 1024, dtype="bfloat16")
    kernel = tilelang.compile(softmax(*x.shape), out_idx=-1, target="cuda")
    check("A softmax of 37 x 1024", run(kernel, x), reference(x), 2**-8)
