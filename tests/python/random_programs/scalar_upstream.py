"""TileLang's own results for random scalar expressions, as a check on the model. It needs a GPU."""

import re

import numpy as np

from . import upstream
from .scalar_model import DTYPES, FLOATS, is_narrow
from .scalar_programs import ScalarProgram

COUNT = 14  # One expression that its device compiler refuses loses the whole kernel.
#: Its conversions between integers and the other floats round in ways of their own.
COMPARED = [dtype for dtype in DTYPES if dtype not in FLOATS or dtype in ("float16", "float32", "float64")]


def _differs(program, text, value):
    """Might the expression meet one of the differences that docs/compatibility.md lists?"""
    names = program.names_in(text)
    dtypes = {program.names[name].dtype for name in names} | set(re.findall(r"'(\w+)'", text))
    narrow = {dtype for dtype in dtypes if is_narrow(dtype) and dtype != "bool"}
    has_floats = value.dtype in FLOATS or any(dtype in FLOATS for dtype in dtypes)
    spelt_out = " ".join([text, *map(program.definition, names)])
    return (
        len(narrow) > 1
        or re.search(r"\d{10}", text)
        or (narrow and "if_then_else" in text)
        or value.double
        or re.search(r"e-50|e10|e30|16777217\.0", text)
        or (has_floats and "*" in spelt_out and re.search(r" [-+] ", text))
        or (has_floats and re.search(r"\((0|1|-0\.0)\)|(\b\w+\b) \S+ \2\b", text))
    )


def _is_comparable(program, text, value):
    if "clamped_in_steps" in text:
        return True
    tilelang = upstream.load()
    names = {name: tilelang.tvm.tirx.Var(name, program.names[name].dtype) for name in program.names_in(text)}
    try:
        theirs = tilelang.tvm.tirx.convert(eval(text, {"T": tilelang.language, "np": np, **names}))
    except Exception:
        return False
    lacks_function = (
        ("popcount" in text and value.dtype not in ("uint32", "uint64"))
        or ("clz" in text and any(is_narrow(str(name.dtype)) for name in names.values()))
        or (re.search("copysign|truncmod", text) and value.dtype == "float16")
    )
    return theirs.dtype == value.dtype and not lacks_function and not _differs(program, text, value)


def program_for(seed):
    return ScalarProgram(seed, COUNT, "threads", COMPARED, _is_comparable)


def launch(trace, source, arrays):
    import torch

    kernel = upstream.compiled(trace, source)
    tensors = [torch.from_numpy(array).cuda() for array in arrays]
    kernel(*tensors)
    for array, tensor in zip(arrays, tensors, strict=True):
        array[:] = tensor.cpu().numpy()
