"""RMSNorm: each row divided by its root mean square, and each column multiplied by a weight."""

import numpy as np
from checking import check, normal, run

import tilelang
import tilelang.language as T

EPSILON = 1e-6


def rms_norm(
    rows: int, columns: int, dtype: str = "bfloat16", block_rows: int = 1, threads: int = 128, in_shared: bool = False
):
    """Rows too long for several blocks to fit in an SM's registers can wait `in_shared` memory instead."""

    @T.prim_func
    def normalize(
        X: T.Tensor((rows, columns), dtype), Weight: T.Tensor((columns,), dtype), Y: T.Tensor((rows, columns), dtype)
    ):
        with T.Kernel(T.ceildiv(rows, block_rows), threads=threads) as bx:
            x = (T.alloc_shared if in_shared else T.alloc_fragment)((block_rows, columns), dtype)
            squares = T.alloc_fragment((block_rows, columns), T.float32)
            factor = T.alloc_fragment((block_rows,), T.float32)

            T.copy(X[bx * block_rows, 0], x)
            for i, j in T.Parallel(block_rows, columns):
                squares[i, j] = T.float32(x[i, j]) * x[i, j]
            T.reduce_sum(squares, factor, dim=1)
            for i in T.Parallel(block_rows):
                factor[i] = T.rsqrt(factor[i] / columns + EPSILON)
            for i, j in T.Parallel(block_rows, columns):
                Y[bx * block_rows + i, j] = x[i, j] * factor[i] * Weight[j]

    return normalize


def rms_norm_backward(rows: int, columns: int, dtype: str = "bfloat16", block_rows: int = 16):
    """Each block sums its own rows' share of dWeight, and a second kernel adds the shares, always in one order."""
    blocks = T.ceildiv(rows, block_rows)

    @T.prim_func
    def gradients(
        X: T.Tensor((rows, columns), dtype),
        Weight: T.Tensor((columns,), dtype),
        dY: T.Tensor((rows, columns), dtype),
        dX: T.Tensor((rows, columns), dtype),
        dWeight: T.Tensor((columns,), dtype),
    ):
        Shares = T.alloc_global((blocks, columns), T.float32)

        with T.Kernel(blocks, threads=128) as bx:
            x = T.alloc_fragment((block_rows, columns), T.float32)
            d_y = T.alloc_fragment((block_rows, columns), T.float32)
            terms = T.alloc_fragment((block_rows, columns), T.float32)
            factor = T.alloc_fragment((block_rows,), T.float32)
            overlap = T.alloc_fragment((block_rows,), T.float32)
            share = T.alloc_fragment((columns,), T.float32)

            T.copy(X[bx * block_rows, 0], x)
            T.copy(dY[bx * block_rows, 0], d_y)
            for i, j in T.Parallel(block_rows, columns):
                terms[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(terms, factor, dim=1)
            for i in T.Parallel(block_rows):
                factor[i] = T.rsqrt(factor[i] / columns + EPSILON)
            for i, j in T.Parallel(block_rows, columns):
                x[i, j] *= factor[i]
                terms[i, j] = d_y[i, j] * x[i, j]
            T.reduce_sum(terms, share, dim=0)
            T.copy(share, Shares[bx, :])

            for i, j in T.Parallel(block_rows, columns):
                terms[i, j] *= Weight[j]
            T.reduce_sum(terms, overlap, dim=1)
            for i, j in T.Parallel(block_rows, columns):
                dX[bx * block_rows + i, j] = (d_y[i, j] * Weight[j] - x[i, j] * overlap[i] / columns) * factor[i]

        with T.Kernel(T.ceildiv(columns, 128), threads=128) as bx:
            total = T.alloc_fragment((128,), T.float32)
            T.clear(total)
            for block in T.serial(blocks):
                for j in T.Parallel(128):
                    total[j] += Shares[block, bx * 128 + j]
            T.copy(total, dWeight[bx * 128])

    return gradients


def reference(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    x = x.astype(np.float32)
    return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + EPSILON) * weight.astype(np.float32)


if __name__ == "__main__":
    x, weight = normal(37, 1024, dtype="bfloat16"), normal(1024, dtype="bfloat16")
    kernel = tilelang.compile(rms_norm(*x.shape), out_idx=-1, target="cuda")
    check("An RMSNorm of 37 x 1024", run(kernel, x, weight), reference(x, weight), 2**-8)
