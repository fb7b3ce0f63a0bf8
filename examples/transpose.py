"""Y = X^T. A tile turns in shared memory, so that both the reads and the writes run along rows."""

import numpy as np
from checking import check, normal, run

import tilelang
import tilelang.language as T


def transpose(rows: int, columns: int, dtype: str = "bfloat16", block: int = 64, threads: int = 128):
    @T.prim_func
    def turn(X: T.Tensor((rows, columns), dtype), Y: T.Tensor((columns, rows), dtype)):
        with T.Kernel(T.ceildiv(columns, block), T.ceildiv(rows, block), threads=threads) as (bx, by):
            tile = T.alloc_shared((block, block), dtype)
            T.copy(X[by * block, bx * block], tile)
            for j, i in T.Parallel(block, block):
                Y[bx * block + j, by * block + i] = tile[i, j]

    return turn


def reference(x: np.ndarray) -> np.ndarray:
    return x.T.astype(np.float32)


if __name__ == "__main__":
    x = normal(200, 136, dtype="bfloat16")
    kernel = tilelang.compile(transpose(*x.shape), out_idx=-1, target="cuda")
    check("A transpose of 200 x 136", run(kernel, x), reference(x), 2**-24)
