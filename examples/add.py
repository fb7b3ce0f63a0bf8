"""C = A + B, the smallest tile program."""

import numpy as np
from checking import check, normal, run

import tilelang
import tilelang.language as T


def add(size: int, dtype: str = "bfloat16", block: int = 256, threads: int = 256):
    @T.prim_func
    def main(A: T.Tensor((size,), dtype), B: T.Tensor((size,), dtype), C: T.Tensor((size,), dtype)):
        with T.Kernel(T.ceildiv(size, block), threads=threads) as bx:
            # The last block may reach past the end. The compiler guards that edge, and no other.
            for i in T.Parallel(block):
                C[bx * block + i] = A[bx * block + i] + B[bx * block + i]

    return main


def reference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.astype(np.float32) + b.astype(np.float32)


if __name__ == "__main__":
    a, b = normal(2047, dtype="bfloat16"), normal(2047, dtype="bfloat16")
    kernel = tilelang.compile(add(2047), out_idx=-1, target="cuda")
    check("An add of 2047 elements", run(kernel, a, b), reference(a, b), 2**-8)
