"""Matrix products: fused epilogues, awkward shapes, other types, experts and convolutions."""

import itertools

import torch
import torch.nn.functional as F

import tilelang.language as T
from field.rows import BF16, F32, FP8, I32, Row, Work, compiled, copy_of, empty, integers, normal


def tile(bm, bn, bk, threads=128, stages=3, **more):
    return dict(bm=bm, bn=bn, bk=bk, threads=threads, stages=stages, **more)


# `polished` adds what upstream's examples add by hand: a block swizzle, and an output that goes through shared memory.
USUAL = [tile(128, 128, 64), tile(128, 128, 32), tile(128, 256, 64, 256), tile(128, 256, 64, 256, polished=True)]


@T.macro
def store(total, Out, row, column, polished):
    if polished:
        staged = T.alloc_shared(total.shape, Out.dtype)
        T.copy(total, staged)
        T.copy(staged, Out[row, column])
    else:
        T.copy(total, Out[row, column])


def gemm(M, N, K, bm, bn, bk, threads, stages, layout="NT", dtype=BF16, out=BF16, polished=False):
    """In `layout`, T marks an operand stored transposed: A as (K, M), or B as (N, K) like a linear layer's."""
    flip_A, flip_B = (letter == "T" for letter in layout)
    A_shape, B_shape = (K, M) if flip_A else (M, K), (N, K) if flip_B else (K, N)

    @T.prim_func
    def matmul(A: T.Tensor(A_shape, dtype), B: T.Tensor(B_shape, dtype), C: T.Tensor((M, N), out)):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (bx, by):
            a = T.alloc_shared((bk, bm) if flip_A else (bm, bk), dtype)
            b = T.alloc_shared((bn, bk) if flip_B else (bk, bn), dtype)
            total = T.alloc_fragment((bm, bn), I32 if dtype == "int8" else F32)
            if polished:
                T.use_swizzle(10)
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                if flip_A:
                    T.copy(A[k * bk, by * bm], a)
                else:
                    T.copy(A[by * bm, k * bk], a)
                if flip_B:
                    T.copy(B[bx * bn, k * bk], b)
                else:
                    T.copy(B[k * bk, bx * bn], b)
                T.gemm(a, b, total, transpose_A=flip_A, transpose_B=flip_B)
            store(total, C, by * bm, bx * bn, polished)

    return matmul


def gemm_work(M, N, K, layout="NT", dtype=BF16, out=BF16):
    def operand(rows, columns, letter):
        shape = (columns, rows) if letter == "T" else (rows, columns)
        stored = normal(*shape, dtype=dtype, scale=20 if dtype == "int8" else 1)
        return stored, stored.T if letter == "T" else stored

    (A, a), (B, b), C = operand(M, K, layout[0]), operand(K, N, layout[1]), empty(M, N, dtype=out)

    def in_tf32():
        torch.backends.cuda.matmul.allow_tf32 = True
        result = a @ b
        torch.backends.cuda.matmul.allow_tf32 = False
        return result

    def padded():  # cuBLAS is several times slower on an odd pitch, so this copies to even ones and back.
        left = F.pad(A, (0, -K % 8)) if K % 8 else A
        return (left @ F.pad(B, (0, -K % 8, 0, -N % 8)).T)[:, :N].contiguous()

    if dtype == "int8":
        return Work(
            [A, B], [C], lambda: [a.double() @ b.double()], {"torch._int_mm": lambda: torch._int_mm(a, b)}, tolerance=0
        )
    peers = {"cuBLAS tf32": in_tf32} if dtype == F32 else {"cuBLAS": lambda: a @ b}
    if layout == "NT" and (N % 8 or K % 8):
        peers["pad + cuBLAS"] = padded
    return Work([A, B], [C], lambda: [a.float() @ b.float()], peers)


