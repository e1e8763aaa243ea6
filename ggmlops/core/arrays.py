"""Users' arrays, turned into the bytes of a ggml type."""

import math
import sys
from typing import Any

import numpy as np

from ..quants import encode, overflows
from .errors import GraphError
from .integers import round_up
from .types import INTEGERS, TYPES, Array, dtype_of, plain_type

ALIGNMENT = 256  # of every buffer: a whole number of cache lines and of GPU memory transactions


def aligned(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


def host_memory(nbytes: int) -> Array:
    """Uninitialised, aligned bytes."""
    spare = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare[start : start + nbytes]


def as_array(data: Any, what: str) -> Array:
    """A NumPy array of real numbers from NumPy, torch, any DLPack object or nested lists."""
    try:
        array = _import(data)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise GraphError(f"{what}: cannot read a {type(data).__name__} as an array: {error}") from error
    if array.dtype.kind not in "fiub" and plain_type(array.dtype) != "bf16":
        raise GraphError(f"{what}: needs real numbers, got a {type(data).__name__} of dtype {array.dtype}")
    return array


def _import(data: Any) -> Array:
    # Whoever holds a torch tensor has imported torch. NumPy takes neither its bf16 nor its gradients.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.Tensor):
        data = data.detach().cpu()
        if data.dtype == torch.bfloat16:
            return np.asarray(data.view(torch.int16)).view(dtype_of("bf16"))
        return np.asarray(data.numpy(force=True))
    if type(data) is not np.ndarray and np.ma.is_masked(data):
        raise ValueError("some of its values are masked; fill them first")
    if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
        return np.from_dlpack(data)
    return np.asarray(data)


def natural_type(array: Array) -> str:
    """The type that an array gets when none is named."""
    dtype = array.dtype.newbyteorder("=")
    if name := plain_type(dtype):
        return name
    if dtype.kind == "f":
        return "f32"
    return "i32" if dtype.itemsize < 4 else "i64"


def to_bytes(array: Array, type: str, what: str) -> Array:
    """The packed bytes of `array` as `type`. A value that an integer or a block cannot hold is refused."""
    try:
        converted = encode(array, type)
    except GraphError as error:
        raise GraphError(f"{what}: {error}") from None
    if TYPES[type].block > 1 and (spoilt := overflows(array, converted, type)).any():
        block = array.reshape(spoilt.size, -1)[spoilt.argmax()].astype(np.float64)
        raise GraphError(f"{what}: {type} cannot hold the value {block[np.abs(block).argmax()]}")
    if type in INTEGERS and array.dtype != dtype_of(type) and (changed := converted != array).any():
        raise GraphError(f"{what}: {type} cannot hold the value {array[changed].flat[0]}")
    return np.require(converted, requirements=["C", "A"]).reshape(-1).view(np.uint8)


def raw_bytes(data: Any, nbytes: int, what: str) -> Array:
    """A buffer that is in ggml's format already, with no copy."""
    try:
        raw = np.frombuffer(data, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise GraphError(f"{what}: cannot read a {type(data).__name__} as bytes: {error}") from error
    if raw.size != nbytes:
        raise GraphError(f"{what}: needs {nbytes} bytes, got {raw.size}")
    return raw


def checked_bytes(data: Any, type: str, shape: tuple[int, ...], what: str) -> Array:
    """The bytes of a user's array for a tensor of a given type and NumPy shape."""
    if isinstance(data, bytes):
        return raw_bytes(data, math.prod(shape) // TYPES[type].block * TYPES[type].size, what)
    array = as_array(data, what)
    if (1,) * (4 - array.ndim) + array.shape != (1,) * (4 - len(shape)) + shape:
        hint = "; NumPy's shape is ne reversed" if array.shape == shape[::-1] else ""
        raise GraphError(f"{what}: needs an array of shape {shape}, got {array.shape}{hint}")
    return to_bytes(array, type, what)


def ready_bytes(data: Any, dtype: Any, shape: tuple[int, ...]) -> Array | None:
    """`checked_bytes`, if there is nothing to convert. It saves a tenth of a short run."""
    if type(data) is np.ndarray and data.dtype is dtype and data.shape == shape:
        return data.ravel().view(np.uint8)
    return None
