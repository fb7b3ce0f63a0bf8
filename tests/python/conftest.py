"""What every test shares: the `gpu` marker, a private cache, and a device to run kernels on."""

import dataclasses
import os
import sys

import pytest


def gpu_arch():
    from tilewright import target

    return target.gpu_arch()


def pytest_addoption(parser):
    parser.addoption(
        "--refresh-snapshots", action="store_true", help="rewrite the pinned CUDA in place of comparing it"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_arch() is None:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test sees what an earlier run compiled, or leaves anything in the user's cache."""
    os.environ["TILELANG_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TILELANG_PRINT_ON_COMPILATION"] = "0"


@pytest.fixture
def own_process(tmp_path, monkeypatch):
    """Undoes what a command that runs in this process does to it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))


@dataclasses.dataclass(frozen=True)
class Device:
    """Runs kernels for one architecture on host arrays: on the GPU if there is one that can, else in the simulator."""

    arch: str

    @property
    def is_gpu(self):
        from tilewright import target

        gpu = gpu_arch()
        return gpu is not None and target.runs_on(self.arch, gpu)

    def kernel(self, program, *args, **kwargs):
        """Of a PrimFunc with the options of `tilelang.compile`, or of a jit function with its own arguments."""
        import tilewright

        target = {"kind": "cuda", "arch": self.arch}
        if isinstance(program, tilewright.JITImpl):
            with tilewright.Target(target):
                return program.compile(*args, **kwargs)
        return tilewright.compile(program, *args, target=target, **kwargs)

    def run(self, kernel, *arrays):
        return kernel.offload(*arrays) if self.is_gpu else kernel.simulate(*arrays)

    def compile(self, program, *args, **kwargs):
        """As `kernel`, but gives a function of NumPy or torch CPU arrays."""
        kernel = self.kernel(program, *args, **kwargs)
        return lambda *arrays: self.run(kernel, *arrays)


@pytest.fixture(params=["sm_80", "sm_90a"])
def device(request):
    return Device(request.param)


@pytest.fixture(params=["c", "sm_80", "sm_90a"])
def anywhere(request):
    """Compiles a PrimFunc for each target, with its last parameter as the result."""
    import tilewright

    if request.param == "c":
        return lambda program: tilewright.compile(program, out_idx=-1, target="c")
    return lambda program: Device(request.param).compile(program, out_idx=-1)