def split_gemm(M, N, K, bm, bn, bk, threads, stages, splits):
    """A weight's gradient, A^T @ B, with the sum split among blocks that add atomically."""
    steps = T.ceildiv(K, bk * splits)

    @T.prim_func
    def matmul(A: T.Tensor((K, M), BF16), B: T.Tensor((K, N), BF16), C: T.Tensor((M, N), F32)):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), splits, threads=threads) as (bx, by, part):
            a = T.alloc_shared((bk, bm), BF16)
            b = T.alloc_shared((bk, bn), BF16)
            total = T.alloc_fragment((bm, bn), F32)
            T.clear(total)
            for k in T.Pipelined(steps, num_stages=stages):
                T.copy(A[(part * steps + k) * bk, by * bm], a)
                T.copy(B[(part * steps + k) * bk, bx * bn], b)
                T.gemm(a, b, total, transpose_A=True)
            for i, j in T.Parallel(bm, bn):
                T.atomic_add(C[by * bm + i, bx * bn + j], total[i, j])

    return matmul


def split_work(M, N, K):
    work = gemm_work(M, N, K, "TN", out=F32)
    work.zeroed = work.outputs
    return work


def linear(M, N, K, bm, bn, bk, threads, stages, epilogue, polished=False):
    """A @ W^T, then a bias and the tanh form of GELU, or a residual."""

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), BF16),
        W: T.Tensor((N, K), BF16),
        Extra: T.Tensor((N,) if epilogue == "gelu" else (M, N), BF16),
        C: T.Tensor((M, N), BF16),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (bx, by):
            a = T.alloc_shared((bm, bk), BF16)
            w = T.alloc_shared((bn, bk), BF16)
            total = T.alloc_fragment((bm, bn), F32)
            if polished:
                T.use_swizzle(10)
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(A[by * bm, k * bk], a)
                T.copy(W[bx * bn, k * bk], w)
                T.gemm(a, w, total, transpose_B=True)
            for i, j in T.Parallel(bm, bn):
                if epilogue == "gelu":
                    x = total[i, j] + Extra[bx * bn + j]
                    total[i, j] = 0.5 * x * (1 + T.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))
                else:
                    total[i, j] += Extra[by * bm + i, bx * bn + j]
            store(total, C, by * bm, bx * bn, polished)

    return matmul


def linear_work(M, N, K, epilogue):
    a, w, extra = normal(M, K), normal(N, K, scale=K**-0.5), normal(N) if epilogue == "gelu" else normal(M, N)
    if epilogue == "gelu":
        peers = {"cuBLASLt bias+GELU": lambda: torch._addmm_activation(extra, a, w.T, use_gelu=True)}
    else:
        stream = extra.clone()
        peers = {"cuBLAS beta=1": lambda: stream.addmm_(a, w.T)}

    def expected():
        x = a.float() @ w.float().T + extra
        return [F.gelu(x, approximate="tanh") if epilogue == "gelu" else x]

    return Work([a, w, extra], [empty(M, N)], expected, peers, {"bare cuBLAS": lambda: a @ w.T})


def swiglu(M, N, K, bm, bn, bk, threads, stages, polished=False):
    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), BF16), G: T.Tensor((N, K), BF16), U: T.Tensor((N, K), BF16), C: T.Tensor((M, N), BF16)
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (bx, by):
            a = T.alloc_shared((bm, bk), BF16)
            g = T.alloc_shared((bn, bk), BF16)
            u = T.alloc_shared((bn, bk), BF16)
            gate = T.alloc_fragment((bm, bn), F32)
            up = T.alloc_fragment((bm, bn), F32)
            if polished:
                T.use_swizzle(10)
            T.clear(gate)
            T.clear(up)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(A[by * bm, k * bk], a)
                T.copy(G[bx * bn, k * bk], g)
                T.copy(U[bx * bn, k * bk], u)
                T.gemm(a, g, gate, transpose_B=True)
                T.gemm(a, u, up, transpose_B=True)
            for i, j in T.Parallel(bm, bn):
                up[i, j] *= gate[i, j] / (1 + T.exp(-gate[i, j]))
            store(up, C, by * bm, bx * bn, polished)

    return matmul


