"""Runs someone else's pytest suite against Tilewright, unedited, and reports which test functions pass.

A function passes when each of its sampled cases does. A skip, a timeout, a crash or an import error is a failure.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import csv
import dataclasses
import importlib.util
import json
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import signal
import sys
import time
from typing import Any

import suite_worker

import tilewright
from tilewright import simulation

NOT_REACHED = "not reached in the time allowed"


@dataclasses.dataclass(eq=False)
class TestFile:
    path: str
    functions: int = 0  #: How many count, if known. Those that are never found then count as failures.
    left_out: tuple[str, ...] = ()
    cases: list[str] | None = None  #: Known once a worker has collected them.
    problem: str = ""  #: Why there are none.
    failures: dict[str, str | None] = dataclasses.field(default_factory=dict)  #: Of each finished case; None passed.
    taken: set[str] = dataclasses.field(default_factory=set)
    first: set[str] = dataclasses.field(default_factory=set)  #: Those that failed in the run being resumed.

    def waiting(self) -> list[str]:
        cases = [case for case in self.cases or () if case not in self.taken and case not in self.failures]
        return sorted(cases, key=lambda case: case not in self.first)

    def verdicts(self) -> dict[str, str | None]:
        """Each function's failure, or None if it passed."""
        found: dict[str, str | None] = {}
        for case in sorted(self.cases or (), key=lambda case: case not in self.failures):
            function = f"{self.path}::{case.partition('[')[0]}"
            found[function] = found.get(function) or self.failures.get(case, NOT_REACHED)
        cause = NOT_REACHED if self.cases is None else f"never ran: {self.problem or 'it was not found'}"
        for number in range(len(found), self.functions or int(not found)):
            found[f"{self.path}::(function {number + 1})"] = cause
        return found


class Worker:
    def __init__(self, options: argparse.Namespace) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=suite_worker.serve, args=(theirs, options))
        self.process.start()
        theirs.close()
        self.file: TestFile | None = None
        self.case: str | None = None
        self.since = time.monotonic()

    def send(self, message: object) -> None:
        self.since = time.monotonic()
        with contextlib.suppress(OSError):  # Its end is noticed at the next read.
            self.pipe.send(message)

    def end(self) -> None:
        """A process that waits for a hung GPU runs no signal handler, so it is not asked."""
        self.process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid or 0, signal.SIGKILL)
        self.pipe.close()


class Run:
    """Hands files to workers, and then their cases one by one. When files run out, idle workers share the longest."""

    def __init__(self, files: list[TestFile], options: argparse.Namespace) -> None:
        self._files, self._options = files, options
        self._workers: list[Worker] = []
        self._out_of_memory: list[tuple[TestFile, str]] = []
        self._is_crowded = options.jobs > 1

    def to_the_end(self, deadline: float) -> None:
        try:
            self._work(self._options.jobs, deadline)
            # What ran out of memory beside others gets the GPU to itself.
            self._is_crowded = False
            for file, case in self._out_of_memory:
                file.taken.discard(case)
            self._work(1, deadline)
        finally:
            self._dismiss_all()

    def _dismiss_all(self) -> None:
        while self._workers:
            self._workers.pop().end()

    def _work(self, jobs: int, deadline: float) -> None:
        while time.monotonic() < deadline:
            while (file := self._next_file()) and (worker := self._idle_worker(jobs)):
                worker.file = file
                worker.send((file.path, file.left_out))
            busy = [worker for worker in self._workers if worker.file]
            if not busy:
                break
            ready = multiprocessing.connection.wait([worker.pipe for worker in busy], timeout=0.2)
            for worker in busy:
                if worker.pipe in ready:
                    try:
                        self._hear(worker, *worker.pipe.recv())
                    except (EOFError, ConnectionError):
                        self._lose(worker, "the process crashed")
                elif time.monotonic() - worker.since > self._options.timeout:
                    self._lose(worker, f"it hung, or took more than {self._options.timeout:g} s")
        self._dismiss_all()

    def _next_file(self) -> TestFile | None:
        hands = collections.Counter(worker.file for worker in self._workers)
        for file in self._files:
            if not hands[file] and (file.cases is None or file.waiting()):
                return file
        longest = max(self._files, key=lambda file: len(file.waiting()) / (hands[file] + 1))
        return longest if len(longest.waiting()) >= max(hands[longest], 1) else None

    def _idle_worker(self, jobs: int) -> Worker | None:
        if len(self._workers) < jobs and all(worker.file for worker in self._workers):
            self._workers.append(Worker(self._options))
        return next((worker for worker in self._workers if not worker.file), None)

    def _hear(self, worker: Worker, event: str, *details: Any) -> None:
        file = worker.file
        assert file is not None
        if event == "closed":
            worker.file = None
            if details[0]:
                self._abandon(file, details[0])
            return
        if event == "ran":
            failure, is_broken = details
            if is_broken:
                return self._lose(worker, failure)
            self._finish(worker, file, failure)
        elif file.cases != details[0]:
            file.cases = details[0]
            self._record(file=file.path, cases=file.cases)
        worker.case = next(iter(file.waiting()), None)
        if worker.case is not None:
            file.taken.add(worker.case)
        worker.send(worker.case)

    def _finish(self, worker: Worker, file: TestFile, failure: str | None) -> None:
        assert worker.case is not None
        if failure and "out of memory" in failure and self._is_crowded:
            self._out_of_memory.append((file, worker.case))
            return
        file.failures[worker.case] = failure
        seconds = round(time.monotonic() - worker.since, 2)
        self._record(file=file.path, case=worker.case, failure=failure, seconds=seconds)

    def _lose(self, worker: Worker, cause: str) -> None:
        assert worker.file is not None
        if worker.case is not None:
            self._finish(worker, worker.file, cause)
        elif worker.file.cases is None or worker.file.waiting():
            self._abandon(worker.file, cause)
        self._workers.remove(worker)
        worker.end()

    def _abandon(self, file: TestFile, problem: str) -> None:
        file.cases, file.problem = file.cases or [], problem
        file.failures.update(dict.fromkeys(file.waiting(), problem))
        self._record(file=file.path, problem=problem)

    def _record(self, **record: object) -> None:
        if self._options.log:
            with self._options.log.open("a", encoding="utf-8") as log:
                print(json.dumps(record), file=log)


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> pathlib.Path:
        return pathlib.Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=path, help="the suite's root, where pytest is started")
    parser.add_argument("parts", nargs="*", help="run only files whose path contains one of these, in this order")
    parser.add_argument("--list", type=path, help="a TSV of the files that count: path, test functions, left out")
    parser.add_argument("--simulate", action="store_true", help="use the simulator, not a GPU")
    parser.add_argument("--arch", default="sm_90a", help="what to simulate")
    parser.add_argument("--cases", type=int, default=24, help="of each function: its first, and a seeded sample")
    parser.add_argument("--smallest", action="store_true", help="run only the smallest case of each function")
    parser.add_argument("--without", action="append", default=[], metavar="NAME=VALUE", help="avoid such cases")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one case")
    parser.add_argument("--limit", type=float, default=float("inf"), help="seconds for the whole run")
    parser.add_argument("--jobs", type=int, default=1, help="cases at a time")
    parser.add_argument("--log", type=path, help="append each result to this; what it shows as passed is not run again")
    parser.add_argument("--json", type=path, help="also write each function's result here")
    return parser.parse_intermixed_args()


