"""Memory: at the peak of a compilation, and after many launches or kernels. The peer of each row is its budget."""

import gc
import itertools
import mmap

import numpy as np
import torch
from gemm import gemm
from matmul_rows import normal
from method import OURS, Case, Result, Settings, assert_close
from overhead_rows import eager_add, in_new_process
from stopwatch import resident_bytes

import tilelang
import tilelang.language as T
from tilewright import simulate

LAUNCHES = 1_000_000
DROPPED_KERNELS = 1000


def compiling(settings: Settings) -> Result:
    return Result({OURS: in_new_process("peak", "attention"), "budget": 400 * 2**20}, "MB")


def launching(settings: Settings) -> Result:
    """Half of the calls allocate their output, and half need a tensor map that is no longer cached."""
    kernel = tilelang.compile(gemm(128, 128, 64, block_N=128), target="cuda")
    operands = itertools.cycle(normal(8, 128, 64, dtype="float16").unbind())
    b, c, x = normal(128, 64, dtype="float16"), normal(128, 128, dtype="float16"), normal(1024, dtype="float16")

    def bytes_after(launches: int) -> int:
        for a in itertools.islice(operands, launches // 2):
            kernel(a, b, c)
            eager_add(x, x)
        torch.cuda.synchronize()
        return resident_bytes("VmRSS") + torch.cuda.memory_reserved()

    warm = bytes_after(LAUNCHES // 20)
    growth = bytes_after(LAUNCHES) - warm
    kernel(b, b, c)
    assert_close(c, b.float() @ b.float().T, 2**-10)
    # Memory is counted in pages, so no growth reads as one page.
    return Result({OURS: max(growth, mmap.PAGESIZE), "a byte for each launch": LAUNCHES}, "MB")


def dropping(settings: Settings) -> Result:
    """Each is a different program, lowered for Hopper and simulated. Every tenth also runs on the CPU."""
    x = np.ones((64, 64), np.float16)

    def make_and_drop(value: int) -> None:
        @T.prim_func
        def main(X: T.Tensor((64, 64), T.float16), Y: T.Tensor((64, 64), T.float32)):
            with T.Kernel(1, threads=128):
                tile, total = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
                T.copy(X, tile)
                T.fill(total, value)
                T.gemm(tile, tile, total, transpose_B=True)
                T.copy(total, Y)

        with simulate("sm_90a"):
            results = [tilelang.compile(main, out_idx=1).simulate(x)]
        if value % 10 == 0:
            results.append(tilelang.compile(main, out_idx=1, target="c")(x))
        if any((y != value + 64).any() for y in results):
            raise AssertionError(f"kernel {value} is wrong")

    def bytes_after(values: range) -> int:
        for value in values:
            make_and_drop(value)
        gc.collect()
        return resident_bytes("VmRSS")

    warm = bytes_after(range(-10, 0))
    growth = bytes_after(range(DROPPED_KERNELS)) - warm
    return Result({OURS: max(growth, mmap.PAGESIZE), "budget": 16 * 2**20}, "MB")


def cases() -> list[Case]:
    return [
        Case("footprint", "compiling attention", compiling, needs_gpu=False),
        Case("footprint", "a million launches", launching),
        Case("footprint", "a thousand dropped kernels", dropping, needs_gpu=False),
    ]