def swiglu_work(M, N, K):
    a, w = normal(M, K), normal(2 * N, K, scale=K**-0.5)

    def in_torch(a, w):
        gate, up = (a @ w.T).chunk(2, dim=-1)
        return F.silu(gate) * up

    peers = {"cuBLAS + torch.compile": compiled(in_torch, a, w)}
    return Work(
        [a, w[:N], w[N:]],
        [empty(M, N)],
        lambda: [in_torch(a.float(), w.float())],
        peers,
        {"bare cuBLAS": lambda: a @ w.T},
    )


def batched(batch, M, N, K, bm, bn, bk, threads, stages):
    @T.prim_func
    def matmul(A: T.Tensor((batch, M, K), BF16), B: T.Tensor((batch, K, N), BF16), C: T.Tensor((batch, M, N), BF16)):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), batch, threads=threads) as (bx, by, bz):
            a = T.alloc_shared((bm, bk), BF16)
            b = T.alloc_shared((bk, bn), BF16)
            total = T.alloc_fragment((bm, bn), F32)
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(A[bz, by * bm, k * bk], a)
                T.copy(B[bz, k * bk, bx * bn], b)
                T.gemm(a, b, total)
            T.copy(total, C[bz, by * bm, bx * bn])

    return matmul


def batched_work(batch, M, N, K):
    a, b = normal(batch, M, K), normal(batch, K, N)
    return Work([a, b], [empty(batch, M, N)], lambda: [a.float() @ b.float()], {"cuBLAS": lambda: torch.bmm(a, b)})


def gemv(N, K, bn, bk, threads):
    @T.prim_func
    def matvec(X: T.Tensor((K,), BF16), W: T.Tensor((N, K), BF16), Y: T.Tensor((N,), BF16)):
        with T.Kernel(T.ceildiv(N, bn), threads=threads) as bx:
            terms = T.alloc_fragment((bn, bk), F32)
            total = T.alloc_fragment((bn,), F32)
            T.clear(terms)
            for k in T.serial(T.ceildiv(K, bk)):
                for i, j in T.Parallel(bn, bk):
                    terms[i, j] += T.cast(W[bx * bn + i, k * bk + j], F32) * T.cast(X[k * bk + j], F32)
            T.reduce_sum(terms, total, dim=1)
            T.copy(total, Y[bx * bn])

    return matvec


def gemv_work(N, K):
    x, w = normal(K), normal(N, K)
    return Work(
        [x, w], [empty(N)], lambda: [w.float() @ x.float()], {"cuBLAS": lambda: F.linear(x[None], w)}, copy_of(w)
    )


