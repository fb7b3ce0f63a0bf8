"""Attention against cuDNN."""

import functools

import torch
from attention import attention
from attention_backward import attention_backward
from matmul_rows import normal
from method import Case, assert_close
from mla_decode import mla_decode
from torch.nn.attention import SDPBackend, sdpa_kernel
from tuned import Workload, tuned_case

SHAPES = [(4, 16, 4096, 128), (1, 16, 16384, 128), (16, 16, 1024, 128), (4, 32, 4096, 64)]
FORWARD_TILES = {
    128: [{"block_M": 128, "block_N": 128, "threads": 256}],
    64: [
        {"block_M": 128, "block_N": 128, "threads": 256},
        {"block_M": 192, "block_N": 128, "threads": 384},
        {"block_M": 128, "block_N": 256, "threads": 256},
    ],
}
BACKWARD_TILES = {128: [{"block_M": 64}], 64: [{"block_M": 64}, {"block_M": 128}]}
MLA_SHAPE = (128, 128, 8192)
MLA_TILES = [{"held": columns} for columns in (64, 128, 192, 256)]


def attend(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def forward_work(shape: tuple[int, ...], causal: bool) -> float:
    batch, heads, length, size = shape
    return 4 * batch * heads * length * length * size / (2 if causal else 1)


def forward(shape: tuple[int, ...], causal: bool) -> Workload:
    q, k, v, out = (normal(*shape, dtype="float16") for _ in range(4))
    expected = attend(SDPBackend.FLASH_ATTENTION, q, k, v, causal)
    peer = {"cuDNN": functools.partial(attend, SDPBackend.CUDNN_ATTENTION, q, k, v, causal)}
    return Workload([q, k, v], [out], lambda: assert_close(out, expected, 2**-8), peer, forward_work(shape, causal))


def backward(shape: tuple[int, ...], causal: bool) -> Workload:
    q, k, v, d_out, *gradients = (normal(*shape, dtype="float16") for _ in range(7))
    out, log_mass, *_ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=causal)
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]

    def differentiate(backend: SDPBackend):
        return functools.partial(
            torch.autograd.grad, attend(backend, *leaves, causal), leaves, d_out, retain_graph=True
        )

    def check() -> None:
        # Under a mask some rows have next to no gradient, so errors are judged against the whole tensor.
        for gradient, wanted in zip(gradients, expected, strict=True):
            assert_close(gradient.flatten(), wanted.flatten(), 2**-4)

    expected = differentiate(SDPBackend.FLASH_ATTENTION)()
    inputs = [q, k, v, out.contiguous(), log_mass.contiguous(), d_out]
    peer = {"cuDNN": differentiate(SDPBackend.CUDNN_ATTENTION)}
    return Workload(inputs, gradients, check, peer, 2.5 * forward_work(shape, causal))


def decode(batch: int, heads: int, keys: int, size: int = 576, latent: int = 512) -> Workload:
    q, cache = normal(batch, heads, size, dtype="float16"), normal(batch, keys, size, dtype="float16")
    out = normal(batch, heads, latent, dtype="float16")
    expected = (q.float() @ cache.float().mT / size**0.5).softmax(dim=-1) @ cache[..., :latent].float()
    a, b, c = (normal(4096, 4096, dtype="float16") for _ in range(3))
    return Workload(
        [q, cache],
        [out],
        lambda: assert_close(out, expected, 2**-8),
        {"cuBLAS at 4096^3": lambda: torch.matmul(a, b.T, out=c)},
        work=2 * batch * heads * keys * (size + latent),
        peer_work=2 * 4096**3,
    )


def cases() -> list[Case]:
    passes = [
        tuned_case(
            program.__name__,
            "x".join(map(str, shape)) + (" causal" if causal else " full"),
            functools.partial(program, *shape, causal),
            candidates[shape[-1]],
            functools.partial(workload, shape, causal),
        )
        for program, candidates, workload in [
            (attention, FORWARD_TILES, forward),
            (attention_backward, BACKWARD_TILES, backward),
        ]
        for shape in SHAPES
        for causal in (False, True)
    ]
    program, workload = functools.partial(mla_decode, *MLA_SHAPE), functools.partial(decode, *MLA_SHAPE)
    return [*passes, tuned_case("mla_decode", "x".join(map(str, MLA_SHAPE)), program, MLA_TILES, workload)]
