"""What a search has found so far, kept in the disk cache."""

from __future__ import annotations

import dataclasses
import json

from tilewright import cache
from tilewright.env import env
from tilewright.tracing import PrimFunc

FORMAT = "autotuning 1"


def digest(program: PrimFunc) -> str:
    import hashlib  # It loads OpenSSL, which `import tilelang` should not wait for.

    return hashlib.sha256(program.script().encode()).hexdigest()


@dataclasses.dataclass
class Record:
    """Candidates are known by their place in the list of configurations. Those that failed are not kept."""

    key: bytes | None  #: None for a search that is not to be kept.
    latencies: dict[int, float] = dataclasses.field(default_factory=dict)
    programs: dict[int, str] = dataclasses.field(default_factory=dict)  #: The digest of each one that was timed.
    ref_latency: float | None = None
    is_complete: bool = False

    @staticmethod
    def load(*key_parts: object) -> Record:
        if env.TILELANG_AUTO_TUNING_DISABLE_CACHE or not env.is_cache_enabled():
            return Record(None)
        key = cache.make_key("timings of a search", FORMAT, *key_parts)
        try:
            (text,) = cache.read(key) or []
            stored = json.loads(text)
            latencies = {int(index): float(latency) for index, _, latency in stored["timed"]}
            programs = {int(index): program for index, program, _ in stored["timed"]}
            return Record(key, latencies, programs, stored["ref_latency"], bool(stored["complete"] and latencies))
        except (ValueError, TypeError, KeyError):  # Absent, or not what `save` wrote.
            return Record(key)

    def save(self) -> None:
        if self.key is not None:
            timed = [(index, self.programs[index], latency) for index, latency in self.latencies.items()]
            stored = {"timed": timed, "ref_latency": self.ref_latency, "complete": self.is_complete}
            cache.disk().write(self.key, [json.dumps(stored).encode()])

    def best(self) -> int:
        return min(self.latencies, key=self.latencies.__getitem__)
