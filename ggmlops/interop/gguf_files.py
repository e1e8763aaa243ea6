"""Reads GGUF files. The header is parsed here, since the gguf package takes seconds over a vocabulary."""

import math
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..core.errors import GgufError, GraphError
from ..core.layout import Layout
from ..core.tensor import Tensor
from ..core.types import TYPE_NAMES
from ..ops.leaves import tensor_from_bytes
from ..runtime.mapped_files import MappedFile

LONGEST_EAGER_ARRAY = 1024
MOST_ENTRIES = 2**20  # keys, and tensors
LONGEST_NAME = 2**16 - 1  # bytes
DEEPEST_ARRAY = 8
MOST_AXES = 16

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufFile:
    """A file's metadata by key and its tensors by name, both in the file's order."""

    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    def __repr__(self) -> str:
        return f"<GGUF file with {len(self.metadata)} keys and {len(self.tensors)} tensors>"


class LazyArray(Sequence[Any]):
    """A long array of metadata, which is decoded when an item is first needed."""

    def __init__(self, reader: "_Reader", start: int, kind: int, count: int) -> None:
        self._data = reader.data
        self._file = reader.file
        self._start = start
        self._kind = kind
        self._count = count

    @cached_property
    def _items(self) -> list[Any]:
        try:
            return _Reader(self._data, self._file, self._start).items(self._kind, self._count, 0)
        finally:  # a change is also the cause of any other error
            self._file.check()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | LazyArray) and self._items == list(other)

    def __repr__(self) -> str:
        return f"<array of {self._count} {'strings' if self._kind == _STRING else 'numbers'}>"


class _Reader:
    """A position in a file. `inside` says what is being read, for errors."""

    def __init__(self, data: mmap.mmap, file: MappedFile, at: int) -> None:
        self.file = file
        self.data = data
        self.at = at
        self.inside = "the header"

    def fail(self, problem: str) -> GgufError:
        return GgufError(f"{self.inside} {problem}")

    def take(self, nbytes: int) -> int:
        """Move on, and return the old position."""
        start = self.at
        self.at = self.at + nbytes
        if self.at > len(self.data):
            raise self.fail(
                f"needs {self.at} bytes, but the file has {len(self.data)}: it is truncated or damaged"
            )
        return start

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self.take(struct.calcsize(f"<{code}")))[0]

    def at_most(self, limit: int, what: str, code: str = "Q") -> int:
        if (count := int(self.number(code))) > limit:
            raise self.fail(f"has {count} {what}, and the limit is {limit}")
        return count

    def text(self, nbytes: int) -> str:
        # A token may be part of a character. Encoding it the same way gives its bytes back.
        return self.data[self.take(nbytes) : self.at].decode(errors="surrogateescape")

    def name(self, what: str, position: int, taken: dict[str, Any]) -> str:
        self.inside = f"{what} number {position}"
        name = self.text(self.at_most(LONGEST_NAME, "bytes in its name"))
        self.inside = f"the {what} {name!r:.80}"
        if name in taken:
            raise self.fail("appears twice")
        return name

    def kind(self) -> int:
        if (kind := int(self.number("I"))) not in (*_NUMBERS, _STRING, _ARRAY):
            raise self.fail(f"has the unknown value type {kind}")
        return kind

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.text(self.number("Q"))
        if depth == DEEPEST_ARRAY:
            raise self.fail(f"nests arrays more than {DEEPEST_ARRAY} deep")
        kind = self.kind()
        count = self.number("Q")
        if count <= LONGEST_EAGER_ARRAY or kind == _ARRAY:
            return self.items(kind, count, depth + 1)
        if kind == _STRING:
            return LazyArray(self, self._skip_strings(count), kind, count)
        return LazyArray(self, self.take(count * np.dtype(_NUMBERS[kind]).itemsize), kind, count)

    def items(self, kind: int, count: int, depth: int) -> list[Any]:
        if kind not in _NUMBERS:
            return [self.value(kind, depth) for _ in range(count)]
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        return list(np.frombuffer(self.data[self.take(count * dtype.itemsize) : self.at], dtype).tolist())

    def _skip_strings(self, count: int) -> int:
        """Only their lengths tell where they end. This loop is most of the time of loading."""
        data = self.data
        at = self.at
        last = len(self.data) - _LENGTH.size
        unpack = _LENGTH.unpack_from
        for _ in range(count):
            if at > last:
                return self.take(at + _LENGTH.size - self.at)  # which raises
            at += 8 + unpack(data, at)[0]
        return self.take(at - self.at)

    def tensor_place(self) -> tuple[Layout, int, int]:
        """The layout, the rank, and the offset in the file's data."""
        ne = [self.number("q") for _ in range(self.at_most(MOST_AXES, "axes", "I"))] or [1]
        if min(ne) < 0:
            raise self.fail(f"is invalid: ne must not be negative, got {ne}")
        if len(ne) > 4:  # such as the kernel of a 3D convolution, which ggml takes folded in this way
            ne = [*ne[:3], math.prod(ne[3:])]
        if (number := self.number("I")) not in TYPE_NAMES:
            raise self.fail(f"has the type number {number}, which ggml 1.0.0 does not have")
        try:
            return Layout.of(TYPE_NAMES[number], ne), len(ne), self.number("Q")
        except GraphError as error:
            raise self.fail(f"is invalid: {error}") from None


def load_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """The metadata and the tensors of a GGUF file of version 2 or 3, or a GgufError that says what is wrong.

    Tensors are mapped, not read, and keep their types. The file is never written. Once something else has
    changed it, using them raises a GgufError. An array of more than 1,024 items is decoded on first use.
    A tensor of more than four axes has its leading ones, in NumPy's order, folded into one.
    """
    path = os.fspath(path)
    try:
        with open(path, "rb") as file:
            if not (start := file.read(24)).startswith(b"GGUF"):
                raise GgufError(f"not a GGUF file: it {f'starts with {start!r}' if start else 'is empty'}")
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            watched = MappedFile(data, file.fileno(), path, GgufError)
        found = _read(_Reader(data, watched, 4))
    except (GgufError, OSError) as error:
        raise GgufError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    watched.check()
    return found


def _read(reader: _Reader) -> GgufFile:
    if (version := reader.number("I")) in (2 << 24, 3 << 24):
        raise GgufError("the file is big-endian, and only little-endian ones are read")
    if version not in (2, 3):
        raise GgufError(f"the file is of GGUF version {version}, and only 2 and 3 are read")
    tensor_count, key_count = (reader.at_most(MOST_ENTRIES, what) for what in ("tensors", "keys"))

    metadata: dict[str, Any] = {}
    for position in range(key_count):
        key = reader.name("key", position, metadata)
        metadata[key] = reader.value(reader.kind())
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise GgufError(f"general.alignment must be a power of two, got {alignment!r:.40}")

    places: dict[str, tuple[Layout, int, int]] = {}
    for position in range(tensor_count):
        name = reader.name("tensor", position, places)
        places[name] = reader.tensor_place()

    tensors = {}
    first = reader.at + -reader.at % alignment
    memory = memoryview(reader.data)
    for name, (layout, rank, offset) in places.items():
        reader.at = first + offset
        reader.inside = f"the tensor {name!r:.80}"
        stored = memory[reader.take(layout.nbytes) : reader.at] if layout.nbytes else b""
        tensors[name] = tensor_from_bytes(stored, layout.type, layout.ne[:rank], name)
    return GgufFile(metadata, tensors)
