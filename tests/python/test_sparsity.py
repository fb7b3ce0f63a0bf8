"""Products with a 2:4 sparse operand, against the dense product."""

import numpy as np
import pytest

import tilelang.language as T
from tilelang.cuda.intrinsics.sparse_layout import GROUP_CONFIG, get_e_factor
from tilewright import KernelError

M, N, K = 64, 32, 64


def compressed(dtype, meta):
    """A dense matrix, its kept elements, and their places."""
    generator, (kept, group) = np.random.default_rng(0), GROUP_CONFIG[dtype]
    places = np.sort(generator.random((M, K // group, group)).argsort()[..., :kept])
    values = generator.integers(-3, 4, places.shape).astype(dtype)
    dense = np.zeros((M, K // group, group), dtype)
    np.put_along_axis(dense, places, values, -1)
    fields = np.where(places[..., 0], 0b1110, 0b0100) if kept == 1 else places[..., 0] | places[..., 1] << 2
    packed = (fields[:, ::2] | fields[:, 1::2] << 4).astype(np.uint8).view(meta)
    return dense.reshape(M, K), values.reshape(M, -1), packed


def sparse_product(dtype, meta, transposed=False, scope="shared", columns=None):
    order, total = -1 if transposed else 1, "int32" if dtype == "int8" else "float32"
    a_shape, e_shape = (M, K // 2)[::order], (M, columns or K // get_e_factor(dtype, meta))[::order]

    @T.prim_func
    def main(
        A: T.Tensor(a_shape, dtype), E: T.Tensor(e_shape, meta), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), total)
    ):
        with T.Kernel(1):
            a, e = T.alloc_buffer(a_shape, dtype, scope), T.alloc_shared(e_shape, meta)
            b, c = T.alloc_shared((N, K), dtype), T.alloc_fragment((M, N), total)
            T.copy(A, a)
            T.copy(E, e)
            T.copy(B, b)
            T.clear(c)
            for _ in range(2):
                T.gemm_sp(a, e, b, c, transposed, transposed, True)
            T.copy(c, C)

    return main


@pytest.mark.parametrize(
    ("dtype", "meta", "transposed", "scope"),
    [
        ("float16", "int16", False, "shared"),
        ("float16", "int8", True, "local.fragment"),
        ("int8", "int32", False, "shared"),
        ("float32", "int16", True, "shared"),
    ],
)
def test_a_sparse_product_is_the_dense_one(anywhere, dtype, meta, transposed, scope):
    dense, *operands = compressed(dtype, meta)
    a, e = (np.ascontiguousarray(operand.T if transposed else operand) for operand in operands)
    b = np.random.default_rng(1).integers(-3, 4, (N, K)).astype(dtype)
    result = anywhere(sparse_product(dtype, meta, transposed, scope))(a, e, b)
    assert (result == 2 * dense.astype(np.float32) @ b.T).all()


def test_metadata_of_the_wrong_shape_is_refused():
    with pytest.raises(KernelError, match=r"has the shape \(64, 4\) in int16"):
        sparse_product("float16", "int16", columns=8)
