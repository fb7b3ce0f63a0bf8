"""Kernels that are bound by memory or by launches: norms, reductions, scans, gathers, and a chain of tiny kernels."""

import torch
import torch.nn.functional as F

import tilelang.language as T
from field.products import gemm, linear
from field.rows import BF16, F32, FP8, I32, Row, Work, compiled, copy_of, empty, graphed, integers, normal

EPSILON = 1e-5


def layer_norm(M, N, bm, threads):
    @T.prim_func
    def normalize(
        X: T.Tensor((M, N), BF16), W: T.Tensor((N,), BF16), Bias: T.Tensor((N,), BF16), Y: T.Tensor((M, N), BF16)
    ):
        with T.Kernel(T.ceildiv(M, bm), threads=threads) as bx:
            x = T.alloc_fragment((bm, N), F32)
            squares = T.alloc_fragment((bm, N), F32)
            total = T.alloc_fragment((bm,), F32)
            spread = T.alloc_fragment((bm,), F32)
            T.copy(X[bx * bm, 0], x)
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(bm, N):
                x[i, j] -= total[i] / N
                squares[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(squares, spread, dim=1)
            for i, j in T.Parallel(bm, N):
                Y[bx * bm + i, j] = x[i, j] * T.rsqrt(spread[i] / N + EPSILON) * W[j] + Bias[j]

    return normalize


def layer_norm_work(M, N):
    x, w, bias, y = normal(M, N), normal(N), normal(N), empty(M, N)
    peers = {**copy_of(x, y), "torch": lambda: F.layer_norm(x, (N,), w, bias)}
    return Work([x, w, bias], [y], lambda: [F.layer_norm(x.float(), (N,), w.float(), bias.float())], peers)


def layer_norm_backward(M, N, rows, threads):
    """A block walks its rows, and then adds its share of the weight's and the bias's gradients."""

    @T.prim_func
    def gradients(
        X: T.Tensor((M, N), BF16),
        dY: T.Tensor((M, N), BF16),
        W: T.Tensor((N,), BF16),
        Mean: T.Tensor((M,), F32),
        Factor: T.Tensor((M,), F32),
        dX: T.Tensor((M, N), BF16),
        dW: T.Tensor((N,), F32),
        dBias: T.Tensor((N,), F32),
    ):
        with T.Kernel(M // rows, threads=threads) as bx:
            unit = T.alloc_fragment((N,), F32)
            pull = T.alloc_fragment((N,), F32)
            terms = T.alloc_fragment((N,), F32)
            d_w = T.alloc_fragment((N,), F32)
            d_bias = T.alloc_fragment((N,), F32)
            along = T.alloc_fragment((1,), F32)
            level = T.alloc_fragment((1,), F32)
            T.clear(d_w)
            T.clear(d_bias)
            for step in T.serial(rows):
                row = bx * rows + step
                for j in T.Parallel(N):
                    d_y = T.cast(dY[row, j], F32)
                    unit[j] = (X[row, j] - Mean[row]) * Factor[row]
                    pull[j] = d_y * W[j]
                    terms[j] = pull[j] * unit[j]
                    d_w[j] += d_y * unit[j]
                    d_bias[j] += d_y
                T.reduce_sum(terms, along, dim=0)
                T.reduce_sum(pull, level, dim=0)
                for j in T.Parallel(N):
                    dX[row, j] = (pull[j] - (unit[j] * along[0] + level[0]) / N) * Factor[row]
            for j in T.Parallel(N):
                T.atomic_add(dW[j], d_w[j])
                T.atomic_add(dBias[j], d_bias[j])

    return gradients


def layer_norm_backward_work(M, N):
    x, d_y, w, sums = normal(M, N), normal(M, N), normal(N), empty(2, N, dtype=F32)
    outputs = [empty(M, N), *sums]
    mean, factor = x.float().mean(dim=1), (x.float().var(dim=1, correction=0) + EPSILON).rsqrt()

    def in_torch(x, d_y, w):
        return torch.ops.aten.native_layer_norm_backward(d_y, x, [N], mean[:, None], factor[:, None], w, w, [True] * 3)

    peers = {**copy_of(x, d_y, outputs[0]), "torch": lambda: in_torch(x, d_y, w)[0]}
    return Work(
        [x, d_y, w, mean, factor], outputs, lambda: in_torch(x.float(), d_y.float(), w.float()), peers, zeroed=[sums]
    )


def rms_norm(M, N, bm, threads):
    @T.prim_func
    def normalize(X: T.Tensor((M, N), BF16), W: T.Tensor((N,), BF16), Y: T.Tensor((M, N), BF16)):
        with T.Kernel(T.ceildiv(M, bm), threads=threads) as bx:
            x = T.alloc_fragment((bm, N), F32)
            squares = T.alloc_fragment((bm, N), F32)
            total = T.alloc_fragment((bm,), F32)
            T.copy(X[bx * bm, 0], x)
            for i, j in T.Parallel(bm, N):
                squares[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(squares, total, dim=1)
            for i, j in T.Parallel(bm, N):
                Y[bx * bm + i, j] = x[i, j] * T.rsqrt(total[i] / N + EPSILON) * W[j]

    return normalize


def rms_norm_work(M, N):
    x, w, y = normal(M, N), normal(N), empty(M, N)
    peers = {**copy_of(x, y), "torch": lambda: F.rms_norm(x, (N,), w, EPSILON)}
    return Work([x, w], [y], lambda: [F.rms_norm(x.float(), (N,), w.float(), EPSILON)], peers)


def add_rms_norm(M, N, bm, threads):
    @T.prim_func
    def normalize(
        X: T.Tensor((M, N), BF16),
        Residual: T.Tensor((M, N), BF16),
        W: T.Tensor((N,), BF16),
        Y: T.Tensor((M, N), BF16),
        Sum: T.Tensor((M, N), BF16),
    ):
        with T.Kernel(T.ceildiv(M, bm), threads=threads) as bx:
            x = T.alloc_fragment((bm, N), F32)
            squares = T.alloc_fragment((bm, N), F32)
            total = T.alloc_fragment((bm,), F32)
            for i, j in T.Parallel(bm, N):
                x[i, j] = T.cast(X[bx * bm + i, j], F32) + Residual[bx * bm + i, j]
                squares[i, j] = x[i, j] * x[i, j]
            T.copy(x, Sum[bx * bm, 0])
            T.reduce_sum(squares, total, dim=1)
            for i, j in T.Parallel(bm, N):
                Y[bx * bm + i, j] = x[i, j] * T.rsqrt(total[i] / N + EPSILON) * W[j]

    return normalize


def add_rms_norm_work(M, N):
    x, residual, w, outputs = normal(M, N), normal(M, N), normal(N), [empty(M, N), empty(M, N)]

    def expected():
        return [F.rms_norm(x.float() + residual, (N,), w.float(), EPSILON), x.float() + residual]

    return Work([x, residual, w], outputs, expected, copy_of(x, residual, *outputs))


def rope(tokens, H, D, heads, threads):
    half = D // 2

    @T.prim_func
    def rotate(
        X: T.Tensor((tokens, H, D), BF16),
        Cos: T.Tensor((8192, half), F32),
        Sin: T.Tensor((8192, half), F32),
        Place: T.Tensor((tokens,), I32),
        Y: T.Tensor((tokens, H, D), BF16),
    ):
        with T.Kernel(tokens, H // heads, threads=threads) as (t, by):
            place = Place[t]
            for h, j in T.Parallel(heads, half):
                low = T.cast(X[t, by * heads + h, j], F32)
                high = T.cast(X[t, by * heads + h, half + j], F32)
                Y[t, by * heads + h, j] = low * Cos[place, j] - high * Sin[place, j]
                Y[t, by * heads + h, half + j] = high * Cos[place, j] + low * Sin[place, j]

    return rotate


def rope_work(tokens, H, D):
    x, y, angles, place = (
        normal(tokens, H, D),
        empty(tokens, H, D),
        normal(8192, D // 2, dtype=F32),
        integers(torch.arange(tokens) % 8192),
    )

    def expected():
        (low, high), turn = x.float().chunk(2, dim=-1), angles[place][:, None]
        return [torch.cat([low * turn.cos() - high * turn.sin(), high * turn.cos() + low * turn.sin()], dim=-1)]

    return Work([x, angles.cos(), angles.sin(), place], [y], expected, copy_of(x, y, angles, angles))


def silu_mul(M, N, bm, bn, threads):
    @T.prim_func
    def activate(X: T.Tensor((M, 2 * N), BF16), Y: T.Tensor((M, N), BF16)):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (bx, by):
            for i, j in T.Parallel(bm, bn):
                gate = T.cast(X[by * bm + i, bx * bn + j], F32)
                Y[by * bm + i, bx * bn + j] = gate / (1 + T.exp(-gate)) * X[by * bm + i, N + bx * bn + j]

    return activate


def silu_quantize(M, N, bm, threads):
    """SiLU(gate) * up, in fp8 with a scale for each 128 columns."""

    @T.prim_func
    def quantize(X: T.Tensor((M, 2 * N), BF16), Y: T.Tensor((M, N), FP8), Scale: T.Tensor((M, N // 128), F32)):
        with T.Kernel(N // 128, T.ceildiv(M, bm), threads=threads) as (bx, by):
            y = T.alloc_fragment((bm, 128), F32)
            scale = T.alloc_fragment((bm,), F32)
            for i, j in T.Parallel(bm, 128):
                gate = T.cast(X[by * bm + i, bx * 128 + j], F32)
                y[i, j] = gate / (1 + T.exp(-gate)) * X[by * bm + i, N + bx * 128 + j]
            T.reduce_absmax(y, scale, dim=1)
            for i in T.Parallel(bm):
                scale[i] = T.max(scale[i], 1e-4) / 448
                Scale[by * bm + i, bx] = scale[i]
            for i, j in T.Parallel(bm, 128):
                Y[by * bm + i, bx * 128 + j] = y[i, j] / scale[i]

    return quantize


def silu_quantize_work(M, N):
    x, outputs = normal(M, 2 * N), [empty(M, N, dtype=FP8), empty(M, N // 128, dtype=F32)]

    def exact(x):
        y = (F.silu(x[:, :N].float()) * x[:, N:]).view(M, -1, 128)
        scale = y.abs().amax(dim=-1).clamp(min=1e-4) / 448
        return [(y / scale[..., None]).view(M, N), scale]

    def in_torch(x):
        y, scale = exact(x)
        return y.to(torch.float8_e4m3fn), scale

    peers = {**copy_of(x, *outputs), "torch.compile": compiled(in_torch, x)}
    return Work([x], outputs, lambda: exact(x), peers, tolerance=[2**-4, 2**-10])


def cross_entropy(M, N, bn, threads):
    """A block walks one row of logits, with a running maximum."""

    @T.prim_func
    def loss(X: T.Tensor((M, N), BF16), Target: T.Tensor((M,), I32), Loss: T.Tensor((M,), F32)):
        with T.Kernel(M, threads=threads) as row:
            x = T.alloc_fragment((bn,), F32)
            reduced = T.alloc_fragment((1,), F32)
            peak = T.alloc_var(F32, init=-1e30)
            mass = T.alloc_var(F32, init=0.0)
            for step in T.serial(T.ceildiv(N, bn)):
                for j in T.Parallel(bn):
                    x[j] = T.if_then_else(step * bn + j < N, T.cast(X[row, step * bn + j], F32), -T.infinity(F32))
                T.reduce_max(x, reduced, dim=0)
                top = T.max(peak, reduced[0])
                for j in T.Parallel(bn):
                    x[j] = T.exp(x[j] - top)
                T.reduce_sum(x, reduced, dim=0)
                mass = mass * T.exp(peak - top) + reduced[0]
                peak = top
            if T.get_thread_binding() == 0:
                Loss[row] = T.log(mass) + peak - X[row, Target[row]]

    return loss


def cross_entropy_work(M, N):
    x, target = normal(M, N, scale=2), integers(torch.randint(N, (M,)))

    def in_torch(x, target):
        return F.cross_entropy(x.float(), target.long(), reduction="none")

    peers = {**copy_of(x), "torch.compile": compiled(in_torch, x, target)}
    return Work([x, target], [empty(M, dtype=F32)], lambda: [in_torch(x, target)], peers, tolerance=2**-14)


def column_sums(M, N, bm, bn, rows, threads):
    @T.prim_func
    def add_rows(X: T.Tensor((M, N), BF16), Sums: T.Tensor((N,), F32)):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, rows), threads=threads) as (bx, by):
            terms = T.alloc_fragment((bm, bn), F32)
            total = T.alloc_fragment((bn,), F32)
            T.clear(terms)
            for step in T.serial(rows // bm):
                for i, j in T.Parallel(bm, bn):
                    terms[i, j] += X[by * rows + step * bm + i, bx * bn + j]
            T.reduce_sum(terms, total, dim=0)
            for j in T.Parallel(bn):
                T.atomic_add(Sums[bx * bn + j], total[j])

    return add_rows


def column_sums_work(M, N):
    x, sums = normal(M, N), empty(N, dtype=F32)
    peers = {**copy_of(x), "torch": lambda: x.sum(dim=0, dtype=torch.float32)}
    return Work([x], [sums], lambda: [x.float().sum(dim=0)], peers, tolerance=2**-12, zeroed=[sums])


def whole_sum(N, bn, threads):
    @T.prim_func
    def add_all(X: T.Tensor((N,), F32), Sum: T.Tensor((1,), F32)):
        with T.Kernel(T.ceildiv(N, bn), threads=threads) as bx:
            x = T.alloc_fragment((bn,), F32)
            total = T.alloc_fragment((1,), F32)
            T.copy(X[bx * bn], x)
            T.reduce_sum(x, total, dim=0)
            if T.get_thread_binding() == 0:
                T.atomic_add(Sum[0], total[0])

    return add_all


def whole_sum_work(N):
    x, total = normal(N, dtype=F32) + 0.05, empty(1, dtype=F32)
    return Work(
        [x], [total], lambda: [x.double().sum()[None]], {**copy_of(x), "torch": x.sum}, tolerance=2**-14, zeroed=[total]
    )


def cumsum(M, N, bn, threads):
    @T.prim_func
    def scan(X: T.Tensor((M, N), F32), Y: T.Tensor((M, N), F32)):
        with T.Kernel(M, threads=threads) as row:
            x = T.alloc_shared((bn,), F32)
            carry = T.alloc_var(F32, init=0.0)
            for step in T.serial(T.ceildiv(N, bn)):
                T.copy(X[row, step * bn : (step + 1) * bn], x)
                T.cumsum(x, dim=0)
                for j in T.Parallel(bn):
                    Y[row, step * bn + j] = x[j] + carry
                carry += x[bn - 1]

    return scan


def cumsum_work(M, N):
    x, y = normal(M, N, dtype=F32).abs(), empty(M, N, dtype=F32)
    return Work(
        [x],
        [y],
        lambda: [x.double().cumsum(dim=1)],
        {**copy_of(x, y), "torch": lambda: x.cumsum(dim=1)},
        tolerance=2**-16,
    )


def top_k(M, N, count, bm, threads):
    """A router's choice: the greatest that is left, `count` times."""

    @T.prim_func
    def choose(X: T.Tensor((M, N), F32), Values: T.Tensor((M, count), F32), Places: T.Tensor((M, count), I32)):
        with T.Kernel(T.ceildiv(M, bm), threads=threads) as bx:
            x = T.alloc_fragment((bm, N), F32)
            candidates = T.alloc_fragment((bm, N), I32)
            peak = T.alloc_fragment((bm,), F32)
            place = T.alloc_fragment((bm,), I32)
            T.copy(X[bx * bm, 0], x)
            for rank in T.serial(count):
                T.reduce_max(x, peak, dim=1)
                for i, j in T.Parallel(bm, N):
                    candidates[i, j] = T.if_then_else(x[i, j] == peak[i], j, N)
                T.reduce_min(candidates, place, dim=1)
                for i, j in T.Parallel(bm, N):
                    x[i, j] = T.if_then_else(j == place[i], -T.infinity(F32), x[i, j])
                for i in T.Parallel(bm):
                    Values[bx * bm + i, rank] = peak[i]
                    Places[bx * bm + i, rank] = place[i]

    return choose


def top_k_work(M, N, count):
    x, outputs = normal(M, N, dtype=F32), [empty(M, count, dtype=F32), empty(M, count, dtype=I32)]

    def expected():
        return [part[:, :count] for part in x.sort(dim=1, descending=True, stable=True)]

    return Work([x], outputs, expected, {"torch": lambda: x.topk(count).values}, copy_of(x, *outputs), tolerance=0)


def embedding(M, N, vocabulary, bm, threads):
    @T.prim_func
    def gather(Table: T.Tensor((vocabulary, N), BF16), Token: T.Tensor((M,), I32), Y: T.Tensor((M, N), BF16)):
        with T.Kernel(T.ceildiv(M, bm), threads=threads) as bx:
            for i, j in T.Parallel(bm, N):
                Y[bx * bm + i, j] = Table[Token[bx * bm + i], j]

    return gather


def embedding_work(M, N, vocabulary):
    table, token, y = normal(vocabulary, N), integers(torch.randint(vocabulary, (M,))), empty(M, N)
    return Work(
        [table, token],
        [y],
        lambda: [table[token]],
        {**copy_of(y, y), "torch": lambda: F.embedding(token, table)},
        tolerance=0,
    )


def scatter_add(M, N, targets, bm, threads):
    @T.prim_func
    def scatter(X: T.Tensor((M, N), F32), Token: T.Tensor((M,), I32), Y: T.Tensor((targets, N), F32)):
        with T.Kernel(T.ceildiv(M, bm), threads=threads) as bx:
            for i, j in T.Parallel(bm, N):
                T.atomic_add(Y[Token[bx * bm + i], j], X[bx * bm + i, j])

    return scatter


def scatter_add_work(M, N, targets):
    x, token = normal(M, N, dtype=F32), integers(torch.randint(targets, (M,)))
    y, other, spread = empty(targets, N, dtype=F32), empty(targets, N, dtype=F32), token.long()[:, None].expand(M, N)
    peers = {
        "index_add_": lambda: other.zero_().index_add_(0, token, x),
        "scatter_add_": lambda: other.zero_().scatter_add_(0, spread, x),
    }
    return Work(
        [x, token], [y], lambda: [torch.zeros_like(y).index_add_(0, token, x)], peers, copy_of(x, y), 2**-16, zeroed=[y]
    )


def histogram(N, bins, bn, threads):
    @T.prim_func
    def count(X: T.Tensor((N,), I32), Counts: T.Tensor((bins,), I32)):
        with T.Kernel(N // bn, threads=threads) as bx:
            counts = T.alloc_shared((bins,), I32)
            T.clear(counts)
            for j in T.Parallel(bn):
                T.atomic_add(counts[X[bx * bn + j]], 1)
            for j in T.Parallel(bins):
                T.atomic_add(Counts[j], counts[j])

    return count


def histogram_work(N, bins):
    x, counts = torch.randint(bins, (N,), dtype=torch.int32, device="cuda"), empty(bins, dtype=I32)
    peers = {"torch.histc": lambda: torch.histc(x, bins, 0, bins)}
    return Work([x], [counts], lambda: [torch.bincount(x, minlength=bins)], peers, copy_of(x), 0, zeroed=[counts])


def chain(M, N, inner, layers, graph, bm, bn, bk):
    """The four kernels of an MLP block while decoding. Every layer launches them again."""
    tiles = dict(bm=bm, bn=bn, bk=bk, threads=128, stages=3)
    up, down = gemm(M, 2 * inner, N, **tiles), linear(M, N, inner, epilogue="residual", **tiles)
    return [rms_norm(M, N, 1, 128), up, silu_mul(M, inner, 1, 256, 128), down]


def chain_work(M, N, inner, layers, graph):
    x, normed, both, active = normal(M, N), empty(M, N), empty(M, 2 * inner), empty(M, inner)
    weights = [
        (normal(N), normal(2 * inner, N, scale=N**-0.5), normal(N, inner, scale=0.3 * inner**-0.5))
        for _ in range(layers)
    ]
    streams = [x, *(empty(M, N) for _ in range(layers))]
    finish = graphed if graph else lambda launch: launch

    def bind(kernels):
        normalize, expand, activate, contract = kernels

        def launch():
            for (gain, up, down), before, after in zip(weights, streams, streams[1:]):
                normalize(before, gain, normed)
                expand(normed, up, both)
                activate(both, active)
                contract(active, down, before, after)

        return finish(launch)

    def layer(x, gain, up, down):
        gate, value = F.linear(F.rms_norm(x, (N,), gain, EPSILON), up).chunk(2, dim=-1)
        return x + F.linear(F.silu(gate) * value, down)

    def in_torch(layer, convert=lambda tensor: tensor):
        stream = convert(x)
        for parameters in weights:
            stream = layer(stream, *map(convert, parameters))
        return stream

    peers = {"torch" + " in a graph" * graph: finish(lambda: in_torch(layer))}
    if graph:
        peers["torch.compile in a graph"] = finish(lambda: in_torch(torch.compile(layer, dynamic=False)))
    context = copy_of(*(tensor for parameters in weights for tensor in parameters))
    return Work([], streams[-1:], lambda: [in_torch(layer, torch.Tensor.float)], peers, context, 2**-4, bind=bind)


def tiles(names, *values):
    """A last value past the names asks for fast math."""
    return [dict(zip([*names.split(), "fast_math"], tiling)) for tiling in values]


def row(family, case, program, work, shape, tiny, tilings, compiled_peer=False):
    return Row(
        family,
        f"{case} {'x'.join(map(str, list(shape.values())[:2]))}",
        program,
        work,
        shape,
        tiny,
        tilings,
        compiled_peer,
    )


WIDE = tiles("bm threads", (1, 128), (1, 256), (2, 256))
LOGITS = tiles("bn threads", (2048, 128), (2048, 128, True), (8192, 256, True), (1024, 128, True))
CHAIN = tiles("bm bn bk", (16, 64, 64), (16, 32, 256), (64, 64, 128), (64, 16, 256))
MLP, SMALL_MLP = dict(M=8, N=1024, inner=3072, layers=28), dict(N=256, inner=256, layers=2, graph=False)

ROWS = [
    row("norms", "LayerNorm", layer_norm, layer_norm_work, dict(M=16384, N=5120), dict(M=4), WIDE),
    row("norms", "LayerNorm backward", layer_norm_backward, layer_norm_backward_work, dict(M=16384, N=4096),
        dict(M=64, N=1024), tiles("rows threads", (32, 256), (16, 128), (64, 512), (32, 512))),
    row("norms", "narrow RMSNorm", rms_norm, rms_norm_work, dict(M=524288, N=128), dict(M=64),
        tiles("bm threads", (1, 128), (1, 32), (32, 128))),
    row("norms", "add+RMSNorm", add_rms_norm, add_rms_norm_work, dict(M=8192, N=7168), dict(M=4), WIDE),
    row("norms", "RoPE", rope, rope_work, dict(tokens=16384, H=32, D=128), dict(tokens=3),
        tiles("heads threads", (32, 128), (32, 256), (8, 128))),
    row("norms", "SiLU-mul-quantise", silu_quantize, silu_quantize_work, dict(M=8192, N=7168), dict(M=40, N=256),
        tiles("bm threads", (32, 128), (32, 128, True), (8, 128, True), (64, 256, True)), compiled_peer=True),
    row("reductions", "cross-entropy", cross_entropy, cross_entropy_work, dict(M=4096, N=128256), dict(M=2, N=8448),
        LOGITS, compiled_peer=True),
    row("reductions", "cross-entropy", cross_entropy, cross_entropy_work, dict(M=8192, N=50257), dict(M=2, N=8273),
        LOGITS, compiled_peer=True),
    row("reductions", "column sums", column_sums, column_sums_work, dict(M=32768, N=4096), dict(M=1100, N=256),
        tiles("bm bn rows threads", (32, 128, 1024, 128), (8, 256, 256, 256), (64, 64, 512, 128))),
    row("reductions", "whole sum", whole_sum, whole_sum_work, dict(N=2**26), dict(N=20000),
        tiles("bn threads", (1024, 128), (4096, 128), (16384, 256))),
    row("reductions", "cumsum", cumsum, cumsum_work, dict(M=256, N=128256), dict(M=2, N=8448),
        tiles("bn threads", (1024, 128), (4096, 256), (8192, 1024))),
    row("reductions", "top-8", top_k, top_k_work, dict(M=32768, N=256, count=8), dict(M=70),
        tiles("bm threads", (32, 128), (4, 128), (16, 128))),
    row("gathers", "embedding", embedding, embedding_work, dict(M=16384, N=4096, vocabulary=128256),
        dict(M=8, vocabulary=20), tiles("bm threads", (1, 128), (1, 256), (4, 256))),
    row("gathers", "scatter-add", scatter_add, scatter_add_work, dict(M=32768, N=2048, targets=4096),
        dict(M=16, targets=3), tiles("bm threads", (1, 128), (1, 256), (8, 256))),
    row("gathers", "histogram", histogram, histogram_work, dict(N=2**25, bins=256), dict(N=32768),
        tiles("bn threads", (4096, 128), (16384, 256), (32768, 512))),
    Row("decode", "chain of 112 kernels, in a graph", chain, chain_work, dict(MLP, graph=True), SMALL_MLP, CHAIN,
        compiled_peer=True),
    Row("decode", "chain of 112 kernels, eager", chain, chain_work, dict(MLP, graph=False), SMALL_MLP, CHAIN),
]  # fmt: skip
