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
from .program import MISALIGNED

SIMULATED = ("sm_80", "sm_90a")
SIMULATED_SMS = 2  # So few that persistent blocks come round again.
SECONDS_ALLOWED = 120
FEATURES = {
    "TMA and wgmma": ("cp.async.bulk.tensor", "wgmma.mma_async"),
    "mma.sync": ("mma.sync",),
    "merged tiles": ("tiles side by side",),
    "streamed scalars": ("_ahead[",),
    "early reads": ("_early[",),
    "exchanges": ("_exchange[",),
    "spills": ("_exchange,",),  # Among the parameters.
}
PADDING = 7  # What lies around a tensor and between its rows, and must stay there.
MARGIN = 256  # Elements of it at each end.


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


class Tensor:
    """An argument, within memory whose other elements the kernel must leave alone."""

    def __init__(self, argument, is_misaligned):
        self.argument, self.start = argument, MARGIN + is_misaligned
        *rows, columns = argument.before.shape
        self.padded_shape = (*rows, argument.strides[0] if argument.strides else columns)
        self.memory = self.laid_out(argument.before).astype(getattr(ml_dtypes, argument.dtype, argument.dtype))

    def within(self, memory):
        rows = memory[self.start : self.start + math.prod(self.padded_shape)].reshape(self.padded_shape)
        return rows[..., : self.argument.before.shape[-1]]

    def laid_out(self, values):
        memory = np.full(self.start + math.prod(self.padded_shape) + MARGIN, PADDING, np.float32)
        self.within(memory)[...] = values
        return memory

    def mismatch(self, name):
        if np.array_equal(self.memory.astype(np.float64), self.laid_out(self.argument.after)):
            return ""
        got, expected = self.within(self.memory).astype(np.float64), self.argument.after
        wrong = np.argwhere(got != expected)
        if len(wrong) == 0:
            return f"{name} was written outside its elements\n"
        at = tuple(map(int, wrong[0]))
        return f"{name}{list(at)} is {got[at]}, not {expected[at]}; {len(wrong)} of {got.size} elements are wrong\n"


def run_on_gpu(kernel, arguments):
    """All of each tensor's memory goes there and back, whatever the compiler believes to be written."""
    import torch

    tensors = [a for a in arguments if isinstance(a, Tensor)]
    raw = {a: torch.from_numpy(a.memory.view(np.uint8)) for a in tensors}
    copies = {a: raw[a].cuda() for a in tensors}
    kernel(*(a.within(copies[a].view(getattr(torch, a.argument.dtype))) if a in copies else a for a in arguments))
    for a in tensors:
        raw[a].copy_(copies[a])


@functools.lru_cache(maxsize=1)  # Each target asks in turn.
def trace(source):
    name = f"program_{zlib.crc32(source.encode()):08x}.py"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace = {"__name__": "program"}
    exec(compile(source, name, "exec"), namespace)
    return namespace["main"]


evaluate = functools.lru_cache(maxsize=1)(model.evaluate)


def run_here(source, target):
    """`target` is "c", an architecture to simulate, or "gpu"."""
    import tilewright

    arguments = {
        name: Tensor(a, name.endswith(MISALIGNED)) if isinstance(a, model.Argument) else a
        for name, a in evaluate(source).items()
    }
    arrays = [a.within(a.memory) if isinstance(a, Tensor) else a for a in arguments.values()]
    machine = {"c": "c", "gpu": "cuda"}.get(target, {"kind": "cuda", "arch": target})
    kernel = tilewright.compile(trace(source), target=machine)
    if target == "c":
        kernel(*arrays)
    elif target == "gpu":
        run_on_gpu(kernel, arguments.values())
    else:
        with tilewright.simulate(arch=target, sm_count=SIMULATED_SMS):
            kernel.simulate(*arrays)
    report = "".join(a.mismatch(name) for name, a in arguments.items() if isinstance(a, Tensor))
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
