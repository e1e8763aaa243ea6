"""Users' files: read within a limit, and written whole or not at all."""

import errno
import gzip
import json
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import size_text

MOST_BYTES = 2**31  # unpacked; a saved node carries its inputs, which can take a gigabyte
_PIECE = 2**24


class DataFileError(ValueError):
    """A file of cases or results that cannot be read or written."""


def read_text(path: Path) -> str:
    """The text of a file in UTF-8 or UTF-16, gzipped or not."""
    data = bytearray()
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            size = path.stat().st_size
            while size <= MOST_BYTES and (piece := source.read(_PIECE)):
                data += piece
                size = len(data)
    except (OSError, EOFError, zlib.error) as error:
        raise DataFileError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if size > MOST_BYTES:
        raise DataFileError(f"cannot read {path}: it holds more than {size_text(MOST_BYTES)}")
    # ggml cuts names off at a number of bytes, so one may end in half a character.
    return data.decode(json.detect_encoding(data), errors="replace")


def write_text(path: Path, text: str) -> None:
    """Replace a file in one step, so that an interruption leaves the old one. `.gz` is gzipped."""
    data = text.encode(errors="replace")
    data = gzip.compress(data, mtime=0) if path.suffix.lower() == ".gz" else data
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_bytes(data)
        else:
            replace_whole(path.resolve(), data)
    except OSError as error:
        raise DataFileError(f"cannot write {path}: {error.strerror}") from None


def replace_whole(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the path's place in one step."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is no ordinary file")
    draft = path.with_name(f".ggmlops-{secrets.token_hex(8)}")
    try:
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        try:
            os.replace(draft, path)
        except PermissionError as error:
            if sys.platform != "win32":
                raise
            raise OSError(error.errno, "Windows does not replace a file that is open or read-only") from None
    finally:
        draft.unlink(missing_ok=True)
