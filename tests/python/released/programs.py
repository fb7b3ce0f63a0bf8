"""The programs whose stored data is in this folder. Run by an older version, this file writes that data again:

tilewright run programs.py
"""

import os
import pathlib
import shutil
import tempfile

import tilelang
import tilelang.language as T
from tilewright import cache
from tilewright.profiler import Profiler

HERE = pathlib.Path(__file__).parent
CONFIGS = [{"tile": tile} for tile in (8, 16, 32)]


def doubler(n, tile=4):
    @T.prim_func
    def double(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, tile), threads=32) as b:
            staged = T.alloc_shared((tile,), "float32")
            T.fill(staged, 0)
            T.copy(A[b * tile], staged)
            for i in T.Parallel(tile):
                B[b * tile + i] = staged[i] * 2

    return double


def tuned(factory=doubler):
    return tilelang.autotune(configs=CONFIGS)(tilelang.jit(out_idx=-1, target="c")(factory))


if __name__ == "__main__":
    os.environ["TILELANG_CACHE_DIR"] = tempfile.mkdtemp()
    timings = iter([3.0, 1.0, 2.0, 3.0, 2.0, 1.0])
    Profiler.do_bench = lambda *args, **options: next(timings)
    assert [tuned()(n).config["tile"] for n in (100, 200)] == [16, 32]
    (HERE / "cache").mkdir(exist_ok=True)
    for entry in pathlib.Path(cache.folder()).glob("*.entry"):
        if b"machine code of" not in entry.read_bytes():
            shutil.copy(entry, HERE / "cache")
    tilelang.compile(doubler(T.dynamic("n"), 32), target="cuda").export(HERE / "twice", "sm_80")
