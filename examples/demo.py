"""Compiles the tile GEMM of gemm.py, runs it, and checks it against NumPy. Needs neither a GPU nor torch."""

import time

from checking import check, normal, run
from gemm import gemm, reference

import tilelang

SIZE = 512

if __name__ == "__main__":
    start = time.perf_counter()
    # Two stages of the default tile fit in the shared memory of every supported GPU.
    kernel = tilelang.compile(gemm(SIZE, SIZE, SIZE, stages=2), out_idx=-1, target="cuda")
    source = kernel.get_kernel_source()
    seconds = time.perf_counter() - start
    print(source[source.index('extern "C"') :])
    print(f"Compiled examples/gemm.py to the CUDA above in {seconds:.2f} s.")

    a, b = normal(SIZE, SIZE, dtype="float16"), normal(SIZE, SIZE, dtype="float16")
    check(f"A {SIZE} x {SIZE} x {SIZE} float16 GEMM", run(kernel, a, b), reference(a, b), 2**-10)
