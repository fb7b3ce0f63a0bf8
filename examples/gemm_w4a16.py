"""C = A @ W^T for a few rows of float16 and 4-bit weights, with a scale for each 128 of them.

The product is computed transposed: the weights are unpacked straight into the registers that the tensor cores read,
and the few rows become the instruction's narrow side.
"""

import numpy as np
from checking import check, normal, run

import tilelang
import tilelang.language as T

GROUP = 128
ZERO_POINT = 8


def gemm_w4a16(M: int, N: int, K: int, block_M: int = 16, block_N: int = 64, stages: int = 4, threads: int = 128):
    """A byte of `Packed` holds two weights, the even one in its low half."""
    groups = T.ceildiv(K, GROUP)

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), T.float16),
        Packed: T.Tensor((N, K // 2), T.uint8),
        Scale: T.Tensor((groups, N), T.float16),
        C: T.Tensor((M, N), T.float16),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_tile = T.alloc_shared((block_M, GROUP), T.float16)
            packed = T.alloc_shared((block_N, GROUP // 2), T.uint8)
            scale = T.alloc_shared((block_N,), T.float16)
            weights = T.alloc_fragment((block_N, GROUP), T.float16)
            part = T.alloc_fragment((block_N, block_M), T.float32)
            total = T.alloc_fragment((block_N, block_M), T.float32)

            T.clear(total)
            for group in T.Pipelined(groups, num_stages=stages):
                T.copy(A[by * block_M, group * GROUP], A_tile)
                T.copy(Packed[bx * block_N, group * GROUP // 2], packed)
                T.copy(Scale[group, bx * block_N : (bx + 1) * block_N], scale)
                for n, k in T.Parallel(block_N, GROUP):
                    # The float16 with the bits 0x6400 + q is 1024 + q, which spares a conversion.
                    bits = T.uint16(packed[n, k // 2] >> (k % 2 * 4) & 15 | 0x6400)
                    weights[n, k] = T.reinterpret(bits, T.float16) - (1024 + ZERO_POINT)
                T.gemm(weights, A_tile, part, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=True)
                for n, m in T.Parallel(block_N, block_M):
                    total[n, m] += part[n, m] * scale[n]
            for n, m in T.Parallel(block_N, block_M):
                C[by * block_M + m, bx * block_N + n] = total[n, m]

    return matmul


def reference(a: np.ndarray, packed: np.ndarray, scale: np.ndarray) -> np.ndarray:
    levels = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1).astype(np.float32) - ZERO_POINT
    return a.astype(np.float32) @ (levels.T * scale.repeat(GROUP, axis=0)[: a.shape[1]])


if __name__ == "__main__":
    a, scale = normal(5, 512, dtype="float16"), normal(4, 200, dtype="float16")
    packed = np.random.default_rng(0).integers(256, size=(200, 256), dtype=np.uint8)
    kernel = tilelang.compile(gemm_w4a16(5, 200, 512), out_idx=-1, target="cuda")
    check("A 5 x 200 x 512 GEMM with 4-bit weights", run(kernel, a, packed, scale), reference(a, packed, scale), 2**-10)
