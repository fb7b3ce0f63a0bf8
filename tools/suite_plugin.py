"""The half of run_suite.py that lives inside pytest: it picks cases, bounds their time and records their results."""

from __future__ import annotations

import collections
import faulthandler
import json
import math
import os
import random
import signal
from collections.abc import Generator
from typing import Any

import pytest

PLAN = json.loads(os.environ["SUITE_PLAN"])


def record(case: str, failure: str | None, opening: bool = False) -> None:
    with open(PLAN["log"], "a", encoding="utf-8") as log:
        print(json.dumps({"case": case, "failure": failure, "opening": opening}), file=log)


def size_of(value: object) -> int:
    """The product of the positive integers among a case's parameters."""
    if isinstance(value, (dict, list, tuple)):
        return math.prod(map(size_of, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, int) and value > 0 else 1


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    import tilelang
    import tilewright

    if tilelang.compile is not tilewright.compile:
        raise pytest.UsageError(f"`tilelang` is not Tilewright's, but {tilelang.__file__}")
    functions = collections.defaultdict(list)
    for item in items:
        if item.originalname not in PLAN["left_out"]:
            functions[item.nodeid.partition("[")[0]].append(item)
    items.clear()
    for name, cases in functions.items():
        if PLAN["smallest"]:
            chosen = [min(cases, key=lambda case: size_of(case.callspec.params if hasattr(case, "callspec") else 1))]
        else:
            chosen = random.Random(name).sample(cases, min(len(cases), PLAN["cases"]))
        items += [case for case in cases if case in chosen and case.nodeid not in PLAN["done"]]


def pytest_collectreport(report: Any) -> None:
    if not report.passed:
        lines = report.longreprtext.splitlines()
        record(report.nodeid, next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1]))


def time_out(*_: object) -> None:
    raise TimeoutError(f"the case took more than {PLAN['timeout']} s")


FAILURE = pytest.StashKey[str]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: Any) -> Generator[None, object, object]:
    record(item.nodeid, "the process crashed or hung", opening=True)
    signal.signal(signal.SIGALRM, time_out)
    signal.alarm(PLAN["timeout"])
    faulthandler.dump_traceback_later(PLAN["timeout"] + 10, exit=True)  # A hung GPU never returns to Python.
    try:
        return (yield)
    finally:
        signal.alarm(0)
        faulthandler.cancel_dump_traceback_later()
        record(item.nodeid, item.stash.get(FAILURE, None))


def pytest_runtest_makereport(item: Any, call: Any) -> None:
    if call.excinfo is not None:
        item.stash.setdefault(FAILURE, f"{call.excinfo.typename}: {call.excinfo.value}")
