"""ggml's element types."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from .errors import GraphError, one_of

Array = NDArray[Any]


@dataclass(frozen=True)
class TypeInfo:
    name: str
    number: int  # in ggml's enum
    size: int  # bytes in a block
    block: int = 1  # elements in a block


TYPES = {
    info.name: info
    for info in (
        TypeInfo("f32", 0, 4),
        TypeInfo("f16", 1, 2),
        TypeInfo("bf16", 30, 2),
        TypeInfo("f64", 28, 8),
        TypeInfo("f8_e4m3", 43, 1),
        TypeInfo("i8", 24, 1),
        TypeInfo("i16", 25, 2),
        TypeInfo("i32", 26, 4),
        TypeInfo("i64", 27, 8),
        TypeInfo("q1_0", 41, 18, 128),
        TypeInfo("q2_0", 42, 18, 64),
        TypeInfo("q4_0", 2, 18, 32),
        TypeInfo("q4_1", 3, 20, 32),
        TypeInfo("q5_0", 6, 22, 32),
        TypeInfo("q5_1", 7, 24, 32),
        TypeInfo("q8_0", 8, 34, 32),
        TypeInfo("q8_1", 9, 36, 32),
        TypeInfo("q2_K", 10, 84, 256),
        TypeInfo("q3_K", 11, 110, 256),
        TypeInfo("q4_K", 12, 144, 256),
        TypeInfo("q5_K", 13, 176, 256),
        TypeInfo("q6_K", 14, 210, 256),
        TypeInfo("q8_K", 15, 292, 256),
        TypeInfo("iq1_s", 19, 50, 256),
        TypeInfo("iq1_m", 29, 56, 256),
        TypeInfo("iq2_xxs", 16, 66, 256),
        TypeInfo("iq2_xs", 17, 74, 256),
        TypeInfo("iq2_s", 22, 82, 256),
        TypeInfo("iq3_xxs", 18, 98, 256),
        TypeInfo("iq3_s", 21, 110, 256),
        TypeInfo("iq4_nl", 20, 18, 32),
        TypeInfo("iq4_xs", 23, 136, 256),
        TypeInfo("tq1_0", 34, 54, 256),
        TypeInfo("tq2_0", 35, 66, 256),
        TypeInfo("mxfp4", 39, 17, 32),
        TypeInfo("nvfp4", 40, 36, 64),
    )
}

TYPE_NAMES = {info.number: name for name, info in TYPES.items()}
FLOATS = ("f32", "f16", "bf16")
INTEGERS = ("i8", "i16", "i32", "i64")
PLAIN = FLOATS + INTEGERS
# Types that are decoded to f32 wherever they are read. The three that are left only describe a layout.
QUANTISED = tuple(name for name in TYPES if name not in (*PLAIN, "f64", "q8_1", "q8_K"))
WRITTEN = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "f8_e4m3")  # those that kernels encode too
# Arrays become these as well. The other IQ types need a search that is tuned by an importance matrix.
FOR_WEIGHTS = (
    "q1_0",
    "q2_0",
    "q2_K",
    "q3_K",
    "q4_K",
    "q5_K",
    "q6_K",
    "iq4_xs",
    "tq1_0",
    "tq2_0",
    "mxfp4",
    "nvfp4",
)

_NUMPY_NAMES = {"f32": "f4", "f16": "f2", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8"}


@cache
def plain_dtype(type: str) -> np.dtype[Any] | None:
    """NumPy's dtype for one of PLAIN, and None for any other type."""
    if type == "bf16":
        import ml_dtypes  # only when needed: it takes longer to load than all the rest

        return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))
    return np.dtype(_NUMPY_NAMES[type]) if type in _NUMPY_NAMES else None


def plain_type(dtype: np.dtype[Any]) -> str | None:
    """The inverse of `plain_dtype`."""
    if dtype.name == "bfloat16":
        return "bf16"
    return next((name for name, known in _NUMPY_NAMES.items() if dtype == known), None)


def type_info(name: object) -> TypeInfo:
    """By the type's name, in any case."""
    return TYPES[one_of("type", name, TYPES)]


def in_words(types: Sequence[str]) -> str:
    """The types for a message, with one phrase in place of all the quantised ones."""
    if not set(QUANTISED) <= set(types):
        return ", ".join(types)
    return ", ".join([*(name for name in types if name not in QUANTISED), "any quantised type"])


def dtype_of(type: str) -> np.dtype[Any]:
    """Of one item in memory: an element, or an opaque block of a quantised type."""
    if type_info(type).name in QUANTISED:
        return np.dtype((np.void, TYPES[type].size))
    if (dtype := plain_dtype(type)) is None:
        raise GraphError(f"values of type {type} cannot be read or written; it only describes a layout")
    return dtype


def require_written(type: str) -> None:
    if type in QUANTISED and type not in WRITTEN:
        raise GraphError(f"cannot quantise to {type} in a graph; kernels write {', '.join(WRITTEN)}")


def require_encoded(type: str) -> None:
    if type in QUANTISED and type not in WRITTEN + FOR_WEIGHTS:
        raise GraphError(f"cannot quantise to {type}, which is only read; llama-quantize writes it")


def round_to(values: Array, type: str) -> Array:
    """Convert with one rounding: to nearest for a float type; toward zero and saturating for an integer."""
    dtype = dtype_of(type)
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        if type in INTEGERS and values.dtype.kind not in "iub":
            limits = np.iinfo(dtype)
            values = np.nan_to_num(values.astype(np.float64), nan=0).clip(limits.min, limits.max)
        elif type == "bf16" and values.dtype != np.float32:
            values = _to_odd_f32(values.astype(np.float64))
        return values.astype(dtype)


def _to_odd_f32(exact: Array) -> Array:
    """bf16 is reached through f32. Marking an inexact f32 with an odd last bit keeps that to one rounding."""
    near = exact.astype(np.float32)
    toward_zero = near.view(np.int32) - (np.abs(near) > np.abs(exact))
    return np.asarray(toward_zero | (near != exact)).view(np.float32)