def fp8_blocks(M, N, K, bm, threads, stages):
    """As DeepSeek-V3 stores it: a scale for each 1 x 128 of A and each 128 x 128 of W, with K innermost."""
    groups = K // 128

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), FP8),
        W: T.Tensor((N, K), FP8),
        A_scale: T.Tensor((M, groups), F32),
        W_scale: T.Tensor((N // 128, groups), F32),
        C: T.Tensor((M, N), BF16),
    ):
        with T.Kernel(N // 128, T.ceildiv(M, bm), threads=threads) as (bx, by):
            a = T.alloc_shared((bm, 128), FP8)
            w = T.alloc_shared((128, 128), FP8)
            part = T.alloc_fragment((bm, 128), F32)
            total = T.alloc_fragment((bm, 128), F32)
            T.clear(total)
            for k in T.Pipelined(groups, num_stages=stages):
                T.copy(A[by * bm, k * 128], a)
                T.copy(W[bx * 128, k * 128], w)
                T.gemm(a, w, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(bm, 128):
                    total[i, j] += part[i, j] * (A_scale[by * bm + i, k] * W_scale[bx, k])
            T.copy(total, C[by * bm, bx * 128])

    return matmul


def fp8_blocks_work(M, N, K):
    a, w = normal(M, K, dtype=FP8), normal(N, K, dtype=FP8)
    a_scale, w_scale = (normal(rows, K // 128, dtype=F32).abs() + 0.5 for rows in (M, N // 128))
    by_column, one = a_scale.T.contiguous().T, torch.ones((), device="cuda")

    def expected():
        right = w.float() * w_scale.repeat_interleave(128, dim=0).repeat_interleave(128, dim=1)
        return [(a.float() * a_scale.repeat_interleave(128, dim=1)) @ right.T]

    peers = {"_scaled_mm blockwise": lambda: torch._scaled_mm(a, w.T, by_column, w_scale.T, out_dtype=torch.bfloat16)}
    context = {"_scaled_mm one scale": lambda: torch._scaled_mm(a, w.T, one, one, out_dtype=torch.bfloat16)}
    return Work([a, w, a_scale, w_scale], [empty(M, N)], expected, peers, context)


def fp8_rows(M, N, K, bm, bn, bk, threads, stages):
    """W8A8: a scale for each token and each channel."""

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), FP8),
        W: T.Tensor((N, K), FP8),
        A_scale: T.Tensor((M,), F32),
        W_scale: T.Tensor((N,), F32),
        C: T.Tensor((M, N), BF16),
    ):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (bx, by):
            a = T.alloc_shared((bm, bk), FP8)
            w = T.alloc_shared((bn, bk), FP8)
            total = T.alloc_fragment((bm, bn), F32)
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                T.copy(A[by * bm, k * bk], a)
                T.copy(W[bx * bn, k * bk], w)
                T.gemm(a, w, total, transpose_B=True)
            for i, j in T.Parallel(bm, bn):
                total[i, j] *= A_scale[by * bm + i] * W_scale[bx * bn + j]
            T.copy(total, C[by * bm, bx * bn])

    return matmul


def fp8_rows_work(M, N, K):
    a, w = normal(M, K, dtype=FP8), normal(N, K, dtype=FP8)
    a_scale, w_scale = (normal(rows, dtype=F32).abs() + 0.5 for rows in (M, N))

    def peer():
        return torch._scaled_mm(a, w.T, a_scale[:, None], w_scale[None], out_dtype=torch.bfloat16, use_fast_accum=True)

    def expected():
        return [a.float() @ w.float().T * a_scale[:, None] * w_scale]

    return Work([a, w, a_scale, w_scale], [empty(M, N)], expected, {"_scaled_mm rowwise": peer}, tolerance=2**-4)


def expert_sizes(rows, experts):
    """Uneven, as a router leaves them, and the same in every run."""
    shares = [1 + (7 * expert) % 5 for expert in range(experts)]
    sizes = [rows * share // sum(shares) for share in shares]
    return [sizes[0] + rows - sum(sizes), *sizes[1:]]


def expert_tiles(rows, experts, bm):
    """For each tile of rows: its expert, its first row, and the end of that expert's rows."""
    ends = list(itertools.accumulate(expert_sizes(rows, experts)))
    spans = enumerate(zip([0, *ends], ends))
    return [(expert, first, end) for expert, (start, end) in spans for first in range(start, end, bm)]


def moe(rows, experts, N, K, tokens, bm, bn, bk, threads, stages):
    """Rows are sorted by expert. With `tokens`, they are gathered from that many through an index."""
    tiles = len(expert_tiles(rows, experts, bm))

    @T.prim_func
    def matmul(
        A: T.Tensor((tokens or rows, K), BF16),
        W: T.Tensor((experts, N, K), BF16),
        Token: T.Tensor((rows,), I32),
        Tiles: T.Tensor((tiles, 3), I32),
        C: T.Tensor((rows, N), BF16),
    ):
        with T.Kernel(T.ceildiv(N, bn), tiles, threads=threads) as (bx, by):
            a = T.alloc_shared((bm, bk), BF16)
            w = T.alloc_shared((bn, bk), BF16)
            total = T.alloc_fragment((bm, bn), F32)
            expert = Tiles[by, 0]
            first = Tiles[by, 1]
            end = Tiles[by, 2]
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, bk), num_stages=stages):
                if tokens:
                    for i, j in T.Parallel(bm, bk):
                        a[i, j] = A[Token[first + i], k * bk + j]
                else:
                    T.copy(A[first, k * bk], a)
                T.copy(W[expert, bx * bn, k * bk], w)
                T.gemm(a, w, total, transpose_B=True)
            for i, j in T.Parallel(bm, bn):
                if first + i < end:
                    C[first + i, bx * bn + j] = total[i, j]

    return matmul


def moe_work(rows, experts, N, K, tokens):
    a, w, sizes = normal(tokens or rows, K), normal(experts, N, K), expert_sizes(rows, experts)
    token = integers(torch.randperm(rows) % tokens if tokens else torch.arange(rows))
    ends = integers(list(itertools.accumulate(sizes)))

    def expected():
        return [torch.cat([part.float() @ weight.float().T for part, weight in zip(a[token].split(sizes), w)])]

    def peer():
        return torch._grouped_mm(a.index_select(0, token) if tokens else a, w.mT, offs=ends)

    def scratch(tiling):
        return [integers(expert_tiles(rows, experts, tiling["bm"]))]

    return Work(
        [a, w, token], [empty(rows, N)], expected, {"gather + " * bool(tokens) + "_grouped_mm": peer}, scratch=scratch
    )


def conv(batch, side, channels, filters, bm, bn, bk, threads, stages):
    """3 x 3, padded, on NHWC images."""
    pixels = batch * side * side

    @T.prim_func
    def convolve(
        X: T.Tensor((batch, side, side, channels), BF16),
        W: T.Tensor((9 * channels, filters), BF16),
        Y: T.Tensor((pixels, filters), BF16),
    ):
        with T.Kernel(T.ceildiv(filters, bn), T.ceildiv(pixels, bm), threads=threads) as (bx, by):
            x = T.alloc_shared((bm, bk), BF16)
            w = T.alloc_shared((bk, bn), BF16)
            total = T.alloc_fragment((bm, bn), F32)
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(9 * channels, bk), num_stages=stages):
                T.im2col(X, x, by, k, 3, 1, 1, 1)
                T.copy(W[k * bk, bx * bn], w)
                T.gemm(x, w, total)
            T.copy(total, Y[by * bm, bx * bn])

    return convolve


