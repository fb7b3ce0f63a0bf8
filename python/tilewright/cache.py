"""The process cache, and the disk cache behind it."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from tilewright import _core
from tilewright.env import env
from tilewright.errors import InternalError

Product = TypeVar("Product")

#: A process that has held a claim for longer is taken to be stopped, and the work is done again.
_PATIENCE_SECONDS = 120.0
#: How many products of each kind the process keeps. It is few, so that dropped kernels free their memory.
_REMEMBERED = 128
#: The label of tuning results. They cannot be made again in a moment, so they are never evicted.
TIMINGS = "timings of a search"


def folder() -> str:
    """Upstream's entries share TILELANG_CACHE_DIR, and each user of it gets a folder of their own."""
    return os.path.abspath(os.path.join(env.TILELANG_CACHE_DIR, f"tilewright-{os.geteuid()}"))


def disk() -> _core.DiskCache:
    return _core.DiskCache(os.fsencode(folder()), int(env.TILEWRIGHT_CACHE_MAX_MB * 2**20), make_key(TIMINGS).decode())


def read(key: bytes) -> list[bytes] | None:
    """From this user's folder, or else from the one that a build machine filled."""
    sections, prebuilt = disk().read(key), env.TILEWRIGHT_PREBUILT_CACHE
    return _core.DiskCache.read_prebuilt(os.fsencode(prebuilt), key) if sections is None and prebuilt else sections


def search(*prefixes: bytes) -> list[list[bytes]]:
    """From both folders, the entries whose keys start so, each with its key first. It opens every file."""
    starts, prebuilt = [prefix.decode() for prefix in prefixes], env.TILEWRIGHT_PREBUILT_CACHE
    return disk().search(starts) + (_core.DiskCache.search_prebuilt(os.fsencode(prebuilt), starts) if prebuilt else [])


def make_key(label: str, *parts: object) -> bytes:
    """Each part is written behind its length, so that no two lists of parts give one key. `label` is for people too."""
    return "".join(f"{len(text)}:{text}\n" for text in map(str, (label, *parts))).encode(errors="surrogatepass")


def parts_of(key: bytes) -> list[str]:
    """The label and the parts that `make_key` was given, as text."""
    parts, rest = [], key.decode(errors="surrogatepass")
    while rest:
        length, _, rest = rest.partition(":")
        parts.append(rest[: int(length)])
        rest = rest[int(length) + 1 :]
    return parts


def label_of(key: bytes) -> str:
    length, _, rest = key.decode(errors="replace").partition(":")
    return rest[: int(length)] if length.isdecimal() else "a damaged entry"


@contextlib.contextmanager
def _claimed(store: _core.DiskCache, key: bytes) -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (claim := store.try_claim(key)) is None and time.monotonic() < deadline:
        time.sleep(0.01)
    try:
        yield
    finally:
        if claim is not None:
            claim.release()


class Cache(Generic[Product]):
    """Holds one kind of product. What is kept of a product is a list of byte strings."""

    def __init__(self, encode: Callable[[Product], list[bytes]], decode: Callable[[list[bytes]], Product]) -> None:
        self._encode, self._decode = encode, decode
        self._memory: OrderedDict[bytes, list[bytes]] = OrderedDict()  #: The most recently used last.
        self._lock = threading.Lock()

    def fetch(self, key: bytes, make: Callable[[], Product], report: Callable[[str], None]) -> Product:
        """Threads and processes that want the same product make it once. `report` is told where it comes from."""
        if not env.is_cache_enabled():
            report("cache disabled")
            return make()
        if (sections := self._memory.get(key)) is not None:
            report("cache hit (process)")
            return self._decode(self._remember(key, sections))
        store = disk()
        product = self._read(key)
        if product is None:
            with _claimed(store, key):
                product = self._read(key)
                if product is None:
                    report("cache miss")
                    product = make()
                    store.write(key, self._remember(key, self._encode(product)))
                    return product
        report("cache hit (disk)")
        return product

    def _read(self, key: bytes) -> Product | None:
        sections = self._memory.get(key) or read(key)
        if sections is None:
            return None
        try:
            product = self._decode(sections)
        except (ValueError, TypeError, RuntimeError, InternalError):
            return None
        self._remember(key, sections)
        return product

    def _remember(self, key: bytes, sections: list[bytes]) -> list[bytes]:
        with self._lock:
            self._memory[key] = sections
            self._memory.move_to_end(key)
            if len(self._memory) > _REMEMBERED:
                self._memory.popitem(last=False)
        return sections
