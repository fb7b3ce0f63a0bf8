"""Long kernels: how the time to lower one grows with its length, and how soon one that is too long is refused."""

import contextlib
import functools
import types
from collections.abc import Callable

import stopwatch
from method import OURS, Case, Result, Settings, race_on_host, seconds_of
from overhead_rows import uncached

import tilelang
import tilelang.language as T
from tilewright.errors import KernelError

Step = Callable[[types.SimpleNamespace, int], None]


@T.macro
def products(k: types.SimpleNamespace, step: int) -> None:
    tile, peak = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64,), T.float32)
    T.copy(k.A[64 * step, 0], tile)
    T.gemm(tile, tile, k.total)
    T.reduce_max(k.total, peak)
    for i, j in T.Parallel(64, 64):
        k.total[i, j] -= peak[i]
    slot = (k.thread + step) % 128
    if k.Counts[slot] > step:
        T.atomic_add(k.Counts[slot], 1)


@T.macro
def early_returns(k: types.SimpleNamespace, step: int) -> None:
    if k.n + 3 * k.block < step:
        T.thread_return()
    k.Counts[k.thread + step] = k.A[k.n + k.block - step, 0]


@T.macro
def exchanges(k: types.SimpleNamespace, step: int) -> None:
    row = T.alloc_fragment((64,), T.float32)
    T.copy(k.A[step, :], row)
    for i, j in T.Parallel(64, 64):
        k.total[i, j] += row[k.Counts[j]]


@T.macro
def pipelines(k: types.SimpleNamespace, step: int) -> None:
    for trip in T.Pipelined(k.n, num_stages=2):
        T.copy(k.A[step + trip, :], k.shared[0:64])
        for i, j in T.Parallel(64, 64):
            k.total[i, j] += k.shared[j]


@T.macro
def private_accesses(k: types.SimpleNamespace, step: int) -> None:
    k.shared[k.thread] = k.A[k.thread, step % 64]
    k.Counts[k.thread + step] = k.shared[k.thread]


@T.macro
def clamps(k: types.SimpleNamespace, step: int) -> None:
    clamped = T.max(T.min(k.indices[0] + k.block, k.n - step), step % 7)
    k.indices[0] = clamped
    k.Counts[clamped] = step


@T.macro
def sorting_network(k: types.SimpleNamespace, step: int) -> None:
    """One exchange of an odd-even sort."""
    left = (2 * step + step // 8 % 2) % (len(k.indices) - 1)
    low, high = T.min(k.indices[left], k.indices[left + 1]), T.max(k.indices[left], k.indices[left + 1])
    k.indices[left : left + 2] = [low, high]
    k.Counts[low] = high


def repeated(body: Step, steps: int) -> object:
    rows = T.dynamic("rows")

    @T.prim_func
    def main(A: T.Tensor((rows, 64), T.float16), Counts: T.Tensor((rows,), T.int32), n: T.int32, C: T.Tensor((64, 64))):
        with T.Kernel(rows, threads=128) as block:
            total, shared = T.alloc_fragment((64, 64), T.float32), T.alloc_shared((128,), T.float16)
            thread = T.get_thread_binding()
            k = types.SimpleNamespace(A=A, Counts=Counts, n=n, total=total, shared=shared, block=block, thread=thread)
            vars(k).update(indices=[(thread * (2 * place + 3) + block) % 128 for place in range(16)])
            T.clear(total)
            for step in list(range(steps)):
                body(k, step)
            T.copy(total, C)

    return main


def growth(body: Step, settings: Settings) -> Result:
    def lower(steps: int, times: int = 1) -> None:
        for _ in range(times):
            tilelang.lower(repeated(body, steps), target=stopwatch.HOPPER)

    with uncached():
        return Result(race_on_host({OURS: lambda: lower(500), "15 times a tenth": lambda: lower(50, 15)}, 1), "ms")


def refusal(settings: Settings) -> Result:
    def refuse() -> None:
        with contextlib.suppress(KernelError):
            repeated(products, 10_000)
            raise AssertionError("a program past the limit on statements was accepted")

    return Result({OURS: seconds_of(refuse), "the promise": 2}, "ms")


def cases() -> list[Case]:
    bodies = {
        "products": products,
        "early returns": early_returns,
        "exchanges": exchanges,
        "pipelines": pipelines,
        "private accesses": private_accesses,
        "clamps": clamps,
        "sorting network": sorting_network,
    }
    return [
        *(Case("growth", name, functools.partial(growth, body), needs_gpu=False) for name, body in bodies.items()),
        Case("refusal", "too many statements", refusal, needs_gpu=False),
    ]
