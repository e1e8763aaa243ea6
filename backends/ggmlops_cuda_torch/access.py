"""Loads and stores for Triton kernels, whose pointers, masks and values may differ in shape."""

from typing import Any

import triton.language as tl

from .compiler import jit


@jit
def load(place: Any, mask: Any) -> Any:
    place, mask = tl.broadcast(place, mask)
    return tl.load(place, mask, other=0)


@jit
def store(place: Any, value: Any, mask: Any) -> None:
    place, mask = tl.broadcast(place, mask)
    place, value = tl.broadcast(place, value)
    tl.store(place, value, mask)


@jit
def from_bf16(value: Any) -> Any:
    """By its bits, since the interpreter mishandles bf16's subnormals."""
    return (value.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)


@jit
def to_bf16(value: Any) -> Any:
    """To nearest even, by its bits, since the interpreter would truncate."""
    bits = value.to(tl.int32, bitcast=True)
    rounded = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    return rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
