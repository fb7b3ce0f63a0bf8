"""Finds the tuning results that were kept in the first format.

Their keys hold the digests of a build and of the program as that build printed it, so they have to be searched for.
"""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from tilewright import cache
from tilewright.autotuner.record import Record, digest
from tilewright.tracing import PrimFunc

_FORMAT = "autotuning 1"


class Found(NamedTuple):
    record: Record
    program: str  #: The digest of the first candidate that could be traced.
    key: bytes

    def _claim_key(self) -> bytes:
        return cache.make_key(cache.TIMINGS, "taken over", digest(self.key.decode(errors="replace")))

    def claim(self) -> None:
        """It was about one program, so it is a hint for no other."""
        cache.disk().write(self._claim_key(), [])


def find(program: PrimFunc, conditions: Sequence[object], arch: str) -> list[Found]:
    """The one record that is surely about this program, or else those that may be.

    `conditions` are the configurations, options, GPU, inputs and check, each as that version spelled it, or `...`.
    """
    found = []
    for key, *sections in cache.search(cache.make_key(cache.TIMINGS, _FORMAT)):
        parts, record = cache.parts_of(key)[3:], Record.decode(sections)
        if record is None or len(parts) != 1 + len(conditions):
            continue
        if all(ours is ... or str(ours) == theirs for ours, theirs in zip(conditions, parts[1:], strict=True)):
            found.append(Found(record, parts[0], key))
    text = program.script()
    if exact := [it for it in found if it.program == digest(text)]:
        return [max(exact, key=lambda it: it.record.is_complete)]
    free = [it for it in found if it.record.is_complete and cache.read(it._claim_key()) is None]
    return _most_alike(free, program.name, text, arch) if free else []


def _most_alike(found: Sequence[Found], name: str, text: str, arch: str) -> list[Found]:
    """The key of a program's source ends with its old text, which tells its name and shapes until it is evicted."""
    texts = (cache.parts_of(key)[-1] for key, *_ in cache.search(cache.make_key(f"source of `{name}` ({arch})")))
    old = {digest(it): it.splitlines() for it in texts}
    lines = text.splitlines()
    alike = [it for it in found if old.get(it.program, [])[:1] == lines[:1]]
    if alike:
        return [max(alike, key=lambda it: difflib.SequenceMatcher(None, old[it.program], lines).ratio())]
    return [it for it in found if it.program not in old]
