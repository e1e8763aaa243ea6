"""PyTorch's tensors while a graph is built. They have any number of axes, and a view of one costs no node."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch

from ... import ops
from ...core.arrays import as_array, natural_type
from ...core.descriptors import require
from ...core.tensor import Tensor
from ...ops.leaves import new_tensor, tensor
from ...ops.view import by_strides
from ...runtime.store import Store

Kind = Literal["float", "int", "bool"]
Shape = Sequence[int]
EXACT_INTEGERS = 2**24  # ggml has no arithmetic on integers, so it is done in f32
DTYPES = {"float": torch.float32, "int": torch.int64, "bool": torch.bool}


def kind_of(dtype: torch.dtype) -> Kind:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


class Value(ABC):
    """Sizes and strides are in PyTorch's order, and count elements. A stride of 0 repeats an axis."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    kind: Kind
    origin: tuple[str, Sequence[Any]] = "", ()  # the operator that made it, and its arguments

    @abstractmethod
    def viewed(self, view: Callable[[torch.Tensor], Any]) -> Any:
        """What PyTorch's views make of it: a Value, or a list of them."""

    @abstractmethod
    def tensor(self) -> Tensor:
        """With `ne` the reverse of the shape, which must have at most four axes."""

    @abstractmethod
    def packed(self) -> Value: ...

    @abstractmethod
    def stored_as(self, type: str) -> Value:
        """As f32 for arithmetic, or as i32 for an index."""

    def floats(self) -> Value:
        return self.stored_as("f32")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_expanded(self) -> bool:
        return any(n > 1 and not stride for n, stride in zip(self.shape, self.strides, strict=True))

    def _as(self, view: Callable[[torch.Tensor], torch.Tensor]) -> Value:
        result: Value = self.viewed(view)
        return result

    def reshape(self, *shape: int) -> Value:
        return self if shape == self.shape else self._as(lambda x: x.reshape(shape))

    def permute(self, order: Shape) -> Value:
        return self._as(lambda x: x.permute(tuple(order)))

    def moved(self, axis: int, place: int) -> Value:
        return self._as(lambda x: x.movedim(axis, place))

    def expand(self, *shape: int) -> Value:
        return self if shape == self.shape else self._as(lambda x: x.expand(shape))

    def narrow(self, axis: int, start: int, length: int) -> Value:
        return self._as(lambda x: x.narrow(axis, start, length))

    def unexpanded(self) -> Value:
        """With one position on each axis that only repeats."""
        once = tuple(slice(None if stride else 1) for stride in self.strides)
        return self._as(lambda x: x[once]) if self.is_expanded else self

    def in_four(self, kept: int) -> Value:
        """With four axes, of which the last `kept` stay as they are."""
        if self.rank <= 4:
            return self.reshape(*[1] * (4 - self.rank), *self.shape)
        outer = merged(self.shape[: self.rank - kept], self.strides[: self.rank - kept])
        outer = outer if len(outer) <= 4 - kept else [math.prod(outer)]
        return self.reshape(*[1] * (4 - kept - len(outer)), *outer, *self.shape[self.rank - kept :])

    def made_by(self, *names: str) -> Sequence[Any] | None:
        return self.origin[1] if self.origin[0] in names else None


def merged(shape: Shape, *strides: Shape) -> list[int]:
    """The fewest axes that the same elements can have, in each of these layouts."""
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    sizes = [shape[axis] for axis in axes[:1]]
    for outer, inner in pairwise(axes):
        if all(each[outer] == each[inner] * shape[inner] for each in strides):
            sizes[-1] *= shape[inner]
        else:
            sizes.append(shape[inner])
    return sizes


def memory_order(value: Value, axes: Sequence[int] | None = None) -> list[int]:
    """The axes from the slowest to the fastest."""
    axes = range(value.rank) if axes is None else axes
    long = [axis for axis in axes if value.shape[axis] > 1]
    ordered = sorted(long, key=lambda axis: -value.strides[axis])
    return list(axes) if ordered == long else [axis for axis in axes if axis not in long] + ordered


def inverse(order: Shape) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class Constant(Value):
    """Known when the graph is built. `name` is that of the parameter that it comes from."""

    def __init__(self, data: torch.Tensor, name: str | None = None) -> None:
        self.data = data
        self.name = name
        self.shape = tuple(data.shape)
        self.strides = data.stride()
        self.kind = kind_of(data.dtype)

    def viewed(self, view: Callable[[torch.Tensor], Any]) -> Any:
        made = view(self.data)
        return Constant(made, self.name) if torch.is_tensor(made) else [Constant(x, self.name) for x in made]

    def tensor(self) -> Tensor:
        """It borrows PyTorch's memory, until the import gives each leaf its own."""
        if self.is_expanded:
            return self.packed().tensor()
        array = as_array(self.data.contiguous(), "from_torch")
        memory = array.reshape(-1).view(np.uint8)
        memory.flags.writeable = False
        leaf = new_tensor(natural_type(array), self.shape[::-1] or [1], self.name)
        return replace(leaf, rank=self.rank, store=Store(memory))

    def packed(self) -> Value:
        if not self.is_expanded:
            return self
        once = self.unexpanded()
        return (
            Computed.of(once.reshape(once.count).tensor(), once.shape, self.kind).expand(*self.shape).packed()
        )

    def stored_as(self, type: str) -> Value:
        dtype, limit = (torch.float32, EXACT_INTEGERS) if type == "f32" else (torch.int32, 2**31 - 1)
        if self.data.dtype == dtype:
            return self
        once = self.unexpanded()
        assert isinstance(once, Constant)
        if self.kind == "int" and self.count:
            require((largest := once.data.double().abs().max()) <= limit, f"{type} cannot hold {largest:.0f}")
        return Constant(once.data.to(dtype).expand(self.shape), self.name)


