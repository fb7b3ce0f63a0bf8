"""Kernels that memory bounds, against the bytes a second of a plain copy."""

import functools
from collections.abc import Callable, Sequence

import torch
from add import add
from cast_fp8 import LARGEST, LEAST_PEAK, cast_fp8
from matmul_rows import normal
from method import Case, Launches, assert_close
from rms_norm import EPSILON, rms_norm
from softmax import softmax
from transpose import transpose
from tuned import Workload, tuned_case

ROW_TILES = {
    4096: [{"threads": 128}, {"threads": 256}, {"threads": 512}],
    32768: [{"threads": 1024}, *({"threads": threads, "in_shared": True} for threads in (256, 512, 1024))],
}
TRANSPOSE_TILES = [{"block": 64, "threads": 128}, {"block": 64, "threads": 256}, {"block": 128, "threads": 256}]


def streaming(
    inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], check: Callable[[], None], in_torch: Callable
) -> Workload:
    moved = sum(tensor.nbytes for tensor in (*inputs, *outputs))
    source = normal(1 << 27, dtype="float16")
    copy = functools.partial(torch.empty_like(source).copy_, source)

    def rivals() -> Launches:
        return {"torch.compile": functools.partial(torch.compile(in_torch, dynamic=False), *inputs)}

    return Workload(inputs, outputs, check, {"device copy": copy}, moved, "TB/s", rivals, peer_work=2 * source.nbytes)


def mapping(in_torch: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], tolerance: float) -> Workload:
    expected = in_torch(*(tensor.float() for tensor in inputs))
    out = torch.empty_like(expected, dtype=inputs[0].dtype)
    return streaming(inputs, [out], lambda: assert_close(out, expected, tolerance), in_torch)


def softmax_workload(rows: int, columns: int) -> Workload:
    return mapping(lambda x: x.softmax(dim=1), [normal(rows, columns, dtype="bfloat16")], 2**-8)


def rms_norm_workload(rows: int, columns: int) -> Workload:
    inputs = [normal(rows, columns, dtype="bfloat16"), normal(columns, dtype="bfloat16")]
    return mapping(lambda x, weight: torch.nn.functional.rms_norm(x, [columns], weight, EPSILON), inputs, 2**-8)


def transpose_workload(rows: int, columns: int) -> Workload:
    return mapping(lambda x: x.T.contiguous(), [normal(rows, columns, dtype="bfloat16")], 0)


def add_workload(size: int) -> Workload:
    return mapping(lambda a, b: a + b, [normal(size, dtype="float16") for _ in range(2)], 2**-11)


def cast_workload(rows: int, columns: int) -> Workload:
    def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scale = x.float().abs().amax(dim=1).clamp(min=LEAST_PEAK) / LARGEST
        return (x / scale[:, None]).to(torch.float8_e4m3fn), scale

    def check() -> None:
        assert_close(scale, expected_scale, 2**-20)
        assert_close(y.float() * scale[:, None], x, 2**-4)

    x = normal(rows, columns, dtype="bfloat16")
    y, scale = quantize(x)
    expected_scale = scale.clone()
    return streaming([x], [y, scale], check, quantize)


def cases() -> list[Case]:
    rows = [
        tuned_case(
            "memory",
            f"{program.__name__} {shape[0]}x{shape[1]}",
            functools.partial(program, *shape),
            candidates,
            functools.partial(workload, *shape),
        )
        for shape in [(32768, 4096), (4096, 32768)]
        for program, workload, candidates in [
            (softmax, softmax_workload, ROW_TILES[shape[1]]),
            (rms_norm, rms_norm_workload, ROW_TILES[shape[1]]),
            (transpose, transpose_workload, TRANSPOSE_TILES),
            (cast_fp8, cast_workload, ROW_TILES[shape[1]]),
        ]
    ]
    return rows + [
        tuned_case(
            "memory",
            f"add {name}",
            functools.partial(add, size, "float16"),
            [{}],
            functools.partial(add_workload, size),
        )
        for name, size in [("2^27", 1 << 27), ("2^27 - 1", (1 << 27) - 1)]
    ]
