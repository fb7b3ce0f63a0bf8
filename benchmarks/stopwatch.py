"""Prints the seconds or bytes that one thing takes in a new process. `tilelang` is whichever is first on the path."""

import importlib
import sys
import time

HOPPER = {"kind": "cuda", "arch": "sm_90a"}

PROGRAMS = {
    "add": lambda example: example.add(1 << 20, "float16"),
    "gemm": lambda example: example.gemm(4096, 4096, 4096),
    "attention": lambda example: example.attention(4, 16, 4096, 128),
}


def time_import(module: str) -> float:
    start = time.perf_counter()
    importlib.import_module(module)
    return time.perf_counter() - start


def require_compiler(compiler: str) -> None:
    import tilelang

    if compiler != ("tilewright" if "tilewright" in tilelang.__version__ else "upstream"):
        sys.exit(f"expected the tilelang of {compiler}, but found {tilelang.__file__}")


def time_compile(name: str, compiler: str) -> float:
    """From Python to machine code, with no GPU."""
    import tilelang

    require_compiler(compiler)
    example = importlib.import_module(name)
    tilelang.disable_cache()
    start = time.perf_counter()
    kernel = tilelang.compile(PROGRAMS[name](example), target=HOPPER)
    if compiler == "tilewright":
        len(kernel.cubin)  # Without a GPU, machine code is made only on request.
    return time.perf_counter() - start


def time_first_call() -> float:
    """From Python to a launched GEMM, through whatever the disk cache holds."""
    import torch
    from gemm import gemm

    import tilelang

    a, b, c = (torch.zeros(4096, 4096, dtype=torch.float16, device="cuda") for _ in range(3))
    torch.cuda.synchronize()
    start = time.perf_counter()
    tilelang.compile(gemm(4096, 4096, 4096), target="cuda")(a, b, c)
    return time.perf_counter() - start


def resident_bytes(field: str) -> int:
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(field))


def peak_of_compile(name: str) -> int:
    """Above the bare interpreter, with the imports and NVRTC."""
    bare = resident_bytes("VmRSS")
    time_compile(name, "tilewright")
    return resident_bytes("VmHWM") - bare


if __name__ == "__main__":
    timers = {"import": time_import, "compile": time_compile, "first_call": time_first_call, "peak": peak_of_compile}
    print(timers[sys.argv[1]](*sys.argv[2:]))
