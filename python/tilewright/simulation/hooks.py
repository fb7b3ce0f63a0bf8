"""What the native simulator calls while it runs."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable

from tqdm import tqdm

from tilewright.errors import KernelWarning, SimulationError
from tilewright.simulation import journal, settings

__all__ = ["Progress", "make_error", "settings", "warn", "write"]


def make_error(
    kind: str, message: str, remedy: str, file: str | None, line: int, notes: Iterable[tuple[str | None, int, str]]
) -> SimulationError:
    error = SimulationError(message, remedy, file, line, notes)
    error.kind = kind
    return error


def warn(error: SimulationError) -> None:
    if journal.is_open():
        journal.note(error.kind, error)
    else:
        warnings.warn(str(error), KernelWarning, stacklevel=2)


def write(text: bytes) -> None:
    sys.stdout.write(text.decode(errors="replace"))


class Progress:
    """A bar for one call, if that takes long and stderr is a terminal. It goes when this object does."""

    def __init__(self) -> None:
        self._bar = tqdm(unit=" blocks", delay=1, leave=False, disable=None, miniters=0)

    def __call__(self, kernel: str, finished: int, blocks: int) -> None:
        self._bar.total = blocks
        self._bar.set_description(f"simulating {kernel}", refresh=False)
        self._bar.update(finished - self._bar.n)
