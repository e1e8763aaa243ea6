"""Triton's disk cache, without the entries that are damaged: loading a library that is cut short aborts."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager


def _is_whole(path: str) -> bool:
    if not path.endswith((".so", ".cubin")):
        return True
    data = Path(path).read_bytes()
    if len(data) < 64:
        return False
    # An ELF header says where its two tables lie, and one of them ends the file.
    programs, sections, *sizes = struct.unpack_from("<QQ6xHHHH", data, 32)
    return bool(len(data) >= max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]))


class _CheckedFiles(FileCacheManager):  # type: ignore[misc]
    def get_file(self, filename: str) -> str | None:
        path: str | None = super().get_file(filename)
        return path if path and _is_whole(path) else None

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            paths: dict[str, str] | None = super().get_group(filename)
        except json.JSONDecodeError:
            return None
        return paths if paths and all(map(_is_whole, paths.values())) else None


@contextmanager
def checked_cache() -> Iterator[None]:
    """Only for our own kernels, and not if the user has chosen a manager."""
    with knobs.cache.scope():
        knobs.cache.manager_class = knobs.cache.manager_class or _CheckedFiles
        yield
