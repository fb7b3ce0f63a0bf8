"""Runs a script's timing functions and prints their results, for comparing one release with another."""

from __future__ import annotations

import contextvars
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

__all__ = ["process_func", "regression"]

_latencies: contextvars.ContextVar[list[tuple[str, float]]] = contextvars.ContextVar("latencies")


def process_func(func: Callable[..., float], name: str | None = None, /, **kwargs: Any) -> None:
    """Notes the latency that `func` returns, for the `regression` that is running."""
    label = func.__module__ if name is None else name
    _latencies.get([]).append((label.removeprefix("regression_"), float(func(**kwargs))))


def regression(prefixes: Sequence[str] = ("regression_",), verbose: bool = True) -> None:
    """Calls each of the caller's functions whose name has one of `prefixes`."""
    latencies: list[tuple[str, float]] = []
    _latencies.set(latencies)
    for name, function in sorted(sys._getframe(1).f_globals.items()):
        if name.startswith(tuple(prefixes)) and callable(function):
            if verbose:
                print(f"running {name}", file=sys.stderr)
            function()
    if os.environ.get("TL_PERF_REGRESSION_FORMAT", "").lower() == "json":
        results = [{"name": name, "latency": latency} for name, latency in latencies]
        print(f"__TILELANG_PERF_RESULTS_JSON__={json.dumps(results)}")
    else:
        print("\n".join(f"{name}: {latency}" for name, latency in latencies))