def number(value: Any) -> float | None:
    """If it is a number, or a constant that is the same one everywhere and no weight."""
    if isinstance(value, Constant) and not value.name and value.unexpanded().count == 1:
        return float(value.data[(0,) * value.rank])
    return None if isinstance(value, Value) else float(value)


def as_value(given: Any) -> Value:
    return given if isinstance(given, Value) else Constant(torch.tensor(given))


class Computed(Value):
    """Elements in the memory of `base`, which is packed f32 or i32 whatever their kind."""

    def __init__(self, base: Tensor, probe: torch.Tensor, kind: Kind) -> None:
        self.base = base
        self.probe = probe  # has the layout, and no memory
        self.shape = tuple(probe.shape)
        self.strides = probe.stride()
        self.kind = kind

    @classmethod
    def of(cls, result: Tensor, shape: Shape, kind: Kind = "float") -> Computed:
        """The result's elements, in order."""
        require(result.layout.count == math.prod(shape), f"{result!r} does not have the shape {tuple(shape)}")
        base = result if result.layout.is_contiguous else ops.cont(result)
        return cls(base, torch.empty(tuple(shape), device="meta"), kind)

    def viewed(self, view: Callable[[torch.Tensor], Any]) -> Any:
        made = view(self.probe)
        if not torch.is_tensor(made):
            return [Computed(self.base, each, self.kind) for each in made]
        if made.untyped_storage() is not self.probe.untyped_storage():  # PyTorch had to copy
            return self.packed().viewed(view)
        return Computed(self.base, made, self.kind)

    def _view(self) -> Tensor | None:
        if self.rank > 4 or self.is_expanded:
            return None
        return by_strides(self.base, self.shape[::-1], self.strides[::-1], int(self.probe.storage_offset()))

    def tensor(self) -> Tensor:
        require(self.rank <= 4, f"ggml has four axes, and the shape {self.shape} cannot be folded here")
        return self._view() or self.packed().tensor()

    @property
    def is_whole(self) -> bool:
        """Whether it has each element of `base` once."""
        return self.count == self.base.layout.count and self.probe.permute(memory_order(self)).is_contiguous()

    def packed(self) -> Value:
        return self if self.probe.is_contiguous() else self._copy

    @cached_property
    def _copy(self) -> Value:
        few = self.reshape(*merged(self.shape, self.strides))
        assert isinstance(few, Computed)
        if self.is_expanded:
            copy = _repeated(self if self.rank <= 4 else few)
        elif view := self._view() or few._view():
            copy = ops.cont(view)
        else:
            copy = _in_steps(few) if few.is_whole else _gathered(few)
        return Computed.of(copy, self.shape, self.kind)

    def stored_as(self, type: str) -> Value:
        if self.base.type == type:
            return self
        if self.base.op.name == "CPY" and self.base.src[0].type == "i32" == type:
            return Computed(self.base.src[0], self.probe, self.kind)
        return Computed(ops.cast(self.base, type), self.probe, self.kind)


def _repeated(value: Value) -> Tensor:
    once = value.unexpanded()
    if value.rank <= 4:
        return ops.repeat(once.tensor(), value.shape[::-1])
    axis = max(axis for axis in range(value.rank) if once.shape[axis] != value.shape[axis])
    inner = math.prod(once.shape[axis + 1 :])
    tiled = ops.repeat(once.reshape(-1, 1, inner).tensor(), [inner, value.shape[axis], once.count // inner])
    further = Computed.of(tiled, (*once.shape[:axis], *value.shape[axis:])).expand(*value.shape)
    return further.reshape(-1).tensor()


def _in_steps(value: Computed) -> Tensor:
    """A permutation of more than four axes. Each copy brings one more axis to its place."""
    order = memory_order(value)
    axis = next(axis for axis in range(value.rank) if order[axis] != axis)
    nearer = [*range(axis + 1), *(each for each in order if each > axis)]
    return value.permute(nearer).packed().permute(inverse(nearer)).reshape(-1).tensor()


def _gathered(value: Computed) -> Tensor:
    """Any layout, by the numbers of its longest rows."""
    offset = int(value.probe.storage_offset())
    row = math.gcd(value.shape[-1], offset, *value.strides[:-1]) if value.strides[-1] == 1 else 1
    places = torch.arange(value.base.layout.count, dtype=torch.int32).as_strided(
        value.shape, value.strides, offset
    )
    table = ops.view_2d(value.base, row, value.base.layout.count // row, 4 * row)
    return ops.get_rows(table, tensor(places[..., ::row].reshape(-1) // row))
