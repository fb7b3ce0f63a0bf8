"""The 128 x 256 x 64 GEMM in Triton, as a rival."""

import torch
import triton
import triton.language as tl


@triton.jit
def _gemm(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, k_stride: tl.constexpr, n_stride: tl.constexpr):
    # Bands of eight rows of tiles share their operands in L2.
    band, place = tl.program_id(1), tl.program_id(0)
    rows = (band * 8 + place % 8) * 128 + tl.arange(0, 128)[:, None]
    columns = place // 8 * 256 + tl.arange(0, 256)[None, :]
    total = tl.zeros((128, 256), tl.float32)
    for start in range(0, K, 64):
        k = start + tl.arange(0, 64)
        left = tl.load(a + rows % M * K + k[None, :], mask=k[None, :] < K, other=0.0)
        right = tl.load(b + k[:, None] * k_stride + columns % N * n_stride, mask=k[:, None] < K, other=0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * N + columns, total.to(c.dtype.element_ty), mask=(rows < M) & (columns < N))


def triton_gemm(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> None:
    """c = a @ b, where b is (K, N) with any strides."""
    (M, K), N = a.shape, b.shape[1]
    _gemm[8 * triton.cdiv(N, 256), triton.cdiv(M, 8 * 128)](a, b, c, M, N, K, *b.stride(), num_warps=8, num_stages=3)
