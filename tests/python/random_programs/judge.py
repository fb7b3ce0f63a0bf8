"""Runs a program on one target, in a process of its own, and compares every tensor with the model's."""

import dataclasses
import linecache
import multiprocessing
import re
import traceback
import warnings
import zlib

import ml_dtypes
import numpy as np

from . import model

SIMULATED = ("sm_80", "sm_90a")
SECONDS_ALLOWED = 120
PADDING = 1  # What lies between the rows of a strided tensor, and must stay there.


@dataclasses.dataclass(frozen=True)
class Verdict:
    kind: str  # "right", "wrong", "hang", "crash", or the name of an exception.
    details: str = ""
    features: frozenset = frozenset()  # Of the generated code.

    @property
    def signature(self):
        """Alike for programs that probably meet the same fault."""
        if self.kind == "wrong":
            return self.kind
        headline = re.sub(r"\S*\.py:\d+:?|`[^`]*`|\d+", "_", self.details.strip().partition("\n")[0])
        return f"{self.kind} {headline[:120]}"


def targets_for(source, wanted):
    return [target for target in wanted if target != "c" or "get_thread_binding" not in source]


def as_array(argument):
    """The array to pass, and the storage of which it is part."""
    dtype = getattr(ml_dtypes, argument.dtype, argument.dtype)
    if argument.strides is None:
        storage = argument.before.astype(np.float32).astype(dtype)
        return storage, storage
    rows, columns = argument.before.shape
    storage = np.full((rows, argument.strides[0]), PADDING, np.float32).astype(dtype)
    storage[:, :columns] = argument.before.astype(np.float32)
    return storage[:, :columns], storage


def trace(source):
    name = f"program_{zlib.crc32(source.encode()):08x}.py"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"__name__": "program"}
    exec(compile(source, name, "exec"), namespace)
    return namespace["main"]


def mismatch(name, expected, array, storage):
    got = array.astype(np.float64)
    wrong = np.argwhere(got != expected)
    if len(wrong) > 0:
        at = tuple(map(int, wrong[0]))
        return f"{name}{list(at)} is {got[at]}, not {expected[at]}; {len(wrong)} of {got.size} elements are wrong\n"
    if np.any(storage[..., array.shape[-1] :].astype(np.float64) != PADDING):
        return f"{name} was written between its rows\n"
    return ""


def run_here(source, target):
    """`target` is "c", an architecture to simulate, or "gpu"."""
    import tilewright

    arguments = model.evaluate(source)
    tensors = {name: as_array(a) for name, a in arguments.items() if isinstance(a, model.Argument)}
    values = [tensors[name][0] if name in tensors else a for name, a in arguments.items()]
    machine = {"c": "c", "gpu": "cuda"}.get(target, {"kind": "cuda", "arch": target})
    kernel = tilewright.compile(trace(source), target=machine)
    {"c": kernel, "gpu": kernel.offload}.get(target, kernel.simulate)(*values)
    report = "".join(mismatch(name, arguments[name].after, *arrays) for name, arrays in tensors.items())
    code = kernel.get_kernel_source()
    marks = {"TMA": "cp.async.bulk.tensor", "wgmma": "wgmma.mma_async", "mma.sync": "mma.sync"}
    return Verdict("wrong" if report else "right", report, frozenset(name for name in marks if marks[name] in code))


def report_to(pipe, source, target):
    warnings.simplefilter("ignore")
    try:
        pipe.send(run_here(source, target))
    except Exception as error:
        pipe.send(Verdict(type(error).__name__, f"{error}\n\n{traceback.format_exc(limit=-2)}"))


def judge(source, target):
    """Survives a crash or a hang of the compiler or the kernel."""
    # Children come from a server that has imported the compiler but touched no GPU, whose driver survives no fork.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tilewright", "tilewright.language", "tilewright.compilation.kernel", __name__])
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=report_to, args=(theirs, source, target))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS_ALLOWED) else Verdict("hang")
    except EOFError:
        child.join()
        return Verdict("crash", f"exit status {child.exitcode}")
    finally:
        child.kill()
        child.join()
        ours.close()
