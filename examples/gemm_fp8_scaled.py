"""C = A @ B^T in float8_e4m3fn, with a scale for each 1 x 128 of A and each 128 x 128 of B. Needs sm_89 or later.

Each step's product is scaled and added in float32, which also keeps the tensor cores' short sums from losing bits.
"""

import numpy as np
from checking import check, normal, run

import tilelang
import tilelang.language as T

GROUP = 128


def gemm_fp8_scaled(M: int, N: int, K: int, block_M: int = 128, stages: int = 3, threads: int = 256):
    groups, fp8 = T.ceildiv(K, GROUP), T.float8_e4m3fn

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), fp8),
        B: T.Tensor((N, K), fp8),
        A_scale: T.Tensor((groups, M), T.float32),
        B_scale: T.Tensor((groups, T.ceildiv(N, GROUP)), T.float32),
        C: T.Tensor((M, N), T.bfloat16),
    ):
        with T.Kernel(T.ceildiv(N, GROUP), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_tile = T.alloc_shared((block_M, GROUP), fp8)
            B_tile = T.alloc_shared((GROUP, GROUP), fp8)
            scale = T.alloc_fragment((block_M,), T.float32)
            part = T.alloc_fragment((block_M, GROUP), T.float32)
            total = T.alloc_fragment((block_M, GROUP), T.float32)

            T.clear(total)
            for group in T.Pipelined(groups, num_stages=stages):
                T.copy(A[by * block_M, group * GROUP], A_tile)
                T.copy(B[bx * GROUP, group * GROUP], B_tile)
                for i in T.Parallel(block_M):
                    scale[i] = A_scale[group, by * block_M + i] * B_scale[group, bx]
                T.gemm(A_tile, B_tile, part, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=True)
                for i, j in T.Parallel(block_M, GROUP):
                    total[i, j] += part[i, j] * scale[i]
            T.copy(total, C[by * block_M, bx * GROUP])

    return matmul


def reference(a: np.ndarray, b: np.ndarray, a_scale: np.ndarray, b_scale: np.ndarray) -> np.ndarray:
    N, K = b.shape
    left = a.astype(np.float32) * a_scale.repeat(GROUP, axis=0)[:K].T
    return left @ (b.astype(np.float32).T * b_scale.repeat(GROUP, axis=0).repeat(GROUP, axis=1)[:K, :N])


if __name__ == "__main__":
    inputs = [normal(rows, 384, dtype="float8_e4m3fn") for rows in (200, 264)]
    inputs += [normal(3, columns, dtype="float32") for columns in (200, 3)]
    kernel = tilelang.compile(gemm_fp8_scaled(200, 264, 384), out_idx=-1, target="cuda")
    check("A scaled 200 x 264 x 384 fp8 GEMM", run(kernel, *inputs), reference(*inputs), 2**-7)