def find_files(options: argparse.Namespace) -> list[TestFile]:
    folder = options.folder
    if options.list is None:
        files = [TestFile(str(path.relative_to(folder))) for path in sorted(folder.rglob("test_*.py"))]
    else:
        with options.list.open(encoding="utf-8-sig", newline="") as listing:
            files = [
                TestFile(row["path"], int(row["test functions"]), tuple(row["left out"].split(",")))
                for row in csv.DictReader(listing, delimiter="\t")
                if (folder / row["path"]).exists()  # One list may cover several suites.
            ]
    return list(dict.fromkeys(file for part in options.parts or [""] for file in files if part in file.path))


def resume(files: list[TestFile], log: pathlib.Path) -> None:
    """Keeps the passes of an earlier run, and puts its failures first."""
    by_path = {file.path: file for file in files}
    for record in map(json.loads, log.read_text(encoding="utf-8").splitlines()):
        file = by_path.get(record["file"], TestFile(""))
        file.cases = record.get("cases", file.cases)
        if "case" in record and record["failure"] is None:
            file.failures[record["case"]] = None
        elif "case" in record:
            file.first.add(record["case"])
    files.sort(key=lambda file: not file.first.intersection(file.waiting()))


def prepare_to_fork(options: argparse.Namespace) -> None:
    """Imports once what every worker needs. None of it may open the GPU, which a forked process then could not."""
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.chdir(options.folder)
    sys.path.insert(0, str(options.folder))
    tilewright.activate()
    if options.simulate:
        simulation.start(options.arch)
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch")
    if importlib.util.find_spec("triton") and not options.simulate:
        suite_worker.pin_triton_autotuner()


def report(files: list[TestFile], options: argparse.Namespace) -> bool:
    verdicts: dict[str, str | None] = {}
    for file in files:
        found = file.verdicts()
        print(f"{sum(failure is None for failure in found.values())}/{len(found)} {file.path}")
        for function, failure in found.items():
            if failure and failure != NOT_REACHED:
                print(f"    {function.partition('::')[2]}: {failure.splitlines()[0][:300]}")
        verdicts.update(found)
    where = f"simulated as {options.arch}" if options.simulate else "on a GPU"
    sample = "the smallest case of each" if options.smallest else f"up to {options.cases} cases of each"
    counts = collections.Counter(verdicts.values())
    print(f"{counts[None]} of {len(verdicts)} functions pass {where}, judged on {sample}")
    if counts[NOT_REACHED]:
        print(f"{counts[NOT_REACHED]} were {NOT_REACHED}")
    if options.json:
        summary = {"version": 1, "where": where, "sample": sample, "failures": verdicts}
        options.json.write_text(json.dumps(summary, indent=1), encoding="utf-8")
    return counts[None] == len(verdicts)


def main() -> int:
    options = parse_arguments()
    deadline = time.monotonic() + options.limit
    files = find_files(options)
    if not files:
        sys.exit(f"no test files were found in {options.folder}")
    if options.log and options.log.exists():
        resume(files, options.log)
    prepare_to_fork(options)
    Run(files, options).to_the_end(deadline)
    return 0 if report(files, options) else 1


if __name__ == "__main__":
    sys.exit(main())
