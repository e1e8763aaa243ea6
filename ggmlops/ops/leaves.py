"""Where graphs begin: inputs and tensors with data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..core.arrays import as_array, natural_type, raw_bytes, to_bytes
from ..core.descriptors import Op, Result, require
from ..core.errors import GraphError
from ..core.tensor import Tensor
from ..core.types import TYPES, type_info
from ..runtime.store import Store

NONE = Op("NONE", "A leaf.", (), lambda draft: Result(draft.type or "", draft.wanted_ne()))


def new_tensor(type: str, ne: Sequence[int], name: str | None = None) -> Tensor:
    """An input of a plan, with sizes `ne` in ggml's order: fastest axis first."""
    try:
        return set_name(NONE(type=type, ne=ne), name)
    except GraphError as error:
        raise GraphError(f"new_tensor: {str(error).removeprefix('NONE: ')}") from None


def new_tensor_1d(type: str, ne0: int, name: str | None = None) -> Tensor:
    """An input with one axis."""
    return new_tensor(type, [ne0], name)


def new_tensor_2d(type: str, ne0: int, ne1: int, name: str | None = None) -> Tensor:
    """An input with two axes."""
    return new_tensor(type, [ne0, ne1], name)


def new_tensor_3d(type: str, ne0: int, ne1: int, ne2: int, name: str | None = None) -> Tensor:
    """An input with three axes."""
    return new_tensor(type, [ne0, ne1, ne2], name)


def new_tensor_4d(type: str, ne0: int, ne1: int, ne2: int, ne3: int, name: str | None = None) -> Tensor:
    """An input with four axes."""
    return new_tensor(type, [ne0, ne1, ne2, ne3], name)


def dup_tensor(src: Tensor, name: str | None = None) -> Tensor:
    """A packed input with the type and the shape of `src`. `dup` is the op that copies."""
    require(isinstance(src, Tensor), f"dup_tensor: needs a Tensor, got a {type(src).__name__}")
    return replace(new_tensor(src.type, src.ne, name), rank=src.rank)


def tensor(data: Any, type: str | None = None, name: str | None = None) -> Tensor:
    """A tensor with data, from NumPy, torch, any DLPack object or nested lists.

    `type` converts or quantises. Without it f64 becomes f32, Python's integers become i32, and an
    unsigned or boolean array becomes a signed type that holds it. The data is copied, unless it lies in
    `bytes` or in a `np.memmap` of mode "r".
    """
    array = as_array(data, "tensor")
    require(array.ndim <= 4, f"tensor: data may have at most 4 axes, got shape {array.shape}")
    if type is None:
        is_python_int = isinstance(data, list | tuple | int) and array.dtype.kind == "i"
        type = "i32" if is_python_int else natural_type(array)
    type = type_info(type).name
    store = Store.of(to_bytes(array, type, "tensor"))
    return replace(new_tensor(type, array.shape[::-1] or [1], name), rank=array.ndim, store=store)


def tensor_from_bytes(data: Any, type: str, ne: Sequence[int], name: str | None = None) -> Tensor:
    """A tensor with data, from a buffer in ggml's own format, such as blocks of any quantised type.

    The data is copied, unless it lies in `bytes` or in a `np.memmap` of mode "r".
    """
    leaf = new_tensor(type, ne, name)
    raw = raw_bytes(data, leaf.layout.nbytes, f"tensor_from_bytes for {leaf.layout}")
    is_aligned = raw.ctypes.data % math.gcd(TYPES[leaf.type].size, 8) == 0
    return replace(leaf, store=Store.of(raw if is_aligned else raw.copy()))


def set_name(tensor: Tensor, name: str | None) -> Tensor:
    """Label a node for plans and reports, and return it. The label is all that can change in a node."""
    require(isinstance(tensor, Tensor), f"set_name: needs a Tensor, got a {type(tensor).__name__}")
    require(name is None or isinstance(name, str), f"name must be a string, got {name!r}")
    object.__setattr__(tensor, "name", name)
    return tensor
