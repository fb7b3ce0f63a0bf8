"""Attention, in the (batch, sequence, head, size) layout that models hold, and its linear kin."""

import functools
import itertools
import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilelang.language as T
from field.rows import BF16, F32, FP8, I32, Row, Work, compiled, copy_of, empty, integers, normal, unchecked

LOG2_E = math.log2(math.e)
LOW = -1e30  # A row's first peak. It is finite, so that a step that is all masked gives no NaN.
ROW_WARPS = T.GemmWarpPolicy.FullRow


@T.macro
def online_softmax(scores, peak, mass, total, scale):
    """Turns scores into weights, and rescales what has been summed."""
    bm, bn = scores.shape
    old_peak = T.alloc_fragment((bm,), F32)
    shrink = T.alloc_fragment((bm,), F32)
    new_mass = T.alloc_fragment((bm,), F32)
    T.copy(peak, old_peak)
    T.reduce_max(scores, peak, dim=1, clear=False)
    for i in T.Parallel(bm):
        shrink[i] = T.exp2((old_peak[i] - peak[i]) * scale)
    for i, j in T.Parallel(bm, bn):
        scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
    T.reduce_sum(scores, new_mass, dim=1)
    for i in T.Parallel(bm):
        mass[i] = mass[i] * shrink[i] + new_mass[i]
    for i, j in T.Parallel(bm, total.shape[1]):
        total[i, j] *= shrink[i]


