"""The `c` target and the simulator, against torch on the CPU."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from add import add
from attention import attention
from gemm import gemm
from matmul_rows import pinned_gemm
from method import OURS, Case, Result, Settings, alternate, assert_close, poison, race_on_host, seconds_of
from rms_norm import EPSILON, rms_norm
from softmax import softmax
from stopwatch import HOPPER

import tilelang
import tilewright

ROWS, COLUMNS, SIZE = 8192, 4096, 1024


def after_a_rest(action: Callable[[], object]) -> float:
    """A pool's threads spin for a while after their work, on the cores that the next contender needs."""
    time.sleep(0.05)
    return seconds_of(action)


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def on_cpu(program: Any, inputs: Sequence[torch.Tensor], peer: Callable[..., torch.Tensor]) -> dict[str, float]:
    kernel = tilelang.compile(program, target="c")
    expected = peer(*inputs, out=None)
    out = torch.empty_like(expected)
    poison(out)
    kernel(*inputs, out)
    assert_close(out, expected, 2**-15)
    actions = {OURS: lambda: kernel(*inputs, out), "torch": lambda: peer(*inputs, out=out)}
    timers = {name: functools.partial(after_a_rest, action) for name, action in actions.items()}
    # The `c` target takes every core that the process may use, whatever OMP_NUM_THREADS says.
    with torch_threads(len(os.sched_getaffinity(0))):
        return alternate(timers, rounds=11)


def cpu_gemm(settings: Settings) -> Result:
    program = gemm(SIZE, SIZE, SIZE, "float32", transpose_B=False, block_M=128, block_N=128, block_K=128)
    return Result(on_cpu(program, [torch.randn(SIZE, SIZE) for _ in range(2)], torch.matmul), "GFLOP/s", 2 * SIZE**3)


def cpu_add(settings: Settings) -> Result:
    a, b = (torch.randn(ROWS * COLUMNS) for _ in range(2))
    return Result(on_cpu(add(len(a), "float32", block=COLUMNS), [a, b], torch.add), "GB/s", 3 * a.nbytes)


def cpu_softmax(settings: Settings) -> Result:
    x = torch.randn(ROWS, COLUMNS)
    seconds = on_cpu(softmax(ROWS, COLUMNS, "float32"), [x], lambda x, out: torch.softmax(x, 1, out=out))
    return Result(seconds, "GB/s", 2 * x.nbytes)


def cpu_rms_norm(settings: Settings) -> Result:
    def peer(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, [COLUMNS], weight, EPSILON)  # It has no form that takes `out`.

    x = torch.randn(ROWS, COLUMNS)
    return Result(on_cpu(rms_norm(ROWS, COLUMNS, "float32"), [x, torch.randn(COLUMNS)], peer), "GB/s", 2 * x.nbytes)


def simulated(
    program: Any, shapes: Sequence[tuple[int, ...]], peer: Callable[..., torch.Tensor], threads: int
) -> Result:
    kernel = tilelang.compile(program, out_idx=-1, target=HOPPER)
    halves = [torch.randn(shape).half() for shape in shapes]
    floats = [tensor.float() for tensor in halves]
    assert_close(kernel.simulate(*halves), peer(*floats), 2**-9)

    def simulate() -> None:
        with tilewright.simulate(threads=threads):
            kernel.simulate(*halves)

    with torch_threads(1):
        actions = {OURS: simulate, "torch, one thread": lambda: peer(*floats)}
        return Result(race_on_host(actions, rounds=1), "ms")


def simulated_gemm(settings: Settings, threads: int = 1) -> Result:
    return simulated(pinned_gemm(SIZE), [(SIZE, SIZE)] * 2, torch.matmul, threads)


def simulated_attention(settings: Settings, threads: int = 1) -> Result:
    shape = (1, 2, 1024, 128)
    return simulated(attention(*shape), [shape] * 3, torch.nn.functional.scaled_dot_product_attention, threads)


def cases() -> list[Case]:
    rows = [
        ("cpu_gemm", "1024x1024x1024", cpu_gemm),
        ("cpu_memory", "add 8192x4096", cpu_add),
        ("cpu_memory", "softmax 8192x4096", cpu_softmax),
        ("cpu_memory", "rms_norm 8192x4096", cpu_rms_norm),
        ("simulator", "gemm 1024x1024x1024", simulated_gemm),
        ("simulator", "attention 1x2x1024x128", simulated_attention),
        ("simulator", "gemm 1024x1024x1024, two threads", functools.partial(simulated_gemm, threads=2)),
        ("simulator", "attention 1x2x1024x128, two threads", functools.partial(simulated_attention, threads=2)),
    ]
    return [Case(*row, needs_gpu=False) for row in rows]
