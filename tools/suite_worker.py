"""The half of run_suite.py that lives in a worker process: it runs pytest on each file that it is given."""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import math
import os
import pathlib
import random
import sys
import traceback
from collections.abc import Generator, Iterator
from multiprocessing.connection import Connection
from typing import Any

import pytest

#: Bytes of GPU memory that a worker may keep between cases. Its neighbours need the rest.
_KEPT_MEMORY = 1 << 30
_FAILURE = pytest.StashKey[str]()


def size_of(value: object) -> int:
    """The product of the positive integers among a case's parameters."""
    if isinstance(value, (dict, list, tuple)):
        return math.prod(map(size_of, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, int) and value > 0 else 1


def _parameters(case: Any) -> dict[str, Any]:
    return case.callspec.params if hasattr(case, "callspec") else {}


def _sample(name: str, cases: list[Any], options: argparse.Namespace) -> list[Any]:
    wanted = [
        case
        for case in cases
        if not any(f"{key}={value}" in options.without for key, value in _parameters(case).items())
    ]
    first, *rest = wanted or cases
    if options.smallest:
        return [min([first, *rest], key=lambda case: size_of(_parameters(case)))]
    return [first, *random.Random(name).sample(rest, min(len(rest), options.cases - 1))]


def _settle_gpu() -> str | None:
    """Waits for the GPU, and returns the error that leaves this process unable to use it, if there is one."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    try:
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > _KEPT_MEMORY:
            gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"
    return None


class _Plugin:
    """Picks a file's cases, and runs those that the parent grants."""

    def __init__(self, parent: Connection, left_out: tuple[str, ...], options: argparse.Namespace) -> None:
        self._parent, self._left_out, self._options = parent, left_out, options
        self.problem = "pytest stopped before it had collected the file"

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        import tilelang
        import tilewright

        if tilelang.compile is not tilewright.compile:
            self.problem = f"`tilelang` is not Tilewright's, but {tilelang.__file__}"
            items.clear()
        functions = collections.defaultdict(list)
        for item in items:
            if item.originalname not in self._left_out:
                functions[item.nodeid.partition("::")[2].partition("[")[0]].append(item)
        items[:] = [case for name, cases in functions.items() for case in _sample(name, cases, self._options)]

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            lines = report.longreprtext.splitlines()
            self.problem = next((line[1:].strip() for line in reversed(lines) if line.startswith("E ")), lines[-1])

    def pytest_internalerror(self, excinfo: Any) -> None:
        self.problem = excinfo.exconly()

    def pytest_runtestloop(self, session: Any) -> bool:
        cases = {item.nodeid.partition("::")[2]: item for item in session.items}
        if cases:
            self._parent.send(("collected", list(cases)))
            while (name := self._parent.recv()) is not None:
                item = cases[name]
                session.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
                fault = _settle_gpu()
                self._parent.send(("ran", item.stash.get(_FAILURE, fault), fault is not None))
            self.problem = ""
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, Any]:
        error, call.excinfo = call.excinfo, None  # Pytest takes seconds to lay out a long traceback.
        is_expected = item.get_closest_marker("xfail") is not None and call.when == "call"
        if error is not None and not is_expected:
            frames = [frame for frame in traceback.extract_tb(error.tb) if "site-packages" not in frame.filename]
            where = "".join(traceback.format_list(frames[-3:]))
            item.stash.setdefault(_FAILURE, f"{error.typename}: {str(error.value)[:1500]}\n{where}")
        report = yield
        report.outcome = "passed" if error is None else "failed"
        return report


@contextlib.contextmanager
def _isolated(folder: pathlib.Path) -> Iterator[None]:
    """Undoes what one file commonly leaves to the next. A new process would take seconds to open the GPU."""
    import tilewright

    path, environment, torch = list(sys.path), dict(os.environ), sys.modules.get("torch")
    yield
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    tilewright.enable_cache()
    # Tests import their neighbours by bare names, which recur in other folders.
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if "." not in name and hasattr(module, "__dict__") else None
        if file and pathlib.Path(file).is_relative_to(folder) and "__path__" not in vars(module):
            del sys.modules[name]
    if torch is not None:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)
        torch.set_grad_enabled(True)
        torch.backends.cuda.matmul.allow_tf32 = False


def pin_triton_autotuner() -> None:
    """References in Triton take the first configuration that runs: tuning them takes longer than all the rest."""
    from triton.runtime import OutOfResources
    from triton.runtime.autotuner import Autotuner

    run = Autotuner.run

    def run_first(self: Any, *args: Any, **kwargs: Any) -> Any:
        configs = self.configs
        try:
            for config in configs[:-1]:
                self.configs = [config]
                with contextlib.suppress(OutOfResources):
                    return run(self, *args, **kwargs)
            self.configs = configs[-1:]
            return run(self, *args, **kwargs)
        finally:
            self.configs = configs

    Autotuner.run = run_first


def serve(parent: Connection, options: argparse.Namespace) -> None:
    os.setpgid(0, 0)  # So that the parent can end whatever a case starts.
    with open(os.devnull, "w", encoding="utf-8") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    while True:
        path, left_out = parent.recv()
        plugin = _Plugin(parent, left_out, options)
        with _isolated(options.folder):
            pytest.main([path, "-p", "no:cacheprovider", "--assert=plain", "--tb=line"], plugins=[plugin])
        parent.send(("closed", plugin.problem))
