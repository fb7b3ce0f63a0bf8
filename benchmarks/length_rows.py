"""Long kernels: how the time to lower one grows with its length, and how soon one that is too long is refused."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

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


@T.macro
def staged_copies(k: types.SimpleNamespace, step: int) -> None:
    part, staged = T.alloc_fragment((8, 64), T.float16), T.alloc_shared((8, 64), T.float16)
    T.copy(k.A[16 * step, 0], part)
    T.copy(part, staged)
    T.copy(staged, k.A[16 * step + 8, 0])


@T.macro
def pipelined_products(k: types.SimpleNamespace, step: int) -> None:
    tile = T.alloc_shared((64, 64), T.float16)
    for trip in T.Pipelined(k.n, num_stages=2):
        T.copy(k.A[64 * (step + trip), 0], tile)
        T.gemm(tile, tile, k.total)


def nested(depth: int) -> object:
    """Loops inside one another, each of which passes values between threads."""

    @T.macro
    def level(shared: Any, Y: Any, n: Any, below: int) -> None:
        for trip in T.serial(n):
            shared[T.get_thread_binding()] = Y[trip]
            if below:
                level(shared, Y, n, below - 1)
            Y[T.get_thread_binding()] = shared[(T.get_thread_binding() + trip) % 128]

    @T.prim_func
    def main(n: T.int32, Y: T.Tensor((128,))):
        with T.Kernel(1, threads=128):
            level(T.alloc_shared((128,), T.float32), Y, n, depth - 1)

    return main


def replicated(elements: int) -> object:
    """Every thread holds all of a fragment, as it is indexed outside a parallel loop."""

    @T.prim_func
    def main(X: T.Tensor((elements,)), Y: T.Tensor((elements,))):
        with T.Kernel(1, threads=128):
            row = T.alloc_fragment((elements,), T.float32)
            T.copy(X, row)
            for i in T.serial(1, elements):
                row[i] += row[i - 1]
            T.copy(row, Y)

    return main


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


def growth(make: Callable[[int], object], short: int, long: int, settings: Settings) -> Result:
    """The promise is one and a half times the time for each unit of length."""

    def lower(length: int, times: int = 1) -> None:
        for _ in range(times):
            tilelang.lower(make(length), target=stopwatch.HOPPER)

    times = 3 * long // (2 * short)
    rival = "15 times a tenth" if times == 15 else f"{times} times {short} of {long}"
    with uncached():
        return Result(race_on_host({OURS: lambda: lower(long), rival: lambda: lower(short, times)}, 1), "ms")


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
        "staged copies": staged_copies,
        "pipelined products": pipelined_products,
    }
    programs = {name: (functools.partial(repeated, body), 50, 500) for name, body in bodies.items()}
    programs |= {"nested loops": (nested, 2, 16), "replicated fragment": (replicated, 22, 229)}
    return [
        *(Case("growth", name, functools.partial(growth, *sizes), needs_gpu=False) for name, sizes in programs.items()),
        Case("refusal", "too many statements", refusal, needs_gpu=False),
    ]
