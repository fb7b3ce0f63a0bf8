"""An explanation, for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tilewright.explain.notes import Listing, Note

if TYPE_CHECKING:
    from tilewright.explain.explanation import Explanation

_WIDTH = 120
_MARKS = {"choice": "-", "refusal": "! slow:", "warning": "! warning:"}


def render(explanation: Explanation) -> str:
    lines = [explanation._title]
    for listing in explanation._listings:
        lines += ["", listing.file, *_annotated(listing)]
    for kernel in explanation._kernels:
        lines += ["", kernel.account.name]
        for name, value, _ in kernel.figures():
            lines += _wrapped(f"  {name:<15}", value)
    if explanation.schedule:
        lines += ["", "schedule", textwrap.indent(explanation.schedule.rstrip(), "  ")]
    if explanation._assumptions:
        lines += ["", *_wrapped("", assumed(explanation._assumptions))]
    return "\n".join(lines)


def assumed(assumptions: list[str]) -> str:
    return f"A call gets a more general kernel unless {', and '.join(assumptions)}."


def _annotated(listing: Listing) -> Iterator[str]:
    digits = len(str(listing.rows[-1].number)) + 2
    for row in listing.rows:
        yield f"{row.number:>{digits}} | {row.text}".rstrip()
        for note in row.notes:
            yield from _note(note, " " * digits + " | " + " " * (row.margin + 4))


def _note(note: Note, margin: str) -> Iterator[str]:
    yield from _wrapped(f"{_MARKS[note.kind]} ", note.text, margin)
    if note.remedy:
        yield from _wrapped("  help: ", note.remedy, margin)


def _wrapped(head: str, text: str, margin: str = "") -> list[str]:
    return textwrap.wrap(
        text,
        max(_WIDTH, len(margin) + 60),
        initial_indent=margin + head,
        subsequent_indent=margin + " " * len(head),
        break_long_words=False,
        break_on_hyphens=False,
    )