def conv_work(batch, side, channels, filters):
    x, w = normal(batch, side, side, channels), normal(9 * channels, filters)
    weight = w.view(3, 3, channels, filters).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

    def in_torch(x, weight):
        return F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1).permute(0, 2, 3, 1).reshape(-1, filters)

    def peer():
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return in_torch(x, weight)

    return Work(
        [x, w], [empty(batch * side * side, filters)], lambda: [in_torch(x.float(), weight.float())], {"cuDNN": peer}
    )


def product(
    family, case, size, tilings, program=gemm, work=gemm_work, tiny=(136, 264, 192), compiled_peer=False, **more
):
    shape, small = dict(zip("MNK", size), **more), dict(zip("MNK", tiny))
    return Row(family, f"{case} {'x'.join(map(str, size))}", program, work, shape, small, tilings, compiled_peer)


GELU = [
    *USUAL[:1],
    tile(128, 128, 64, fast_math=True),
    USUAL[2],
    tile(128, 256, 64, 256, polished=True, fast_math=True),
]
SWIGLU = [
    tile(128, 64, 64),
    tile(128, 64, 64, fast_math=True),
    tile(128, 128, 64, 256),
    tile(128, 128, 64, 256, polished=True, fast_math=True),
]
BYTES = [tile(128, 128, 128), tile(128, 128, 64), tile(128, 256, 128, 256)]
TF32 = [tile(128, 128, 32), tile(128, 128, 32, 256), tile(128, 256, 32, 256)]
SCALED = [dict(bm=128, threads=256, stages=4), dict(bm=64, threads=128, stages=4), dict(bm=128, threads=128, stages=4)]
SPLIT = [tile(128, 128, 64, splits=8), tile(128, 128, 64, splits=16), tile(128, 256, 64, 256, splits=16)]
EXPERTS = dict(rows=200, experts=3, N=256, K=128)

