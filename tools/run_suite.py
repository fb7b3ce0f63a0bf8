"""Runs someone else's pytest suite against Tilewright, unedited, and reports which test functions pass.

A function passes when every case of it that ran passed. A skip, a timeout, a crash or an import error is a failure.
"""

from __future__ import annotations

import argparse
import collections
import concurrent.futures
import csv
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from typing import NamedTuple

#: A function's failure, or None if it passed.
Verdicts = dict[str, str | None]


class TestFile(NamedTuple):
    path: str
    functions: int = 0  #: How many count, if known. Those that never run then count as failures.
    left_out: tuple[str, ...] = ()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="the suite's root, where pytest is started")
    parser.add_argument(
        "--list", type=pathlib.Path, help="a TSV of the files that count: path, test functions, left out"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="run only files whose path contains this")
    parser.add_argument("--simulate", action="store_true", help="use the simulator, not a GPU")
    parser.add_argument("--arch", default="sm_90a", help="what to simulate")
    parser.add_argument("--cases", type=int, default=24, help="the size of the seeded sample of a function's cases")
    parser.add_argument("--smallest", action="store_true", help="run only the smallest case of each function")
    parser.add_argument("--timeout", type=int, default=120, help="seconds for one case")
    parser.add_argument("--jobs", type=int, default=1, help="files at a time")
    parser.add_argument("--json", type=pathlib.Path, help="also write each function's result here")
    return parser.parse_args()


def find_files(folder: pathlib.Path, listing: pathlib.Path | None) -> list[TestFile]:
    if listing is None:
        return [TestFile(str(path.relative_to(folder))) for path in sorted(folder.rglob("test_*.py"))]
    with listing.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    # One list may cover several suites.
    return [
        TestFile(row["path"], int(row["test functions"]), tuple(row["left out"].split(",")))
        for row in rows
        if (folder / row["path"]).exists()
    ]


def run_pytest(file: TestFile, done: list[str], options: argparse.Namespace) -> tuple[list[dict[str, str]], str]:
    """The plugin's records, and pytest's last line."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as log:
        plan = {name: getattr(options, name) for name in ("cases", "smallest", "timeout")}
        plan.update(log=log.name, left_out=file.left_out, done=done)
        path = [str(pathlib.Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        simulation = ["--simulate", "--arch", options.arch] if options.simulate else []
        pytest = ["-m", "pytest", "-q", "-p", "suite_plugin", "-p", "no:cacheprovider", "--tb=line", file.path]
        finished = subprocess.run(
            [sys.executable, "-m", "tilewright", "run", *simulation, *pytest],
            cwd=options.folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path), "SUITE_PLAN": json.dumps(plan)},
            capture_output=True,
            errors="replace",
        )
        lines = (finished.stdout + finished.stderr).strip().splitlines()
        return [json.loads(line) for line in log], lines[-1] if lines else f"exit status {finished.returncode}"


def run_file(file: TestFile, options: argparse.Namespace) -> Verdicts:
    failures: dict[str, str | None] = {}
    while True:
        records, last_line = run_pytest(file, list(failures), options)
        for record in records:
            failures[record["case"]] = record["failure"]
        # A case that took the process with it has only its opening record. The rest get a new process.
        if not records or not records[-1].get("opening"):
            break
    verdicts: Verdicts = {}
    for case, failure in failures.items():
        function = case.partition("[")[0]
        verdicts[function] = verdicts.get(function) or failure
    cause = verdicts.pop(file.path, None) or last_line
    for number in range(len(verdicts), file.functions or int(not verdicts and not options.list)):
        verdicts[f"{file.path}::(function {number + 1})"] = f"never ran: {cause}"
    return verdicts


def main() -> int:
    options = parse_arguments()
    files = [file for file in find_files(options.folder, options.list) if options.only in file.path]
    if not files:
        sys.exit(f"no test files were found in {options.folder}")
    verdicts: Verdicts = {}
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        for file, found in zip(files, pool.map(lambda file: run_file(file, options), files), strict=True):
            print(f"{sum(failure is None for failure in found.values())}/{len(found)} {file.path}")
            for function, failure in found.items():
                if failure:
                    print(f"    {function.partition('::')[2]}: {failure.splitlines()[0][:300]}")
            sys.stdout.flush()
            verdicts.update(found)
    where = f"simulated as {options.arch}" if options.simulate else "on a GPU"
    sample = "the smallest case of each" if options.smallest else f"up to {options.cases} cases of each"
    passed = collections.Counter(verdicts.values())[None]
    print(f"{passed} of {len(verdicts)} functions pass {where}, judged on {sample}")
    if options.json:
        report = {"version": 1, "where": where, "sample": sample, "failures": verdicts}
        options.json.write_text(json.dumps(report, indent=1), encoding="utf-8")
    return 0 if passed == len(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
