"""O = softmax(Q @ K^T / sqrt(size)) @ V, full or causal, without ever storing the scores.

A block owns a tile of queries and walks the keys. It keeps each row's greatest score so far, and rescales what it has
summed whenever that grows.
"""

import math

import numpy as np
from checking import check, normal, run

import tilelang
import tilelang.language as T


def attention(
    batch: int,
    heads: int,
    length: int,
    size: int,
    causal: bool = False,
    dtype: str = "float16",
    block_M: int = 128,
    block_N: int = 128,
    stages: int = 2,
    threads: int = 256,
    for_training: bool = False,
):
    """`for_training` adds the output that the backward pass needs: the logarithm of each softmax's denominator."""
    shape = (batch, heads, length, size)
    scale = math.log2(math.e) / math.sqrt(size)  # The hardware's exponential is a power of two.
    whole_rows = T.GemmWarpPolicy.FullRow

    @T.macro
    def walk_keys(Q, K, V, Out, LogMass):
        T.annotate_pass_configs({tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
        with T.Kernel(T.ceildiv(length, block_M), heads, batch, threads=threads) as (bx, head, sample):
            Q_tile = T.alloc_shared((block_M, size), dtype)
            K_tile = T.alloc_shared((block_N, size), dtype)
            V_tile = T.alloc_shared((block_N, size), dtype)
            scores = T.alloc_fragment((block_M, block_N), T.float32)
            weights = T.alloc_fragment((block_M, block_N), dtype)
            total = T.alloc_fragment((block_M, size), T.float32)
            peak = T.alloc_fragment((block_M,), T.float32)
            old_peak = T.alloc_fragment((block_M,), T.float32)
            shrink = T.alloc_fragment((block_M,), T.float32)
            mass = T.alloc_fragment((block_M,), T.float32)
            new_mass = T.alloc_fragment((block_M,), T.float32)

            T.copy(Q[sample, head, bx * block_M : (bx + 1) * block_M, :], Q_tile)
            T.clear(total)
            T.clear(mass)
            T.fill(peak, -T.infinity(T.float32))

            keys = T.min((bx + 1) * block_M, length) if causal else length
            for step in T.Pipelined(T.ceildiv(keys, block_N), num_stages=stages):
                T.copy(K[sample, head, step * block_N : (step + 1) * block_N, :], K_tile)
                T.gemm(Q_tile, K_tile, scores, transpose_B=True, policy=whole_rows, clear_accum=True)
                if causal or length % block_N != 0:
                    for i, j in T.Parallel(block_M, block_N):
                        last_key = bx * block_M + i if causal else length - 1
                        scores[i, j] = T.if_then_else(
                            step * block_N + j <= last_key, scores[i, j], -T.infinity(T.float32)
                        )

                T.copy(peak, old_peak)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(block_M):
                    shrink[i] = T.exp2((old_peak[i] - peak[i]) * scale)
                for i, j in T.Parallel(block_M, block_N):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, new_mass, dim=1)
                for i in T.Parallel(block_M):
                    mass[i] = mass[i] * shrink[i] + new_mass[i]
                for i, j in T.Parallel(block_M, size):
                    total[i, j] *= shrink[i]
                T.copy(scores, weights)

                T.copy(V[sample, head, step * block_N : (step + 1) * block_N, :], V_tile)
                T.gemm(weights, V_tile, total, policy=whole_rows)

            for i, j in T.Parallel(block_M, size):
                total[i, j] /= mass[i]
            T.copy(total, Out[sample, head, bx * block_M : (bx + 1) * block_M, :])
            if for_training:
                for i in T.Parallel(block_M):
                    LogMass[sample, head, bx * block_M + i] = T.log(mass[i]) + peak[i] / math.sqrt(size)

    def rows():
        return T.Tensor(shape, dtype)

    def attend(Q: rows(), K: rows(), V: rows(), Out: rows()):
        walk_keys(Q, K, V, Out, None)

    def attend_and_keep(Q: rows(), K: rows(), V: rows(), Out: rows(), LogMass: T.Tensor(shape[:3], T.float32)):
        walk_keys(Q, K, V, Out, LogMass)

    return T.prim_func(attend_and_keep if for_training else attend)


def scaled_scores(q: np.ndarray, k: np.ndarray, causal: bool) -> np.ndarray:
    scores = q.astype(np.float32) @ k.astype(np.float32).swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    return np.where(np.tri(q.shape[-2], dtype=bool), scores, -np.inf) if causal else scores


def probabilities(q: np.ndarray, k: np.ndarray, causal: bool) -> np.ndarray:
    scores = scaled_scores(q, k, causal)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def reference(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool = False) -> np.ndarray:
    return probabilities(q, k, causal) @ v.astype(np.float32)


if __name__ == "__main__":
    shape = (1, 2, 300, 64)
    q, k, v = (normal(*shape, dtype="float16") for _ in range(3))
    for causal, name in ((False, "Full attention"), (True, "Causal attention")):
        kernel = tilelang.compile(attention(*shape, causal), out_idx=-1, target="cuda")
        check(name, run(kernel, q, k, v), reference(q, k, v, causal), 2**-9)
