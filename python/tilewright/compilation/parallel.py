"""Compiling on several threads. The core and the device compilers release the GIL."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import _core
from tilewright.log import logger


def in_parallel(
    jobs: Sequence[Callable[[], Any]], workers: int | None = None, ignore_error: bool = False, executor: str = "thread"
) -> list[Any]:
    """Processes would be no faster, so either executor means threads."""
    from concurrent.futures import ThreadPoolExecutor

    if executor not in ("thread", "process"):
        raise ValueError(f'Invalid executor {executor!r}: it is "thread" or "process"')

    def run(job: Callable[[], Any], context: contextvars.Context) -> Any:
        try:
            return context.run(job)
        except Exception as error:
            if not ignore_error:
                raise
            logger.warning("a kernel did not compile: %s", error)
            return None

    with ThreadPoolExecutor(workers or _core.usable_cores()) as pool:
        return list(pool.map(run, jobs, [contextvars.copy_context() for _ in jobs]))
