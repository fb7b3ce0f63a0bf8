"""Matrix products against cuBLAS."""

import functools

import gemm_fp8_scaled
import gemm_w4a16
import torch
from gemm import gemm
from method import Case, Launches, assert_close
from tuned import Tiles, Workload, tuned_case

import tilelang.language as T
from tilelang.cuda.intrinsics import make_mma_swizzle_layout
from tilewright.sparse import compress

TOLERANCE = {"float16": 2**-9, "bfloat16": 2**-7}


def tiling(block_M: int, block_N: int, block_K: int, stages: int, threads: int) -> Tiles:
    return {"block_M": block_M, "block_N": block_N, "block_K": block_K, "stages": stages, "threads": threads}


LARGE = [tiling(128, 256, 64, 3, 256), tiling(256, 128, 64, 3, 256)]
MEDIUM = [*LARGE, tiling(128, 128, 64, 4, 256), tiling(128, 128, 64, 3, 128), tiling(64, 128, 64, 4, 128)]
SMALL = [
    tiling(128, 64, 64, 4, 128),
    tiling(128, 64, 128, 4, 256),
    tiling(64, 128, 64, 4, 128),
    tiling(64, 128, 128, 4, 128),
    tiling(64, 64, 128, 4, 128),
]
SKINNY = [
    tiling(64, 64, 128, 4, 128),
    tiling(64, 32, 256, 4, 128),
    tiling(16, 64, 256, 4, 128),
    tiling(16, 32, 256, 4, 128),
]
FP8 = [tiling(128, 256, 128, 3, 256), tiling(256, 128, 128, 3, 256)]
SPARSE = [tiling(256, 128, 128, 3, 256), tiling(128, 256, 128, 2, 256), tiling(128, 128, 128, 4, 256)]
W4A16 = [{"block_N": rows, "block_K": depth, "threads": 2 * rows} for rows in (64, 128) for depth in (256, 512)]


def normal(*shape: int, dtype: str) -> torch.Tensor:
    return torch.randn(shape, device="cuda").to(getattr(torch, dtype))


def product(M: int, N: int, K: int, dtype: str = "float16", transpose_B: bool = True) -> Workload:
    a, b, c = (
        normal(M, K, dtype=dtype),
        normal(*((N, K) if transpose_B else (K, N)), dtype=dtype),
        normal(M, N, dtype=dtype),
    )
    right = b.T if transpose_B else b
    expected = a.float() @ right.float()

    def check() -> None:
        assert_close(c, expected, TOLERANCE[dtype])

    def rivals() -> Launches:
        from triton_gemm import triton_gemm

        launch = functools.partial(triton_gemm, a, right, c)
        launch()
        check()
        return {"Triton": launch}

    peer = {"cuBLAS": lambda: torch.matmul(a, right, out=c)}
    return Workload([a, b], [c], check, peer, 2 * M * N * K, rivals=rivals)


def fp8_product(size: int) -> Workload:
    a, b = (normal(size, size, dtype="float8_e4m3fn") for _ in range(2))
    c, one = normal(size, size, dtype="bfloat16"), torch.ones((), device="cuda")
    expected = a.float() @ b.float().T
    peer = functools.partial(torch._scaled_mm, a, b.T, one, one, out_dtype=c.dtype, use_fast_accum=True)
    # The tensor cores keep only about 14 bits of an fp8 product's running sum.
    return Workload([a, b], [c], lambda: assert_close(c, expected, 2**-4), {"torch._scaled_mm": peer}, 2 * size**3)