ROWS = [
    product("fused", "bias+GELU", (16384, 3072, 768), GELU, linear, linear_work, epilogue="gelu"),
    product("fused", "bias+GELU", (4096, 16384, 4096), GELU, linear, linear_work, epilogue="gelu"),
    product("fused", "SwiGLU", (16384, 3072, 1024), SWIGLU, swiglu, swiglu_work, compiled_peer=True),
    product("fused", "SwiGLU", (4096, 14336, 4096), SWIGLU, swiglu, swiglu_work, compiled_peer=True),
    product("fused", "residual", (16384, 2048, 2048), USUAL, linear, linear_work, epilogue="residual"),
    Row("shapes", "batched 128x512x512x128", batched, batched_work, dict(batch=128, M=512, N=512, K=128),
        dict(batch=2, M=136, N=256), USUAL[:3]),
    product("shapes", "small M", (32, 6144, 4096),
        [tile(64, 128, 64), tile(32, 64, 128), tile(64, 64, 128), tile(32, 32, 256)], tiny=(32, 136, 512)),
    product("shapes", "small M", (256, 4096, 14336),
        [USUAL[0], tile(64, 128, 64), tile(128, 64, 128), tile(64, 64, 128)]),
    product("shapes", "small N", (16384, 64, 4096), [tile(128, 64, 64), tile(64, 64, 64), tile(128, 64, 128)],
        tiny=(136, 64, 256)),
    product("shapes", "tall K", (512, 512, 65536),
        [tile(128, 128, 64, split_k=True), tile(64, 64, 64), tile(64, 32, 128)], layout="TN", tiny=(136, 264, 1280)),
    product("shapes", "tall K, split by hand", (512, 512, 65536), SPLIT, split_gemm, split_work, tiny=(128, 256, 1024)),
    product("shapes", "ragged wave", (2304, 2048, 8192),
        [USUAL[0], USUAL[2], tile(192, 192, 64, 384), tile(128, 64, 64)]),
    product("shapes", "odd N", (4096, 50257, 768), USUAL, tiny=(136, 257, 128)),
    product("shapes", "odd K", (4096, 4096, 4097), USUAL, tiny=(136, 264, 129)),
    product("shapes", "TN", (5120, 5120, 4096), USUAL, layout="TN"),
    product("shapes", "TT", (3072, 8192, 3072), USUAL, layout="TT"),
    Row("shapes", "GEMV 14336x4096", gemv, gemv_work, dict(N=14336, K=4096), dict(N=40, K=1024),
        [dict(bn=8, bk=256, threads=128), dict(bn=4, bk=1024, threads=128), dict(bn=32, bk=128, threads=128)]),
    product("types", "int8", (4096, 8192, 4096), BYTES, dtype="int8", out=I32),
    product("types", "tf32 NT", (4096, 4096, 2048), TF32, dtype=F32, out=F32),
    product("types", "tf32 NN", (4096, 4096, 2048), TF32, dtype=F32, out=F32, layout="NN"),
    product("types", "fp8 block scales", (4096, 7168, 2048), SCALED, fp8_blocks, fp8_blocks_work, tiny=(136, 256, 512)),
    product("types", "fp8 row scales", (8192, 6144, 4096), BYTES, fp8_rows, fp8_rows_work),
    Row("indexed", "grouped 32 experts 32768x2048x2048", moe, moe_work,
        dict(rows=32768, experts=32, N=2048, K=2048, tokens=0), EXPERTS, USUAL[:3]),
    Row("indexed", "MoE gathered 64 experts 32768x1536x2048", moe, moe_work,
        dict(rows=32768, experts=64, N=1536, K=2048, tokens=4096), dict(EXPERTS, tokens=50), USUAL[:3]),
    Row("indexed", "conv 3x3 32x56x56x256", conv, conv_work, dict(batch=32, side=56, channels=256, filters=256),
        dict(batch=2, side=10, channels=64), USUAL[:3]),
]  # fmt: skip
