"""Runs other people's example scripts, unedited, and times what they would have timed; or times a row of the field.

`tilelang` is whichever is first on the path. Each line of input is a request in JSON, and gets a line in answer.
"""

import importlib
import json
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import field
import torch
from field.contest import Contest, build
from method import race
from stopwatch import require_compiler


def load(path: str, then: str | None, position: int) -> Callable[[], object]:
    """Runs the script, which checks its own results, and then its function `then`. Returns what they handed to
    `do_bench` at `position`."""
    timed = []

    def do_bench(function: Callable[[], object], *_: object, **__: object) -> float:
        timed.append(function)
        return 1.0

    for name, module in list(sys.modules.items()):
        if name.startswith("tile") and "do_bench" in vars(module):
            module.do_bench = do_bench
    with mock.patch.multiple(sys, argv=[path], path=[str(Path(path).parent), *sys.path]):
        names = runpy.run_path(path, run_name="__main__")
        if then:
            names[then]()
    return timed[position]


def serve() -> None:
    # The scripts print, so the answers get the real output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    importlib.import_module("tilelang.profiler")
    launch = None
    for request in map(json.loads, sys.stdin):
        try:
            if "build" in request:
                name, position = request["build"]
                build(field.ROWS[name], field.ROWS[name].tilings[position])
                print(json.dumps({"seconds": 0}), file=answers, flush=True)
                continue
            if "load" in request:
                launch = load(*request["load"])
            if "field" in request:
                # Upstream refuses some tilings and computes others wrongly, and is held to the best of the rest.
                dropping = (Exception,) if sys.argv[1] == "upstream" else ()
                launch = Contest(field.ROWS[request["field"]]).fastest(dropping)
            if request:
                torch.cuda.empty_cache()  # The other compiler's process needs the room for its own reference.
            # Upstream can take 0.2 ms to queue a call, which is no part of its kernel's time.
            answer = {"seconds": race({"": launch}, rounds=5, warmup=1, flushes=12)[""]}
        except Exception:
            answer = {"error": traceback.format_exc(limit=-3)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    require_compiler(sys.argv[1])
    serve()
