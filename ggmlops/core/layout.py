"""How a tensor's elements lie in memory."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..quants import decode
from .errors import GraphError
from .types import TYPES, Array, dtype_of, type_info

Four = tuple[int, int, int, int]
MAX_BYTES = 2**62  # keeps every offset inside a signed 64-bit integer


def integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise GraphError(f"{what} must be an integer, got {value!r}") from None


def sizes(values: Any, what: str = "ne") -> tuple[int, ...]:
    """One to four sizes or strides, checked."""
    if not isinstance(values, Sequence | np.ndarray) or not 1 <= len(values) <= 4:
        raise GraphError(f"{what} must be a list of 1 to 4 integers, got {values!r}")
    checked = tuple(integer(value, f"{what}[{axis}]") for axis, value in enumerate(values))
    if min(checked) < 0:
        raise GraphError(f"{what} must not be negative, got {list(checked)}")
    return checked


def four(values: Sequence[int], fill: int = 1) -> Four:
    a, b, c, d = (*values, fill, fill, fill, fill)[:4]
    return a, b, c, d


@dataclass(frozen=True, slots=True)
class Layout:
    """A type with ggml's sizes `ne` and byte strides `nb`, fastest axis first."""

    type: str
    ne: Four
    nb: Four
    count: int = field(init=False, repr=False, compare=False)
    nbytes: int = field(init=False, repr=False, compare=False)  # from the first to the last, gaps included

    def __post_init__(self) -> None:
        count = math.prod(self.ne)
        reach = sum(map(operator.mul, self.blocks, self.nb)) - sum(self.nb)
        object.__setattr__(self, "count", count)
        object.__setattr__(self, "nbytes", TYPES[self.type].size + reach if count else 0)

    @classmethod
    def of(cls, type: str, ne: Sequence[int], nb: Sequence[int] = ()) -> "Layout":
        """A checked layout. Strides that are left out continue packed."""
        info = type_info(type)
        shape = four(sizes(ne))
        if shape[0] % info.block:
            raise GraphError(f"ne[0] of a {type} tensor must be a multiple of {info.block}, got {shape[0]}")
        strides = list(sizes(nb, "nb")) if len(nb) else [info.size]
        if any(stride % info.size for stride in strides):
            raise GraphError(f"nb of a {type} tensor must be multiples of {info.size}, got {strides}")
        blocks = (shape[0] // info.block, *shape[1:])
        while len(strides) < 4:
            strides.append(strides[-1] * blocks[len(strides) - 1])
        layout = cls(info.name, shape, four(strides))
        if max(layout.nbytes, layout.count, *shape, *strides) >= MAX_BYTES:
            raise GraphError(f"ne={list(shape)}, nb={strides} is beyond what 64 bits can address")
        return layout

    @property
    def blocks(self) -> Four:
        """`ne`, with the first axis counted in blocks."""
        return (self.ne[0] // TYPES[self.type].block, *self.ne[1:])

    @property
    def strides(self) -> Four:
        """`nb`, counted in blocks."""
        return four([stride // TYPES[self.type].size for stride in self.nb])

    @property
    def packed_bytes(self) -> int:
        return math.prod(self.blocks) * TYPES[self.type].size

    @property
    def is_contiguous(self) -> bool:
        step = 1
        for n, stride in zip(self.blocks, self.strides, strict=True):
            if n > 1 and stride != step:
                return self.count == 0
            step *= n
        return True

    @property
    def may_overlap_itself(self) -> bool:
        """False if each axis steps over all of the finer ones."""
        reach = 0
        for stride, n in sorted(zip(self.strides, self.blocks, strict=True)):
            if n > 1 and stride <= reach:
                return self.count > 0
            reach += (n - 1) * stride
        return False

    def same_places(self, other: "Layout") -> bool:
        """Whether both put every element in the same bytes. The stride of an axis of 1 means nothing."""
        if (self.type, self.ne) != (other.type, other.ne):
            return False
        axes = zip(self.blocks, self.nb, other.nb, strict=True)
        return self.count == 0 or all(n == 1 or mine == theirs for n, mine, theirs in axes)

    def array(self, memory: Array, offset: int = 0) -> Array:
        """A four-axis NumPy view of the elements or the quantised blocks in `memory`, an array of bytes."""
        if self.count == 0:
            return np.empty(self.blocks[::-1], dtype_of(self.type))
        return np.ndarray(self.blocks[::-1], dtype_of(self.type), memory, offset, self.nb[::-1])

    def values(self, memory: Array, offset: int = 0) -> Array:
        """`array`, with quantised blocks decoded to f32."""
        return decode(self.array(memory, offset), self.type)

    def __str__(self) -> str:
        shown = max([1, *(axis + 1 for axis, n in enumerate(self.ne) if n != 1)])
        text = f"{self.type}[{','.join(map(str, self.ne[:shown]))}]"
        return text if self.is_contiguous else f"{text} nb={','.join(map(str, self.nb[:shown]))}"
