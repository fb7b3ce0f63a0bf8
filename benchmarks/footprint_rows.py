"""Memory: at the peak of a compilation, and after a million launches. The peer of each row is its budget."""

import itertools
import mmap

import torch
from gemm import gemm
from matmul_rows import normal
from method import OURS, Case, Result, Settings, assert_close
from overhead_rows import eager_add, in_new_process
from stopwatch import resident_bytes

import tilelang

LAUNCHES = 1_000_000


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


def cases() -> list[Case]:
    return [
        Case("footprint", "compiling attention", compiling, needs_gpu=False),
        Case("footprint", "a million launches", launching),
    ]
