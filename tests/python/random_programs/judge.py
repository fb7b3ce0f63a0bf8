"""Runs a program on one target, in a child process, and compares every tensor with the model's."""

import contextlib
import dataclasses
import functools
import linecache
import math
import multiprocessing
import os
import re
import threading
import traceback
import warnings
import zlib

import ml_dtypes
import numpy as np
import tqdm

from . import model
from .generate import generate

SIMULATED = ("sm_80", "sm_90a")
SIMULATED_SMS = 2  # So few that persistent blocks come round again.
SECONDS_ALLOWED = 120
FEATURES = {
    "TMA and wgmma": ("cp.async.bulk.tensor", "wgmma.mma_async"),
    "mma.sync": ("mma.sync",),
    "merged tiles": ("tiles side by side",),
    "streamed scalars": ("_ahead[",),
    "exchanges": ("_exchange[",),
}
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


def as_array(argument, is_misaligned):
    """The array to pass, and the storage of which it is part."""
    dtype = getattr(ml_dtypes, argument.dtype, argument.dtype)
    *rows, columns = argument.before.shape
    shape = (*rows, argument.strides[0] if argument.strides else columns)
    memory = np.full(math.prod(shape) + 1, PADDING, np.float32).astype(dtype)
    storage = (memory[1:] if is_misaligned else memory[:-1]).reshape(shape)
    storage[..., :columns] = argument.before.astype(np.float32)
    return storage[..., :columns], storage


@functools.lru_cache(maxsize=1)  # Each target asks in turn.
def trace(source):
    name = f"program_{zlib.crc32(source.encode()):08x}.py"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"__name__": "program"}
    exec(compile(source, name, "exec"), namespace)
    return namespace["main"]


evaluate = functools.lru_cache(maxsize=1)(model.evaluate)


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

    arguments = evaluate(source)
    tensors = {
        name: as_array(a, name.endswith("_odd")) for name, a in arguments.items() if isinstance(a, model.Argument)
    }
    values = [tensors[name][0] if name in tensors else a for name, a in arguments.items()]
    machine = {"c": "c", "gpu": "cuda"}.get(target, {"kind": "cuda", "arch": target})
    kernel = tilewright.compile(trace(source), target=machine)
    if target in ("c", "gpu"):
        (kernel if target == "c" else kernel.offload)(*values)
    else:
        with tilewright.simulate(arch=target, sm_count=SIMULATED_SMS):
            kernel.simulate(*values)
    report = "".join(mismatch(name, arguments[name].after, *arrays) for name, arrays in tensors.items())
    code = kernel.get_kernel_source()
    features = frozenset(name for name, marks in FEATURES.items() if all(mark in code for mark in marks))
    return Verdict("wrong" if report else "right", report, features)


def serve(pipe):
    os.environ.update(TILELANG_DISABLE_CACHE="1", TILELANG_PRINT_ON_COMPILATION="0")
    warnings.simplefilter("ignore")
    tqdm.tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process would leak.
    with contextlib.suppress(EOFError):
        for source, target in iter(pipe.recv, None):
            try:
                pipe.send(run_here(source, target))
            except Exception as error:
                pipe.send(Verdict(type(error).__name__, f"{error}\n\n{traceback.format_exc(limit=-2)}"))


@functools.cache
def worker():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=serve, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    return child, ours


def judge(source, target):
    """Survives a crash or a hang of the compiler or the kernel."""
    child, pipe = worker()
    pipe.send((source, target))
    try:
        verdict = pipe.recv() if pipe.poll(SECONDS_ALLOWED) else Verdict("hang")
    except EOFError:
        child.join()
        verdict = Verdict("crash", f"exit status {child.exitcode}")
    # After a fault, a GPU refuses all further work from that process.
    if verdict.kind in ("crash", "hang") or (target == "gpu" and verdict.kind != "right"):
        child.kill()
        worker.cache_clear()
    return verdict


def try_program(program, targets):
    """Of a seed or a path: the source, and each target's verdict."""
    source = generate(program) if isinstance(program, int) else program.read_text()
    return source, {target: judge(source, target) for target in targets_for(source, targets)}
