"""Writes GGUF files, through the gguf package."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import GgufError
from ..core.files import replacing
from ..core.tensor import Tensor
from ..core.types import TYPES
from ..ops.leaves import tensor

# llama.cpp insists on a setting's type. These are the first choices that give its settings theirs.
_ALONE = ("uint32", "int32", "uint64", "int64")
_IN_AN_ARRAY = ("int32", "uint32", "int64", "uint64")


def save_gguf(
    path: str | os.PathLike[str], tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
) -> None:
    """Write what `load_gguf` reads. A tensor is one with data, or anything that `gg.tensor` takes.

    A float is written as f32. An integer is a u32 where it fits, and in an array an i32. NumPy's numbers and
    arrays keep their types. The file appears whole or not at all, so it may be the one that the tensors map.
    """
    import gguf  # slow to load

    given = {name: each if isinstance(each, Tensor) else tensor(each) for name, each in tensors.items()}
    try:
        with replacing(Path(path).resolve()) as draft:
            writer = gguf.GGUFWriter(draft, "")
            try:
                _fill(writer, given, metadata or {})
            finally:
                writer.close()
    except (OSError, ValueError, TypeError, OverflowError) as error:
        raise GgufError(
            f"cannot write {os.fspath(path)}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _fill(writer: Any, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    writer.kv_data[0].clear()  # it starts with an architecture
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            _add(writer, key, value)
    for name, each in tensors.items():
        if each.root.store is None:
            raise ValueError(f"{name!r} is {each!r}, which has no data")
        shape = each.shape or (1,)
        writer.add_tensor_info(name, shape, np.dtype("i1"), each.layout.packed_bytes, TYPES[each.type].number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for each in tensors.values():  # one at a time, since each is copied
        writer.write_tensor_data(np.frombuffer(each.tobytes(), np.int8))


def _add(writer: Any, key: str, value: Any) -> None:
    from gguf import GGUFValueType

    is_array = isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)
    items = list(value) if is_array else [value]
    kind = GGUFValueType[_type_of(key, items, _IN_AN_ARRAY if is_array else _ALONE)]
    items = [each.encode(errors="surrogateescape") if isinstance(each, str) else each for each in items]
    if is_array:
        writer.add_key_value(key, items, GGUFValueType.ARRAY, kind)
    else:
        writer.add_key_value(key, items[0], kind)


def _type_of(key: str, items: Sequence[Any], integers: Sequence[str]) -> str:
    kinds = set(map(type, items))
    if kinds and all(issubclass(kind, str | bytes) for kind in kinds):
        return "STRING"
    if len(kinds) == 1 and isinstance(items[0], np.bool_ | np.integer | np.float32 | np.float64):
        return items[0].dtype.name.upper()
    if kinds == {bool}:
        return "BOOL"
    if kinds in ({float}, {float, int}):
        return "FLOAT32"
    for name in integers if kinds == {int} else ():
        if np.iinfo(name).min <= min(items) and max(items) <= np.iinfo(name).max:
            return name.upper()
    raise ValueError(
        f"{key!r} must be a number, a truth value, a string, or a list of one of those with an item"
    )
