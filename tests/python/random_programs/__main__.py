"""Runs random programs by their seeds, or saved ones by their paths. Each new kind of failure is shrunk and saved."""

import argparse
import collections
import concurrent.futures
import multiprocessing
import pathlib
import re
import sys

from .judge import SIMULATED, judge, try_program
from .shrink import shrink

CONSTRUCTS = {
    "slices": r"[fs]\d+\[[^]]*:",
    "products": "T.gemm",
    "reductions": "T.reduce_",
    "scans": "T.cum",
    "atomics": "T.atomic_",
    "parallel loops": "T.Parallel",
    "branches": " if ",
    "pipelines": "T.Pipelined",
    "thread code": "get_thread_binding",
    "dynamic sizes": "T.dynamic",
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="random_programs", description=__doc__)
    parser.add_argument("files", nargs="*", type=pathlib.Path, help="saved programs, to run in place of seeds")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument(
        "--targets", default=",".join(["c", *SIMULATED]), help="of c, gpu and architectures to simulate"
    )
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="how many failures of each kind to shrink")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("build/failures"))
    return parser.parse_args()


def save(path, source, target, verdict):
    small = shrink(source, lambda candidate: judge(candidate, target).signature == verdict.signature)
    verdict = judge(small, target)
    summary = f"{target}: {verdict.kind}: {verdict.details}".partition("\n\n")[0]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"# {line}\n" for line in summary.splitlines()) + small)
    print(f"  shrunk to {path}", flush=True)


def main():
    options = parse_arguments()
    programs, targets = options.files or range(options.first, options.first + options.count), options.targets.split(",")
    tally, failures = collections.Counter(), collections.Counter()
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for program, (source, verdicts) in zip(
            programs, pool.map(try_program, programs, [targets] * len(programs)), strict=True
        ):
            name = getattr(program, "stem", f"seed_{program}")
            tally.update(construct for construct, mark in CONSTRUCTS.items() if re.search(mark, source))
            for target, verdict in verdicts.items():
                tally.update([f"run on {target}", *(f"{feature} on {target}" for feature in verdict.features)])
                if verdict.kind == "right":
                    continue
                print(f"{name} on {target}: {verdict.kind}: {verdict.details.partition(chr(10))[0]}", flush=True)
                failures[verdict.signature] += 1
                if failures[verdict.signature] <= options.shrink:
                    save(options.out / f"{name}_{target}.py", source, target, verdict)

    print(f"{len(programs)} programs: " + ", ".join(f"{what} {count}" for what, count in sorted(tally.items())))
    for signature, count in failures.most_common():
        print(f"{count:6}  {signature}")
    print(f"{failures.total()} failures")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
