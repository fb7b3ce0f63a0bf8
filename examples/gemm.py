"""C = A @ B on the tensor cores.

The program says only which tiles meet. The compiler picks the instructions, the layouts and the overlap of loads
with products: TMA, wgmma and a producer warp on an H100; cp.async, ldmatrix and mma.sync elsewhere.
"""

import numpy as np
from checking import check, normal, run

import tilelang
import tilelang.language as T


def gemm(
    M: int,
    N: int,
    K: int,
    dtype: str = "float16",
    transpose_B: bool = True,
    out_dtype: str | None = None,
    block_M: int = 128,
    block_N: int = 256,
    block_K: int = 64,
    stages: int = 3,
    threads: int = 256,
):
    """B is stored as (N, K) if `transpose_B`, like the weights of a linear layer, and as (K, N) if not."""
    B_shape, B_tile_shape = ((N, K), (block_N, block_K)) if transpose_B else ((K, N), (block_K, block_N))
    out_dtype = out_dtype or dtype

    @T.prim_func
    def matmul(A: T.Tensor((M, K), dtype), B: T.Tensor(B_shape, dtype), C: T.Tensor((M, N), out_dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_tile = T.alloc_shared((block_M, block_K), dtype)
            B_tile = T.alloc_shared(B_tile_shape, dtype)
            total = T.alloc_fragment((block_M, block_N), T.float32)

            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, step * block_K], A_tile)
                if transpose_B:
                    T.copy(B[bx * block_N, step * block_K], B_tile)
                else:
                    T.copy(B[step * block_K, bx * block_N], B_tile)
                T.gemm(A_tile, B_tile, total, transpose_B=transpose_B)
            T.copy(total, C[by * block_M, bx * block_N])

    return matmul


def reference(a: np.ndarray, b: np.ndarray, transpose_B: bool = True) -> np.ndarray:
    return a.astype(np.float32) @ (b.T if transpose_B else b).astype(np.float32)


if __name__ == "__main__":
    a, b = normal(300, 200, dtype="float16"), normal(520, 200, dtype="float16")
    kernel = tilelang.compile(gemm(300, 520, 200, stages=2), out_idx=-1, target="cuda")
    check("A 300 x 520 x 200 GEMM", run(kernel, a, b), reference(a, b), 2**-10)
