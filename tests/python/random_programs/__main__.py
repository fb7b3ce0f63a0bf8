"""Runs random programs by their seeds, or saved ones by their paths. Each new kind of failure is shrunk and saved."""

import argparse
import collections
import concurrent.futures
import itertools
import math
import multiprocessing
import os
import pathlib
import re
import sys
import time

from . import upstream
from .judge import DRAWN, SIMULATED, judge, try_program
from .shrink import shrink

CONSTRUCTS = {
    "copies": "T.copy",
    "slices": r"[fs]\d+\[[^]]*:",
    "products": "T.gemm",
    "reductions": "T.reduce_",
    "scans": "T.cum",
    "atomics": "T.atomic_",
    "odd indices": r"[fs]\d+\[[^]:]*\b[ij]\b[^]:]*(%|//)",
    "branches": " if ",
    "pipelines of dynamic length": r"T.Pipelined\(\D",
    "thread code": "get_thread_binding",
    "dynamic sizes": "T.dynamic",
    "Python's control flow": r"T.macro|row\d+ \+=",
    "halos": r"b[xy] \* \d+ - \d",
    "updates in place": r"State\d+\w*\[bx, by, [ij:0]",
    "offsets beyond 32 bits": "Far",
    "roles": r"mbarrier|thread_storage_sync",
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="random_programs", description=__doc__)
    parser.add_argument("files", nargs="*", type=pathlib.Path, help="saved programs, to run in place of seeds")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no program after this long")
    parser.add_argument(
        "--targets",
        default=",".join(["c", *SIMULATED, *(arch + DRAWN for arch in SIMULATED)]),
        help=f"of c, gpu and architectures to simulate; each with {DRAWN} for a random schedule",
    )
    parser.add_argument("--upstream", metavar="DIR", help="run each program on the TileLang in this folder too")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="how many failures of each kind to shrink")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("build/failures"))
    return parser.parse_args()


def outcomes(programs, targets, jobs, seconds):
    """Each program that there is time to start, with its source and verdicts, as it finishes."""
    deadline = time.monotonic() + seconds
    waiting = itertools.takewhile(lambda _: time.monotonic() < deadline, programs)
    running = {}
    with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        while True:
            for program in itertools.islice(waiting, jobs + 1 - len(running)):
                running[pool.submit(try_program, program, targets)] = program
            if not running:
                return
            for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                yield running.pop(future), *future.result()


def save(path, source, target, verdict):
    summary, _, rest = f"{target}: {verdict.kind}: {verdict.details}".partition("\n\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"# {line}\n" for line in summary.splitlines()) + source)
    if rest:  # A traceback, or TileLang's CUDA.
        path.with_suffix(".txt").write_text(rest)


def save_shrunk(path, source, target, verdict):
    small = shrink(source, lambda candidate: judge(candidate, target).signature == verdict.signature)
    save(path, small, target, judge(small, target))
    print(f"shrunk {path}", flush=True)


def main():
    options = parse_arguments()
    programs, targets = options.files or range(options.first, options.first + options.count), options.targets.split(",")
    if options.upstream:
        os.environ[upstream.FOLDER] = os.path.abspath(options.upstream)
        targets.append(upstream.TARGET)
    count, tally, failures = 0, collections.Counter(), collections.defaultdict(list)
    excused = collections.Counter()
    for program, source, verdicts in outcomes(programs, targets, options.jobs, options.seconds):
        count += 1
        name = getattr(program, "stem", f"seed_{program}")
        tally.update(construct for construct, mark in CONSTRUCTS.items() if re.search(mark, source))
        for target, verdict in verdicts.items():
            tally.update([f"run on {target}", *(f"{feature} on {target}" for feature in verdict.features)])
            if verdict.kind in ("refused", "known"):
                tally[f"{verdict.kind} by {target}"] += 1
                excused[verdict.signature] += 1
            if target == upstream.TARGET and not verdict.is_failure:  # It is slow, so each answer counts.
                print(f"{name} on {target}: {verdict.signature}", flush=True)
            if verdict.is_failure:
                print(f"{name} on {target}: {verdict.kind}: {verdict.details.partition(chr(10))[0]}", flush=True)
                signature = f"{target}: " * (target == upstream.TARGET) + verdict.signature
                failures[signature].append((options.out / f"{name}_{target}.py", source, target, verdict))
                save(*failures[signature][-1])

    print(f"{count} programs: " + ", ".join(f"{what} {times}" for what, times in sorted(tally.items())))
    for signature, times in excused.most_common():
        print(f"{times:6}  {upstream.TARGET}: {signature}")
    for signature, alike in failures.items():
        print(f"{len(alike):6}  {signature}")
    print(f"{sum(map(len, failures.values()))} failures", flush=True)
    for alike in failures.values():
        for failure in alike[: options.shrink]:
            save_shrunk(*failure)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
