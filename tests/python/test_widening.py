"""Blocks that share an operand are merged, and threads added, only where the program cannot tell.

Inputs are small integers, so every sum is exact.
"""

import re

import numpy as np
import pytest
from conftest import Device
from test_scheduling import integers, product

import tilelang.language as T
from tilelang.cuda.intrinsics import make_mma_swizzle_layout

HOPPER = Device("sm_90a")
# Enough blocks of 64 x 64 to fill an H100 twice.
M, N, K = 1000, 1016, 48


def merged(kernel):
    """How many of the program's blocks each one stands for."""
    return int(np.prod([int(n) for n in re.findall(r"// (\d+) of the program's blocks", kernel.get_kernel_source())]))


def matmul(epilogue, shape=(M, N, K), tile=(64, 64), pinned=False, transpose_B=False):
    """`epilogue(total, Extra, Out, bx, by)` is a macro that runs before the result is stored."""
    (rows, columns, depth), (block_M, block_N) = shape, tile

    @T.prim_func
    def main(
        A: T.Tensor((rows, depth), T.float16),
        B: T.Tensor((columns, depth) if transpose_B else (depth, columns), T.float16),
        Extra: T.Tensor((2048,), T.float32),
        Out: T.Tensor((2048,), T.float32),
        C: T.Tensor((rows, columns), T.float32),
    ):
        with T.Kernel(T.ceildiv(columns, block_N), T.ceildiv(rows, block_M), threads=128) as (bx, by):
            a = T.alloc_shared((block_M, 16), T.float16)
            b = T.alloc_shared((block_N, 16) if transpose_B else (16, block_N), T.float16)
            total = T.alloc_fragment((block_M, block_N), T.float32)
            if pinned:
                T.annotate_layout({b: make_mma_swizzle_layout(b)})
            first_row = by * block_M
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(depth, 16), num_stages=2):
                T.copy(A[first_row, k * 16], a)
                T.copy(B[bx * block_N, k * 16] if transpose_B else B[k * 16, bx * block_N], b)
                T.gemm(a, b, total, transpose_B=transpose_B)
            epilogue(total, Extra, Out, bx, by)
            T.copy(total, C[first_row, bx * block_N])

    return main


def run(epilogue, shape=(M, N, K), transpose_B=False, **options):
    """The kernel, the plain product, and what became of C and Out."""
    a, b = integers(shape[0], shape[2]), integers(shape[2], shape[1])
    kernel = HOPPER.kernel(matmul(epilogue, shape, transpose_B=transpose_B, **options), out_idx=-1)
    out = np.zeros(2048, np.float32)
    c = HOPPER.run(kernel, a, b.T.copy() if transpose_B else b, np.arange(2048, dtype=np.float32), out)
    return kernel, product(a, b), c, out


def nothing(*_):
    pass


@pytest.mark.parametrize(("pinned", "transpose_B"), [(False, True), (True, False)])
def test_tiles_grow_along_both_axes(pinned, transpose_B):
    kernel, expected, c, _ = run(nothing, (2040, 1016, 16), pinned=pinned, transpose_B=transpose_B)
    assert merged(kernel) == 4
    np.testing.assert_array_equal(c, expected)


def test_each_half_keeps_its_own_indices():
    @T.macro
    def epilogue(total, Extra, Out, bx, by):
        bias = T.alloc_shared((64,), T.float32)
        T.copy(Extra[by * 64], bias)
        for i, j in T.Parallel(64, 64):
            total[i, j] += bias[i] + Extra[bx * 64 + j] * 2 + i * 3 + j * 5 + bx * 7 + by * 11

    kernel, expected, c, _ = run(epilogue)
    i, j = np.ogrid[:M, :N]
    assert merged(kernel) == 2
    np.testing.assert_array_equal(c, expected + i + j * 2 + i % 64 * 3 + j % 64 * 5 + j // 64 * 7 + i // 64 * 11)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_reduction_stays_within_its_tile(dim):
    @T.macro
    def epilogue(total, Extra, Out, bx, by):
        peak = T.alloc_fragment((64,), T.float32)
        T.reduce_max(total, peak, dim=dim)
        for i, j in T.Parallel(64, 64):
            total[i, j] -= peak[i if dim == 1 else j]

    kernel, expected, c, _ = run(epilogue, (1024, 1024, 16))
    tiles = expected.reshape(16, 64, 16, 64)
    assert merged(kernel) == 2
    np.testing.assert_array_equal(c.reshape(tiles.shape), tiles - tiles.max(axis=1 + 2 * dim, keepdims=True))


def test_an_effect_that_no_block_index_shows_is_made_by_each_block():
    @T.macro
    def epilogue(total, Extra, Out, bx, by):
        for i in T.Parallel(4):
            T.atomic_add(Out[i], 1)

    _, expected, c, out = run(epilogue)
    np.testing.assert_array_equal(c, expected)
    np.testing.assert_array_equal(out[:5], [256, 256, 256, 256, 0])


def test_blocks_that_branch_differently_are_not_merged():
    @T.macro
    def epilogue(total, Extra, Out, bx, by):
        if bx == by:
            T.clear(total)

    kernel, expected, c, _ = run(epilogue)
    i, j = np.ogrid[:M, :N]
    assert merged(kernel) == 1
    np.testing.assert_array_equal(c, np.where(i // 64 == j // 64, 0, expected))


def test_an_element_from_elsewhere_in_the_tile_comes_from_the_same_block():
    @T.macro
    def epilogue(total, Extra, Out, bx, by):
        held = T.alloc_shared((64, 64), T.float32)
        T.copy(total, held)
        for i, j in T.Parallel(64, 64):
            total[i, j] = held[63 - i, j] + held[i, 0]

    _, expected, c, _ = run(epilogue, (1024, 1024, 16))
    tiles = expected.reshape(16, 64, 16, 64)
    np.testing.assert_array_equal(c.reshape(tiles.shape), tiles[:, ::-1] + tiles[..., :1])


@pytest.mark.parametrize("shape", [(512, 512, 16), (17 * 64, 17 * 64, 16)], ids=["few", "odd"])
def test_blocks_that_are_few_or_cannot_pair_up_stay(shape):
    assert merged(HOPPER.kernel(matmul(nothing, shape))) == 1


@T.macro
def count_threads(total, Extra, Out, bx, by):
    T.atomic_add(Out[0], 1)


@T.macro
def name_threads(total, Extra, Out, bx, by):
    Out[T.get_thread_binding()] = 1


@pytest.mark.parametrize(("epilogue", "threads"), [(nothing, 256), (count_threads, 128), (name_threads, 128)])
def test_threads_are_added_only_if_none_is_seen(epilogue, threads):
    kernel = HOPPER.kernel(matmul(epilogue, (T.dynamic("M"), 128, 32), tile=(128, 128)), out_idx=-1)
    a, b, out = integers(100, 32), integers(32, 128), np.zeros(2048, np.float32)
    np.testing.assert_array_equal(HOPPER.run(kernel, a, b, out.copy(), out), product(a, b))
    assert f"__launch_bounds__({threads + 128}" in kernel.get_kernel_source()
    assert out.sum() == (0 if epilogue is nothing else 128)
