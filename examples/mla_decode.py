"""One step of multi-head latent attention: all heads share one cache, whose first columns are also the values."""

import math

import numpy as np
from attention import probabilities
from checking import check, normal, run

import tilelang
import tilelang.language as T


def mla_decode(
    batch: int,
    heads: int,
    keys: int,
    latent: int = 512,
    rotary: int = 64,
    dtype: str = "float16",
    block_H: int = 64,
    block_N: int = 64,
    held: int = 64,
    stages: int = 2,
    threads: int = 256,
):
    """The first `held` columns of the queries stay in registers, which spares the product reading them each step."""
    size = latent + rotary
    scale = math.log2(math.e) / math.sqrt(size)
    # The output alone is half of the register file, so the warps divide its columns.
    whole_columns = T.GemmWarpPolicy.FullCol

    @T.prim_func
    def decode(
        Q: T.Tensor((batch, heads, size), dtype),
        Cache: T.Tensor((batch, keys, size), dtype),
        Out: T.Tensor((batch, heads, latent), dtype),
    ):
        T.annotate_pass_configs({tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
        with T.Kernel(T.ceildiv(heads, block_H), batch, threads=threads) as (bx, sample):
            Q_held = T.alloc_fragment((block_H, held), dtype)
            Q_rest = T.alloc_shared((block_H, size - held), dtype)
            K_tile = T.alloc_shared((block_N, size), dtype)
            weights = T.alloc_shared((block_H, block_N), dtype)
            scores = T.alloc_fragment((block_H, block_N), T.float32)
            total = T.alloc_fragment((block_H, latent), T.float32)
            peak = T.alloc_fragment((block_H,), T.float32)
            old_peak = T.alloc_fragment((block_H,), T.float32)
            shrink = T.alloc_fragment((block_H,), T.float32)
            mass = T.alloc_fragment((block_H,), T.float32)
            new_mass = T.alloc_fragment((block_H,), T.float32)

            T.copy(Q[sample, bx * block_H : (bx + 1) * block_H, :held], Q_held)
            T.copy(Q[sample, bx * block_H : (bx + 1) * block_H, held:], Q_rest)
            T.clear(total)
            T.clear(mass)
            T.fill(peak, -T.infinity(T.float32))

            for step in T.Pipelined(T.ceildiv(keys, block_N), num_stages=stages):
                T.copy(Cache[sample, step * block_N : (step + 1) * block_N, :], K_tile)
                T.gemm(Q_held, K_tile[:, :held], scores, transpose_B=True, policy=whole_columns, clear_accum=True)
                T.gemm(Q_rest, K_tile[:, held:], scores, transpose_B=True, policy=whole_columns)
                if keys % block_N != 0:
                    for i, j in T.Parallel(block_H, block_N):
                        scores[i, j] = T.if_then_else(step * block_N + j < keys, scores[i, j], -T.infinity(T.float32))

                T.copy(peak, old_peak)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(block_H):
                    shrink[i] = T.exp2((old_peak[i] - peak[i]) * scale)
                for i, j in T.Parallel(block_H, block_N):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, new_mass, dim=1)
                for i in T.Parallel(block_H):
                    mass[i] = mass[i] * shrink[i] + new_mass[i]
                for i, j in T.Parallel(block_H, latent):
                    total[i, j] *= shrink[i]
                T.copy(scores, weights)
                T.gemm(weights, K_tile[:, :latent], total, policy=whole_columns)

            for i, j in T.Parallel(block_H, latent):
                total[i, j] /= mass[i]
            T.copy(total, Out[sample, bx * block_H : (bx + 1) * block_H, :])

    return decode


def reference(q: np.ndarray, cache: np.ndarray, latent: int = 512) -> np.ndarray:
    return probabilities(q, cache, causal=False) @ cache[..., :latent].astype(np.float32)


if __name__ == "__main__":
    q, cache = normal(2, 64, 192, dtype="float16"), normal(2, 300, 192, dtype="float16")
    kernel = tilelang.compile(mla_decode(2, 64, 300, latent=128), out_idx=-1, target="cuda")
    check("MLA decoding over 300 keys", run(kernel, q, cache), reference(q, cache, latent=128), 2**-9)
