"""Launches: against a mock of the driver, and on a real GPU where there is one."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tilelang
import tilelang.language as T
from tilewright.toolchain import nvrtc

MOCK = Path(__file__).with_name("mock_driver")


def test_against_the_mock_driver(tmp_path):
    """A process has one driver for life, so the mock's tests run in another."""
    headers = [f"-I{folder}" for folder in nvrtc.find().include_folders()]
    library = tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", *headers, "-o", library, MOCK / "libcuda.c"], check=True)
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", MOCK / "launches.py"],
        env={**os.environ, "LD_LIBRARY_PATH": search_path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def torch():
    import torch

    return torch


@tilelang.jit
def increment(A):
    n = T.dynamic("n", "int64")
    A: T.Tensor((n,), "float16")
    B = T.empty((n,), "float16")
    with T.Kernel(T.ceildiv(n, 2048), threads=128) as b:
        for i in T.Parallel(2048):
            B[b * 2048 + i] = A[b * 2048 + i] + 1
    return B


@pytest.mark.gpu
@pytest.mark.parametrize("start, size", [(0, 0), (0, 4096), (1, 4096), (3, 5001), (0, 2**31 + 4099)])
def test_sizes_and_odd_addresses(torch, start, size):
    a = torch.randn(start + size, device="cuda", dtype=torch.float16)[start:]
    assert torch.equal(increment(a), a + 1)


@pytest.mark.gpu
def test_threads_on_side_streams(torch):
    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = torch.zeros(1 << 20, device="cuda", dtype=torch.float16)
            torch.cuda._sleep(10_000_000)
            return increment(a.fill_(value)).unique().tolist()

    assert list(ThreadPoolExecutor(4).map(work, range(8))) == [[value + 1] for value in range(8)]


@pytest.mark.gpu
def test_a_graph_captures_even_the_first_call(torch):
    a, graph = torch.zeros(5000, device="cuda", dtype=torch.float16), torch.cuda.CUDAGraph()
    fresh = tilelang.jit(increment.func, compile_flags="-DFIRST_USE_IN_A_GRAPH")
    with torch.cuda.graph(graph):
        b = fresh(fresh(a))
    a.fill_(5)
    graph.replay()
    assert b.unique().tolist() == [7]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["event", "cupti", "cudagraph"])
def test_do_bench_on_a_gpu(torch, backend):
    a = torch.zeros(1 << 20, device="cuda", dtype=torch.float16)
    low, high = tilelang.profiler.do_bench(lambda: increment(a), 1, 5, quantiles=[0.1, 0.9], backend=backend)
    assert 0 < low <= high