def attention(
    B,
    S,
    H,
    D,
    bm,
    bn,
    threads,
    stages,
    kv_heads=0,
    causal=True,
    window=0,
    cap=0,
    alibi=False,
    dtype=BF16,
    in_shared=False,
):
    kv_heads = kv_heads or H
    scale = LOG2_E if cap or alibi else LOG2_E / math.sqrt(D)

    @T.prim_func
    def attend(
        Q: T.Tensor((B, S, H, D), dtype),
        K: T.Tensor((B, S, kv_heads, D), dtype),
        V: T.Tensor((B, S, kv_heads, D), dtype),
        Out: T.Tensor((B, S, H, D), BF16),
    ):
        with T.Kernel(T.ceildiv(S, bm), H, B, threads=threads) as (bx, head, b):
            q = T.alloc_shared((bm, D), dtype)
            k = T.alloc_shared((bn, D), dtype)
            v = T.alloc_shared((bn, D), dtype)
            scores = T.alloc_fragment((bm, bn), F32)
            weights = (T.alloc_shared if in_shared else T.alloc_fragment)((bm, bn), dtype)
            total = T.alloc_fragment((bm, D), F32)
            peak = T.alloc_fragment((bm,), F32)
            mass = T.alloc_fragment((bm,), F32)

            T.copy(Q[b, bx * bm : (bx + 1) * bm, head, :], q)
            T.clear(total)
            T.clear(mass)
            T.fill(peak, LOW)
            slope = T.exp2(-8.0 * (head + 1) / H) if alibi else 0
            first = T.max(0, (bx * bm - window + 1) // bn) if window else 0
            last = T.ceildiv(T.min((bx + 1) * bm, S) if causal else S, bn)
            for step in T.Pipelined(first, last, num_stages=stages):
                T.copy(K[b, step * bn : (step + 1) * bn, head // (H // kv_heads), :], k)
                T.gemm(q, k, scores, transpose_B=True, policy=ROW_WARPS, clear_accum=True)
                for i, j in T.Parallel(bm, bn):
                    back = bx * bm + i - (step * bn + j)
                    if cap:
                        scores[i, j] = cap * T.tanh(scores[i, j] * (D**-0.5 / cap))
                    if alibi:
                        scores[i, j] = scores[i, j] * D**-0.5 - slope * back
                    if window:
                        scores[i, j] = T.if_then_else(back >= 0 and back < window, scores[i, j], -T.infinity(F32))
                    elif causal:
                        scores[i, j] = T.if_then_else(bx * bm + i >= step * bn + j, scores[i, j], -T.infinity(F32))
                    else:
                        scores[i, j] = T.if_then_else(step * bn + j < S, scores[i, j], -T.infinity(F32))
                online_softmax(scores, peak, mass, total, scale)
                T.copy(scores, weights)
                T.copy(V[b, step * bn : (step + 1) * bn, head // (H // kv_heads), :], v)
                T.gemm(weights, v, total, policy=ROW_WARPS)
            for i, j in T.Parallel(bm, D):
                total[i, j] /= mass[i]
            T.copy(total, Out[b, bx * bm : (bx + 1) * bm, head, :])

    return attend


def reference(q, k, v, causal=True, window=0, cap=0, alibi=False):
    """One sequence, as (S, H, D), in float32."""
    heads, place = q.shape[1], torch.arange(len(q), device="cuda")
    back, results = place[:, None] - place, []
    hidden = (back < 0) | (back >= (window or len(q)))
    for head in range(heads):
        shared = head // (heads // k.shape[1])
        scores = q[:, head].float() @ k[:, shared].float().T * q.shape[-1] ** -0.5
        scores = cap * torch.tanh(scores / cap) if cap else scores
        scores = scores - 2 ** (-8 * (head + 1) / heads) * back if alibi else scores
        scores = scores.masked_fill(hidden, -math.inf) if causal else scores
        results.append(scores.softmax(dim=-1) @ v[:, shared].float())
    return torch.stack(results, dim=1)


def sdpa(backend, q, k, v, causal):
    def run():
        with sdpa_kernel(backend):
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            return F.scaled_dot_product_attention(
                *heads_first, is_causal=causal, enable_gqa=q.shape[2] != k.shape[2]
            ).transpose(1, 2)

    return run


def flex(q, k, v, visible, score_mod=None):
    @functools.cache
    def build():
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        mask = create_block_mask(visible, None, None, q.shape[1], k.shape[1], device="cuda")
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return compiled(
            flex_attention, *heads_first, score_mod=score_mod, block_mask=mask, enable_gqa=q.shape[2] != k.shape[2]
        )

    return lambda: build()().transpose(1, 2)


def attention_work(B, S, H, D, kv_heads=0, causal=True, window=0, cap=0, alibi=False, dtype=BF16):
    q, k, v = (normal(B, S, heads, D, dtype=dtype) for heads in (H, kv_heads or H, kv_heads or H))
    wide = [x.bfloat16() for x in (q, k, v)]
    cudnn, context = sdpa(SDPBackend.CUDNN_ATTENTION, *wide, causal), {}
    if window:
        peers = {"flex_attention": flex(q, k, v, lambda b, h, i, j: (i >= j) & (i - j < window))}
        context = {"plain causal cuDNN": cudnn}
    elif cap or alibi:

        def modify(score, b, h, i, j):
            return cap * torch.tanh(score / cap) if cap else score - torch.exp2(-8.0 * (h + 1) / H) * (i - j)

        peers, context = (
            {"flex_attention": flex(q, k, v, lambda b, h, i, j: i >= j, modify)},
            {"plain causal cuDNN": cudnn},
        )
    elif dtype == FP8:
        peers = {"cuDNN in bfloat16": cudnn}  # torch has no fp8 attention.
    else:
        peers = {"cuDNN": cudnn, "FlashAttention-2": sdpa(SDPBackend.FLASH_ATTENTION, q, k, v, causal)}

    def expected():
        return [torch.stack([reference(*sample, causal, window, cap, alibi) for sample in zip(*wide)])]

    return Work([q, k, v], [empty(B, S, H, D)], expected, peers, context, tolerance=0.25 if dtype == FP8 else 2**-5)


def uneven(count, longest):
    """Lengths from an eighth of `longest` to all of it, the same in every run."""
    return [longest - (index * 2654435761) % (longest - longest // 8) for index in range(count)]


def packed(B, S, H, D, bm, bn, threads, stages):
    """Causal attention over B sequences of up to S tokens, laid end to end."""
    shape = (sum(uneven(B, S)), H, D)

    @T.prim_func
    def attend(
        Q: T.Tensor(shape, BF16),
        K: T.Tensor(shape, BF16),
        V: T.Tensor(shape, BF16),
        Starts: T.Tensor((B + 1,), I32),
        Out: T.Tensor(shape, BF16),
    ):
        with T.Kernel(T.ceildiv(S, bm), H, B, threads=threads) as (bx, head, b):
            q = T.alloc_shared((bm, D), BF16)
            k = T.alloc_shared((bn, D), BF16)
            v = T.alloc_shared((bn, D), BF16)
            scores = T.alloc_fragment((bm, bn), F32)
            weights = T.alloc_fragment((bm, bn), BF16)
            total = T.alloc_fragment((bm, D), F32)
            peak = T.alloc_fragment((bm,), F32)
            mass = T.alloc_fragment((bm,), F32)

            start = Starts[b]
            length = Starts[b + 1] - start
            if bx * bm < length:
                T.copy(Q[start + bx * bm : start + (bx + 1) * bm, head, :], q)
                T.clear(total)
                T.clear(mass)
                T.fill(peak, LOW)
                for step in T.Pipelined(T.ceildiv(T.min((bx + 1) * bm, length), bn), num_stages=stages):
                    T.copy(K[start + step * bn : start + (step + 1) * bn, head, :], k)
                    T.gemm(q, k, scores, transpose_B=True, policy=ROW_WARPS, clear_accum=True)
                    for i, j in T.Parallel(bm, bn):
                        scores[i, j] = T.if_then_else(bx * bm + i >= step * bn + j, scores[i, j], -T.infinity(F32))
                    online_softmax(scores, peak, mass, total, LOG2_E / math.sqrt(D))
                    T.copy(scores, weights)
                    T.copy(V[start + step * bn : start + (step + 1) * bn, head, :], v)
                    T.gemm(weights, v, total, policy=ROW_WARPS)
                for i, j in T.Parallel(bm, D):
                    if bx * bm + i < length:
                        Out[start + bx * bm + i, head, j] = total[i, j] / mass[i]

    return attend


def packed_work(B, S, H, D):
    lengths = uneven(B, S)
    q, k, v = (normal(sum(lengths), H, D) for _ in range(3))
    starts = integers([0, *itertools.accumulate(lengths)])
    sequence = integers([index for index, length in enumerate(lengths) for _ in range(length)])

    def flash():
        return torch.ops.aten._flash_attention_forward(q, k, v, starts, starts, S, S, 0.0, True, False)[0]

    # cuDNN's varlen cannot be raced through torch 2.11: a call takes some 47 ms, and cannot be captured in a graph.
    peers = {
        "FlashAttention-2 varlen": flash,
        "flex_attention": flex(q[None], k[None], v[None], lambda b, h, i, j: (i >= j) & (sequence[i] == sequence[j])),
    }

    def expected():
        return [torch.cat([reference(*sample) for sample in zip(*(x.split(lengths) for x in (q, k, v)))])]

    return Work([q, k, v, starts], [empty(*q.shape)], expected, peers, tolerance=2**-5)


def paged(B, S, H, kv_heads, D, page, bm, bn, threads, stages, splits):
    """One new token for each sequence, against a paged cache. Blocks split the keys, and a second kernel merges."""
    group, pages, scale = H // kv_heads, S // page, LOG2_E / math.sqrt(D)

    @T.prim_func
    def decode(
        Q: T.Tensor((B, H, D), BF16),
        K: T.Tensor((B * pages, page, kv_heads, D), BF16),
        V: T.Tensor((B * pages, page, kv_heads, D), BF16),
        Table: T.Tensor((B, pages), I32),
        Lengths: T.Tensor((B,), I32),
        Parts: T.Tensor((B, H, splits, D), F32),
        LogMass: T.Tensor((B, H, splits), F32),
        Out: T.Tensor((B, H, D), BF16),
    ):
        with T.Kernel(splits, kv_heads, B, threads=threads) as (part, head, b):
            q = T.alloc_shared((bm, D), BF16)
            k = T.alloc_shared((bn, D), BF16)
            v = T.alloc_shared((bn, D), BF16)
            weights = T.alloc_shared((bm, bn), BF16)
            scores = T.alloc_fragment((bm, bn), F32)
            total = T.alloc_fragment((bm, D), F32)
            peak = T.alloc_fragment((bm,), F32)
            mass = T.alloc_fragment((bm,), F32)

            length = Lengths[b]
            steps = T.ceildiv(length, bn)
            first = steps * part // splits
            T.copy(Q[b, head * group : head * group + bm, :], q)  # The rows past the group are padding.
            T.clear(total)
            T.clear(mass)
            T.fill(peak, LOW)
            for step in T.Pipelined(steps * (part + 1) // splits - first, num_stages=stages):
                key = (first + step) * bn
                if page >= bn:
                    T.copy(K[Table[b, key // page], key % page : key % page + bn, head, :], k)
                else:
                    for i, j in T.Parallel(bn, D):
                        k[i, j] = K[Table[b, (key + i) // page], i % page, head, j]
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(bm, bn):
                    scores[i, j] = T.if_then_else(key + j < length, scores[i, j], -T.infinity(F32))
                online_softmax(scores, peak, mass, total, scale)
                T.copy(scores, weights)
                if page >= bn:
                    T.copy(V[Table[b, key // page], key % page : key % page + bn, head, :], v)
                else:
                    for i, j in T.Parallel(bn, D):
                        v[i, j] = V[Table[b, (key + i) // page], i % page, head, j]
                T.gemm(weights, v, total)
            for i, j in T.Parallel(bm, D):
                if i < group:
                    Parts[b, head * group + i, part, j] = total[i, j] / T.max(mass[i], 1e-20)
            for i in T.Parallel(bm):
                if i < group:
                    LogMass[b, head * group + i, part] = T.log2(T.max(mass[i], 1e-20)) + peak[i] * scale

        with T.Kernel(H, B, threads=128) as (head, b):
            merged = T.alloc_fragment((D,), F32)
            top = T.alloc_var(F32, init=LOW)
            whole = T.alloc_var(F32, init=0.0)
            T.clear(merged)
            for part in T.serial(splits):
                top = T.max(top, LogMass[b, head, part])
            for part in T.serial(splits):
                share = T.exp2(LogMass[b, head, part] - top)
                whole += share
                for j in T.Parallel(D):
                    merged[j] += Parts[b, head, part, j] * share
            for j in T.Parallel(D):
                Out[b, head, j] = merged[j] / whole

    return decode


def paged_work(B, S, H, kv_heads, D, page):
    lengths, pages = uneven(B, S), S // page
    q, k, v = normal(B, H, D), normal(B * pages, page, kv_heads, D), normal(B * pages, page, kv_heads, D)
    table = integers(torch.randperm(B * pages).view(B, pages))

    def one(b):
        keys, values = (x[table[b]].flatten(0, 1)[: lengths[b]].float().transpose(0, 1) for x in (k, v))
        return ((q[b].float().view(kv_heads, -1, D) @ keys.mT * D**-0.5).softmax(dim=-1) @ values).view(H, D)

    def scratch(tiling):
        return [empty(B, H, tiling["splits"], D, dtype=F32), empty(B, H, tiling["splits"], dtype=F32)]

    # No library here reads pages. cuDNN gets the same number of keys, contiguous and evenly spread.
    even = [x.view(B, S, kv_heads, D)[:, : sum(lengths) // B].contiguous() for x in (k, v)]
    peers = {"cuDNN, unpaged": unchecked(sdpa(SDPBackend.CUDNN_ATTENTION, q[:, None], *even, False)), **copy_of(*even)}
    inputs = [q, k, v, table, integers(lengths)]
    return Work(
        inputs,
        [empty(B, H, D)],
        lambda: [torch.stack([one(b) for b in range(B)])],
        peers,
        tolerance=2**-5,
        scratch=scratch,
    )


def linear_attention(B, S, H, D, bv, threads, stages, chunk=64):
    """O = tril(Q @ K^T) @ V, a chunk at a time, with K^T @ V so far as the state."""
    shape = (B, S, H, D)

    @T.prim_func
    def attend(
        Q: T.Tensor(shape, BF16), K: T.Tensor(shape, BF16), V: T.Tensor(shape, BF16), Out: T.Tensor(shape, BF16)
    ):
        with T.Kernel(D // bv, H, B, threads=threads) as (bx, head, b):
            q = T.alloc_shared((chunk, D), BF16)
            k = T.alloc_shared((chunk, D), BF16)
            v = T.alloc_shared((chunk, bv), BF16)
            weights = T.alloc_shared((chunk, chunk), BF16)
            past = T.alloc_shared((D, bv), BF16)
            scores = T.alloc_fragment((chunk, chunk), F32)
            state = T.alloc_fragment((D, bv), F32)
            total = T.alloc_fragment((chunk, bv), F32)
            T.clear(state)
            for c in T.Pipelined(S // chunk, num_stages=stages):
                T.copy(Q[b, c * chunk : (c + 1) * chunk, head, :], q)
                T.copy(K[b, c * chunk : (c + 1) * chunk, head, :], k)
                T.copy(V[b, c * chunk : (c + 1) * chunk, head, bx * bv : (bx + 1) * bv], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    weights[i, j] = T.if_then_else(i >= j, scores[i, j], 0)
                T.copy(state, past)
                T.gemm(weights, v, total, clear_accum=True)
                T.gemm(q, past, total)
                T.gemm(k, v, state, transpose_A=True)
                T.copy(total, Out[b, c * chunk : (c + 1) * chunk, head, bx * bv : (bx + 1) * bv])

    return attend


def linear_attention_work(B, S, H, D):
    q, k, v, out = (normal(B, S, H, D) for _ in range(4))

    def one(q, k, v):
        q, k, v = (x.float().transpose(0, 1) for x in (q, k, v))
        return ((q @ k.mT).tril() @ v).transpose(0, 1)

    return Work([q, k, v], [out], lambda: [torch.stack([*map(one, q, k, v)])], copy_of(q, k, v, out), tolerance=2**-5)


def delta_rule(B, S, H, D, bv, threads, stages, chunk=64):
    """The serial pass of the chunked gated delta rule: each chunk's starting state, and its corrected values."""

    @T.prim_func
    def states(
        K: T.Tensor((B, S, H, D), BF16),
        W: T.Tensor((B, S, H, D), BF16),
        U: T.Tensor((B, S, H, D), BF16),
        G: T.Tensor((B, S, H), F32),
        New: T.Tensor((B, S, H, D), BF16),
        States: T.Tensor((B, S // chunk, H, D, D), BF16),
    ):
        with T.Kernel(D // bv, H, B, threads=threads) as (bx, head, b):
            k = T.alloc_shared((chunk, D), BF16)
            w = T.alloc_shared((chunk, D), BF16)
            u = T.alloc_shared((chunk, bv), BF16)
            past = T.alloc_shared((D, bv), BF16)
            decayed = T.alloc_shared((chunk, bv), BF16)
            state = T.alloc_fragment((D, bv), F32)
            fresh = T.alloc_fragment((chunk, bv), F32)
            T.clear(state)
            for c in T.Pipelined(S // chunk, num_stages=stages):
                T.copy(W[b, c * chunk : (c + 1) * chunk, head, :], w)
                T.copy(U[b, c * chunk : (c + 1) * chunk, head, bx * bv : (bx + 1) * bv], u)
                T.copy(K[b, c * chunk : (c + 1) * chunk, head, :], k)
                T.copy(state, past)
                T.copy(past, States[b, c, head, :, bx * bv : (bx + 1) * bv])
                T.gemm(w, past, fresh, clear_accum=True)
                for i, j in T.Parallel(chunk, bv):
                    fresh[i, j] = u[i, j] - fresh[i, j]
                T.copy(fresh, New[b, c * chunk : (c + 1) * chunk, head, bx * bv : (bx + 1) * bv])
                for i, j in T.Parallel(chunk, bv):
                    decayed[i, j] = fresh[i, j] * T.exp(G[b, (c + 1) * chunk - 1, head] - G[b, c * chunk + i, head])
                for i, j in T.Parallel(D, bv):
                    state[i, j] *= T.exp(G[b, (c + 1) * chunk - 1, head])
                T.gemm(k, decayed, state, transpose_A=True)

    return states


def delta_rule_work(B, S, H, D, chunk=64):
    k, w, u = normal(B, S, H, D, scale=D**-0.5), normal(B, S, H, D, scale=0.3 * D**-0.5), normal(B, S, H, D)
    g = (normal(B, S // chunk, chunk, H, dtype=F32).abs() * -0.02).cumsum(dim=2).view(B, S, H)
    outputs = [empty(B, S, H, D), empty(B, S // chunk, H, D, D)]

    def expected():
        state, news, states = torch.zeros(B, H, D, D, device="cuda"), [], []
        for keys, ws, us, gates in zip(
            *(x.float().transpose(1, 2).split(chunk, dim=2) for x in (k, w, u, g[..., None]))
        ):
            states.append(state)
            news.append(us - ws @ state)
            state = state * gates[:, :, -1:].exp() + keys.mT @ (news[-1] * (gates[:, :, -1:] - gates).exp())
        return [torch.cat(news, dim=2).transpose(1, 2), torch.stack(states, dim=1)]

    return Work([k, w, u, g], outputs, expected, copy_of(k, w, u, g, *outputs), tolerance=2**-5)


def tile(bm, bn, threads=128, stages=2, **more):
    return dict(bm=bm, bn=bn, threads=threads, stages=stages, fast_math=True, **more)


USUAL = [tile(64, 64), tile(128, 64), tile(128, 128, 256)]
DECODE = [tile(16, 64, splits=4), tile(64, 64, splits=4), tile(16, 128, splits=8), tile(16, 64, stages=1, splits=16)]
STATE = [dict(bv=bv, threads=threads, stages=2, fast_math=True) for bv, threads in [(64, 128), (32, 128), (128, 256)]]


def row(family, case, size, tilings=USUAL, program=attention, work=attention_work, tiny=None, flex=False, **more):
    small = {"B": 1, "S": 200, "H": 2, **(tiny or {})}
    return Row(
        family,
        f"{case} {'x'.join(map(str, size))}",
        program,
        work,
        dict(zip("BSHD", size), **more),
        small,
        tilings,
        flex,
    )


ROWS = [
    row("attention", "BSHD causal", (8, 2048, 32, 128)),
    row("attention", "GQA 32:8 causal", (1, 8192, 32, 128), kv_heads=8, tiny=dict(H=4, kv_heads=2)),
    row("attention", "head 256 causal", (2, 4096, 16, 256), [tile(64, 64), tile(128, 64, 256), tile(128, 80, 256)]),
    row("attention", "head 96 causal", (2, 4096, 32, 96)),
    row("attention", "ViT, full", (128, 197, 16, 64), causal=False, tiny=dict(S=197)),
    row("attention", "window 1024", (2, 8192, 16, 128), window=1024, flex=True, tiny=dict(window=70)),
    row("attention", "softcap causal", (2, 4096, 16, 128), cap=50, flex=True),
    row("attention", "ALiBi causal", (2, 4096, 16, 128), alibi=True, flex=True),
    row("attention", "varlen causal", (12, 3000, 16, 128), program=packed, work=packed_work, flex=True,
        tiny=dict(B=3, H=1)),
    row("attention", "fp8 causal", (2, 4096, 32, 128), [*USUAL, tile(128, 128, 256, in_shared=True)], dtype=FP8),
    row("decode", "paged, pages of 128", (32, 8192, 32, 128), DECODE, paged, paged_work,
        dict(B=2, S=512, H=8, kv_heads=2), kv_heads=8, page=128),
    row("decode", "paged, pages of 16", (32, 8192, 32, 128), DECODE, paged, paged_work,
        dict(B=2, S=512, H=8, kv_heads=2), kv_heads=8, page=16),
    row("recurrent", "chunked linear attention", (8, 4096, 16, 128), STATE, linear_attention, linear_attention_work,
        dict(S=192)),
    row("recurrent", "gated delta rule states", (8, 4096, 16, 128), STATE, delta_rule, delta_rule_work, dict(S=192)),
]  # fmt: skip
