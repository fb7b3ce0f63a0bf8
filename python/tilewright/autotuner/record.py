"""What a search has found so far, kept in the disk cache and never evicted."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence

from tilewright import _core, cache
from tilewright.env import env

FORMAT = "autotuning 2"


def digest(text: str) -> str:
    import hashlib  # It loads OpenSSL, which `import tilelang` should not wait for.

    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def are_kept() -> bool:
    return env.is_cache_enabled() and not env.TILELANG_AUTO_TUNING_DISABLE_CACHE


@dataclasses.dataclass
class Record:
    """Candidates are known by their place in the list of configurations. Those that failed are not kept."""

    latencies: dict[int, float] = dataclasses.field(default_factory=dict)
    programs: dict[int, str] = dataclasses.field(default_factory=dict)  #: The digest of each one that was timed.
    ref_latency: float | None = None
    is_complete: bool = False
    #: Another build may print the same program differently, so its digests prove nothing if they differ.
    is_from_this_build: bool = True

    @staticmethod
    def decode(sections: Sequence[bytes] | None) -> Record | None:
        """Reads every format so far."""
        try:
            (text,) = sections or []
            stored = json.loads(text)
            latencies = {int(index): float(latency) for index, _, latency in stored["timed"]}
            programs = {int(index): program for index, program, _ in stored["timed"]}
            is_complete, is_ours = bool(stored["complete"] and latencies), stored.get("build") == _core.build_id()
            return Record(latencies, programs, stored["ref_latency"], is_complete, is_ours)
        except (ValueError, TypeError, KeyError):  # Absent, or not what `save` wrote.
            return None

    def save(self, keys: Sequence[bytes]) -> None:
        timed = [(index, self.programs[index], latency) for index, latency in self.latencies.items()]
        stored = {"timed": timed, "ref_latency": self.ref_latency, "complete": self.is_complete}
        for key in keys:
            cache.disk().write(key, [json.dumps({**stored, "build": _core.build_id()}).encode()])

    def best(self) -> int:
        return min(self.latencies, key=self.latencies.__getitem__)


def keys_for(conditions: str, traced: str, written: str) -> list[bytes]:
    """A record is kept twice. The digest of the traced program outlasts an edit that changes nothing, and that of what
    the author wrote outlasts an upgrade.
    """
    return [cache.make_key(cache.TIMINGS, FORMAT, conditions, *it) for it in (("traced", traced), ("written", written))]


def load(keys: Sequence[bytes]) -> Record | None:
    return next(filter(None, (Record.decode(cache.read(key)) for key in keys)), None)