def scaled_fp8_product(size: int) -> Workload:
    group = gemm_fp8_scaled.GROUP
    a, b = (normal(size, size, dtype="float8_e4m3fn") for _ in range(2))
    a_scale, b_scale = (normal(size // group, columns, dtype="float32") for columns in (size, size // group))
    c, one = normal(size, size, dtype="bfloat16"), torch.ones((), device="cuda")
    left = a.float() * a_scale.repeat_interleave(group, dim=0).T
    expected = left @ (b.float().T * b_scale.repeat_interleave(group, dim=0).repeat_interleave(group, dim=1))
    peer = {"torch._scaled_mm": functools.partial(torch._scaled_mm, a, b.T, one, one, out_dtype=c.dtype)}
    return Workload([a, b, a_scale, b_scale], [c], lambda: assert_close(c, expected, 2**-7), peer, 2 * size**3)


def w4a16_product(M: int, N: int, K: int) -> Workload:
    a, c, scale = (normal(*shape, dtype="float16") for shape in [(M, K), (M, N), (K // gemm_w4a16.GROUP, N)])
    levels = torch.randint(16, (N, K), dtype=torch.uint8, device="cuda")
    packed = torch.from_numpy(gemm_w4a16.pack(levels.cpu().numpy())).to(a.device)
    weights = (levels.float() - gemm_w4a16.ZERO_POINT) * scale.repeat_interleave(gemm_w4a16.GROUP, dim=0).T
    halves = weights.half().contiguous()
    expected = a.float() @ halves.float().T
    peer = {"cuBLAS on float16": lambda: torch.matmul(a, halves.T, out=c)}
    return Workload([a, packed, scale], [c], lambda: assert_close(c, expected, 2**-9), peer, 2 * M * N * K)


def sparse_product(size: int) -> Workload:
    a, b, c = (normal(size, size, dtype="float16") for _ in range(3))
    groups = a.view(size, -1, 4)
    groups.scatter_(-1, groups.abs().argsort(-1)[..., :2], 0)
    expected = a.float() @ b.float().T
    peer = {"cuSPARSELt": functools.partial(torch._cslt_sparse_mm, torch._cslt_compress(a), b.T)}
    return Workload([*compress(a), b], [c], lambda: assert_close(c, expected, 2**-9), peer, 2 * size**3)


def sparse_gemm(size: int, block_M: int, block_N: int, block_K: int, stages: int, threads: int):
    """A has 2:4 sparsity, and B is stored as (N, K)."""

    @T.prim_func
    def matmul(
        A: T.Tensor((size, size // 2), T.float16),
        E: T.Tensor((size, size // 16), T.int16),
        B: T.Tensor((size, size), T.float16),
        C: T.Tensor((size, size), T.float16),
    ):
        with T.Kernel(size // block_N, size // block_M, threads=threads) as (bx, by):
            A_tile = T.alloc_shared((block_M, block_K // 2), T.float16)
            E_tile = T.alloc_shared((block_M, block_K // 16), T.int16)
            B_tile = T.alloc_shared((block_N, block_K), T.float16)
            total = T.alloc_fragment((block_M, block_N), T.float32)
            T.clear(total)
            for step in T.Pipelined(size // block_K, num_stages=stages):
                T.copy(A[by * block_M, step * (block_K // 2)], A_tile)
                T.copy(E[by * block_M, step * (block_K // 16)], E_tile)
                T.copy(B[bx * block_N, step * block_K], B_tile)
                T.gemm_sp(A_tile, E_tile, B_tile, total, transpose_B=True)
            T.copy(total, C[by * block_M, bx * block_N])

    return matmul


def pinned_gemm(size: int):
    """As a tutorial would write it: small tiles, with the layouts and the order of the blocks chosen by hand."""

    @T.prim_func
    def matmul(
        A: T.Tensor((size, size), T.float16), B: T.Tensor((size, size), T.float16), C: T.Tensor((size, size), T.float16)
    ):
        with T.Kernel(size // 128, size // 128, threads=128) as (bx, by):
            A_tile = T.alloc_shared((128, 32), T.float16)
            B_tile = T.alloc_shared((32, 128), T.float16)
            total = T.alloc_fragment((128, 128), T.float32)
            T.annotate_layout({tile: make_mma_swizzle_layout(tile) for tile in (A_tile, B_tile)})
            T.use_swizzle(panel_size=10)
            T.clear(total)
            for step in T.Pipelined(size // 32, num_stages=3):
                T.copy(A[by * 128, step * 32], A_tile)
                T.copy(B[step * 32, bx * 128], B_tile)
                T.gemm(A_tile, B_tile, total)
            T.copy(total, C[by * 128, bx * 128])

    return matmul


def gemm_case(group: str, shape: tuple[int, int, int], candidates: list[Tiles], note: str = "", **options) -> Case:
    name = "x".join(map(str, shape)) + note
    program, workload = functools.partial(gemm, *shape, **options), functools.partial(product, *shape, **options)
    return tuned_case(group, name, program, candidates, workload)


def cases() -> list[Case]:
    cube = (4096, 4096, 4096)
    return [
        gemm_case("gemm", cube, LARGE),
        gemm_case("gemm", cube, LARGE, " B as (K, N)", transpose_B=False),
        gemm_case("gemm", cube, LARGE, " bf16", dtype="bfloat16"),
        gemm_case("gemm", (8192, 8192, 8192), LARGE),
        gemm_case("gemm", (4096, 14336, 4096), LARGE),
        gemm_case("gemm", (4096, 4096, 14336), LARGE),
        gemm_case("gemm", (8192, 8192, 1024), LARGE),
        gemm_case("gemm_odd", (1024, 1024, 1024), SMALL),
        gemm_case("gemm_odd", (2048, 2048, 2048), MEDIUM),
        gemm_case("gemm_odd", (128, 8192, 8192), SMALL),
        gemm_case("gemm_odd", (16, 8192, 8192), SKINNY),
        gemm_case(
            "gemm_odd", (4000, 4104, 4040), [*MEDIUM, tiling(128, 208, 64, 3, 256), tiling(192, 192, 64, 3, 384)]
        ),
        tuned_case(
            "gemm_odd",
            "4096x4096x4096 M dynamic",
            lambda **tiles: gemm(T.dynamic("M"), 4096, 4096, **tiles),
            LARGE,
            lambda: product(*cube),
        ),
        tuned_case(
            "gemm_sparse", "4096x4096x4096", functools.partial(sparse_gemm, 4096), SPARSE, lambda: sparse_product(4096)
        ),
        tuned_case(
            "gemm_tutorial",
            "4096x4096x4096",
            lambda: pinned_gemm(4096),
            [{}],
            lambda: product(*cube, transpose_B=False),
        ),
        *(
            tuned_case(
                "gemm_fp8",
                f"{size}x{size}x{size}",
                functools.partial(gemm, size, size, size, "float8_e4m3fn", out_dtype="bfloat16"),
                FP8,
                functools.partial(fp8_product, size),
            )
            for size in (4096, 8192)
        ),
        *(
            tuned_case(
                "gemm_fp8_scaled",
                f"{size}x{size}x{size}",
                functools.partial(gemm_fp8_scaled.gemm_fp8_scaled, size, size, size),
                [{"block_M": 128, "threads": 256}, {"block_M": 192, "threads": 384}],
                functools.partial(scaled_fp8_product, size),
            )
            for size in (4096, 8192)
        ),
        *(
            tuned_case(
                "w4a16",
                f"{rows}x14336x8192",
                functools.partial(gemm_w4a16.gemm_w4a16, rows, 14336, 8192, block_M=max(rows, 8)),
                W4A16,
                functools.partial(w4a16_product, rows, 14336, 8192),
            )
            for rows in (1, 16)
        ),
    ]
