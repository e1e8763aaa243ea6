"""Compiled kernels on disk."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..core.files import replace_whole
from ..core.host import user_cache

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("GGMLOPS_CACHE") or user_cache())


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def cached(backend: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, built on a miss.

    Machine code must never be loaded damaged, so each entry carries a checksum and is replaced whole.
    A cache that cannot be read or written only costs time.
    """
    path = cache_folder() / backend / key
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    built = build()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_whole(path, hashlib.sha256(built).digest() + built)
    return built
