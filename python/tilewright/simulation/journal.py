"""How the processes under `tilewright check` tell it what they find: each appends lines of JSON to one file."""

from __future__ import annotations

import functools
import json
import os
from typing import Any

from tilewright.errors import KernelError

VARIABLE = "TILEWRIGHT_CHECK_JOURNAL"


def is_open() -> bool:
    return VARIABLE in os.environ


def _write(entry: dict[str, Any]) -> None:
    with open(os.environ[VARIABLE], "ab", buffering=0) as file:
        file.write(json.dumps(entry).encode() + b"\n")


def note(code: str, error: KernelError, severity: str = "error") -> None:
    notes = [{"file": note.file, "line": note.line, "message": note.text} for note in error.notes]
    place = {"file": error.file, "line": error.line or None}
    _write(
        {"code": code, "severity": severity, **place, "message": error.message, "help": error.remedy, "notes": notes}
    )


def note_launch(kernel: str) -> None:
    if is_open():
        _note_kernel(kernel)


@functools.cache
def _note_kernel(kernel: str) -> None:
    _write({"kernel": kernel})
