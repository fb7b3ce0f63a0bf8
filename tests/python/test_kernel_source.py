"""Kernels are traced from their source, however it was saved and whatever it leaves out of the closure."""

import runpy
import subprocess
import sys

import pytest

from tilewright.errors import KernelError

PROGRAM = '''\
from __future__ import annotations
import tilewright.language as T
from tilewright.tracing import EagerProgram

def outer(rows):
    def factory(columns, dtype):
        @T.prim_func
        def main(输入: T.Tensor((rows, columns), dtype)):
            """Text at
the margin."""
            with T.Kernel(1):
# A comment at the margin: 注释
                共享 = T.alloc_shared((4,), "int32")
                共享[0] = 1
                输入[0, 0] = 共享[INDEX]
        return main
    return factory(5, "int8")

def eager(dtype):
    def double(A):
        n = T.const("n")
        A: T.Tensor((n,), dtype)
    return EagerProgram(double)
'''


def load(path, data, index=0):
    path.write_bytes(data)
    return runpy.run_path(str(path), {"INDEX": index})


def test_variables_used_only_in_postponed_annotations_are_found(tmp_path):
    module = load(tmp_path / "clean.py", PROGRAM.encode())
    (tensor,) = module["outer"](3).buffer_map.values()
    assert (tensor.name, tensor.shape, tensor.dtype) == ("输入", (3, 5), "int8")
    (tensor,) = module["eager"]("float16").trace({}, {"n": 7}).buffer_map.values()
    assert (tensor.shape, tensor.dtype) == ((7,), "float16")


@pytest.mark.parametrize(
    "data",
    [
        PROGRAM.replace("\n", "\r\n").encode(),
        PROGRAM.encode("utf-8-sig"),
        PROGRAM.replace("    ", "\t").encode(),
        ("# coding: gbk\n" + PROGRAM.replace("\n\n", "\n", 1)).encode("gbk"),
    ],
    ids=["crlf", "bom", "tabs", "gbk"],
)
def test_a_file_as_people_save_it_traces_alike(tmp_path, data):
    clean = load(tmp_path / "clean.py", PROGRAM.encode())["outer"](3).script()
    assert load(tmp_path / "saved.py", data)["outer"](3).script() == clean
    with pytest.raises(KernelError, match=r"wrong.py:15: `共享`.*\n    输入\[0, 0\] = 共享\[INDEX\]\n"):
        load(tmp_path / "wrong.py", data, index=(0, 0))["outer"](3)


def test_a_kernel_without_source_says_so():
    with pytest.raises(OSError, match="source of `main` is not available.*linecache"):
        exec("import tilewright.language as T\n@T.prim_func\ndef main(): pass", {})


def test_importing_the_language_loads_nothing_heavy():
    check = "import sys, tilewright.language; print(sorted({'numpy', 'torch', 'pytest'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout == "[]\n"
