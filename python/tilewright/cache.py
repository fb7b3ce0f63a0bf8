"""The process cache, and the disk cache behind it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from tilewright import _core
from tilewright.env import env
from tilewright.errors import InternalError

Product = TypeVar("Product")

#: A process that has held a claim for longer is taken to be stopped, and the work is done again.
_PATIENCE_SECONDS = 120.0


def folder() -> str:
    """Upstream's entries share TILELANG_CACHE_DIR, and each user of it gets a folder of their own."""
    return os.path.abspath(os.path.join(env.TILELANG_CACHE_DIR, f"tilewright-{os.geteuid()}"))


def disk() -> _core.DiskCache:
    return _core.DiskCache(os.fsencode(folder()), int(env.TILEWRIGHT_CACHE_MAX_MB * 2**20))


def read(key: bytes) -> list[bytes] | None:
    """From this user's folder, or else from the one that a build machine filled."""
    sections, prebuilt = disk().read(key), env.TILEWRIGHT_PREBUILT_CACHE
    return _core.DiskCache.read_prebuilt(os.fsencode(prebuilt), key) if sections is None and prebuilt else sections


def make_key(label: str, *parts: object) -> bytes:
    """Each part is written behind its length, so that no two lists of parts give one key. `label` is for people too."""
    return "".join(f"{len(text)}:{text}\n" for text in map(str, (label, *parts))).encode(errors="surrogatepass")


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
    """Holds one kind of product. On disk, a product is a list of byte strings."""

    def __init__(self, encode: Callable[[Product], list[bytes]], decode: Callable[[list[bytes]], Product]) -> None:
        self._encode, self._decode = encode, decode
        self._memory: dict[bytes, Product] = {}

    def fetch(self, key: bytes, make: Callable[[], Product], report: Callable[[str], None]) -> Product:
        """Threads and processes that want the same product make it once. `report` is told where it comes from."""
        if not env.is_cache_enabled():
            report("cache disabled")
            return make()
        if key in self._memory:
            report("cache hit (process)")
            return self._memory[key]
        store = disk()
        product = self._read(key)
        if product is None:
            with _claimed(store, key):
                product = self._memory.get(key) or self._read(key)
                if product is None:
                    report("cache miss")
                    product = self._memory[key] = make()
                    store.write(key, self._encode(product))
                    return product
        report("cache hit (disk)")
        return self._memory.setdefault(key, product)

    def _read(self, key: bytes) -> Product | None:
        sections = read(key)
        try:
            return None if sections is None else self._decode(sections)
        except (ValueError, RuntimeError, InternalError):
            return None
