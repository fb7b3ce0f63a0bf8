"""Scratch that does not fit in shared memory goes through global memory, and the program stays right."""

import numpy as np
import pytest
from number_formats import small_integers

import tilelang.language as T
from tilewright.compilation.build import Variant
from tilewright.errors import KernelError, SimulationError

SIDE = 256  # A square of float32 is more than any block's shared memory.


def spilled(kernel, device):
    remarks = kernel._build.compiled(Variant(device.arch)).remarks
    return [remark.text.split("`")[1] for remark in remarks if "of global memory" in remark.text]


def test_each_block_of_a_dynamic_grid_exchanges_in_its_own_memory(device):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n, 2, SIDE, SIDE)), Rows: T.Tensor((SIDE,), T.int32), Y: T.Tensor((n, 2, SIDE, SIDE))):
        with T.Kernel(n, 2, threads=512) as (bx, by):
            tile, small = T.alloc_fragment((SIDE, SIDE), T.float32), T.alloc_fragment((SIDE,), T.int32)
            T.copy(X[bx, by, 0, 0], tile)
            T.copy(Rows, small)
            for i, j in T.Parallel(SIDE, SIDE):
                tile[Rows[i], j] += small[Rows[j]]
            T.copy(tile, Y[bx, by, 0, 0])

    kernel = device.kernel(main, out_idx=-1)
    assert spilled(kernel, device) == ["tile_exchange"]
    rows = np.random.default_rng(0).permutation(SIDE).astype(np.int32)
    for blocks in (0, 2):
        x = small_integers(blocks, 2, SIDE, SIDE)
        np.testing.assert_array_equal(device.run(kernel, x, rows), x + rows[rows])


def test_the_authors_tiles_keep_their_place(device):
    @T.prim_func
    def main(X: T.Tensor((SIDE, SIDE)), Columns: T.Tensor((SIDE,), T.int32), Y: T.Tensor((SIDE, SIDE))):
        with T.Kernel(1, threads=512):
            tile, half = T.alloc_fragment((SIDE, 192), T.float32), T.alloc_shared((SIDE, 128), T.float32)
            T.copy(X[0, 0], half)
            T.copy(X[0, 0], tile)
            for i, j in T.Parallel(SIDE, SIDE):
                Y[i, j] = tile[i, Columns[j]] * 8 + half[j, i // 2]

    kernel = device.kernel(main, out_idx=-1)
    assert spilled(kernel, device) == ["tile_exchange"]
    x, (i, j) = small_integers(SIDE, SIDE), np.indices((SIDE, SIDE))
    columns = np.arange(SIDE, dtype=np.int32) * 7 % 192
    np.testing.assert_array_equal(device.run(kernel, x, columns), x[i, columns[j]] * 8 + x[j, i // 2])


def test_the_authors_tiles_never_spill(device):
    @T.prim_func
    def main(X: T.Tensor((SIDE, SIDE)), Columns: T.Tensor((SIDE,), T.int32), Y: T.Tensor((SIDE, SIDE))):
        with T.Kernel(1, threads=512):
            tile, staged = T.alloc_fragment((SIDE, SIDE), T.float32), T.alloc_shared((SIDE, SIDE), T.float32)
            T.copy(X, staged)
            T.copy(X, tile)
            for i, j in T.Parallel(SIDE, SIDE):
                Y[i, j] = tile[i, Columns[j]] + staged[j, i]

    with pytest.raises(KernelError, match=r"needs 262144 bytes .*: `staged` takes 262144\n"):
        device.kernel(main)


def test_an_unset_value_is_followed_through_a_spill(device):
    def program(rows):
        @T.prim_func
        def main(Columns: T.Tensor((SIDE,), T.int32), Y: T.Tensor((rows, SIDE))):
            with T.Kernel(1, threads=512):
                tile, column = T.alloc_fragment((SIDE, SIDE), T.float32), T.alloc_shared((SIDE,), T.float32)
                T.fill(column[0:100], 1)
                for i, j in T.Parallel(SIDE, SIDE):
                    tile[i, j] = column[i]
                for i, j in T.Parallel(rows, SIDE):
                    Y[i, j] = tile[i, Columns[j]]

        return device.kernel(main, out_idx=-1)

    columns = np.arange(SIDE, dtype=np.int32)
    assert spilled(program(100), device) == ["tile_exchange"]
    assert (program(100).simulate(columns) == 1).all()
    with pytest.raises(SimulationError, match="`column"):
        program(101).simulate(columns)
