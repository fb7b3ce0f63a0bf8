"""A program is lowered on assumptions about its tensors. A call that breaks some gets a variant without just those."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

#: With more sizes than this, their combinations are too many to compile ahead of time.
_MOST_COMBINED_SYMBOLS = 3


class Assumption(NamedTuple):
    breach: str  #: Words for a call that breaks it, by which the core knows it: "A unaligned".
    kind: str  #: "aligned", "disjoint", "multiple" (of a vector, for a size), or "holds" for any other condition.
    symbols: Sequence[str]  #: Those in a "multiple".


#: Of a call that cannot lend memory for a repacked operand. Its launcher lists it after the assumptions, as number -1.
WORKSPACE = Assumption("no workspace", "holds", ())


class Variant(NamedTuple):
    """One lowering of a program."""

    arch: str
    waived: frozenset[str] = frozenset()

    def without(self, assumptions: Iterable[Assumption]) -> Variant:
        return Variant(self.arch, self.waived.union(assumption.breach for assumption in assumptions))

    def __str__(self) -> str:
        return ", ".join([self.arch, *sorted(self.waived)])


def likely_breaches(assumptions: Sequence[Assumption]) -> Iterator[list[Assumption]]:
    """What real calls break together: nothing, the sizes that are odd, one tensor's address, or overlap."""
    symbols = sorted({symbol for assumption in assumptions for symbol in assumption.symbols})
    counts = range(len(symbols) + 1) if len(symbols) <= _MOST_COMBINED_SYMBOLS else (0, 1, len(symbols))
    for odd in (set(chosen) for count in counts for chosen in itertools.combinations(symbols, count)):
        yield [assumption for assumption in assumptions if odd.intersection(assumption.symbols)]
    yield from ([assumption] for assumption in assumptions if assumption.kind == "aligned")
    yield [assumption for assumption in assumptions if assumption.kind == "disjoint"]
    yield [assumption for assumption in assumptions if assumption.kind != "disjoint"]
