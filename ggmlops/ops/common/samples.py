"""Sources for ops' samples, one of each kind that breaks kernels."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...core.layout import Layout, four
from ...core.tensor import Tensor
from ...core.types import TYPES, Array
from ..leaves import new_tensor, tensor
from ..view import permute, strided

Maker = Callable[[str, Sequence[int]], Tensor]  # new_tensor, windowed or permuted

ORDINARY = (10, 5, 4, 3)
SHAPES = (
    *((n, 3, 2, 1) for n in (1, 33, 132, 260)),  # rows off every vector width
    (2049, 2, 1, 1),  # a row wider than a work group
    *((65536, 2, 1, 1), (2, 65536, 1, 1), (2, 1, 65536, 1), (2, 1, 1, 65536)),  # past launch limits
    *((0, 3, 2, 1), (4, 3, 0, 2)),  # nothing to do
)
BEYOND_32_BITS = (32768, 16385)  # as f32, its last bytes lie past 2**31


def windowed(type: str, ne: Sequence[int]) -> Tensor:
    """A view into a larger tensor: gaps on every axis, and an odd offset."""
    margins = (3 * TYPES[type].block, 2, 3, 2)
    larger = Layout.of(type, [n + margin for n, margin in zip(four(ne), margins, strict=True)])
    return strided(Layout.of(type, ne, larger.nb), offset=TYPES[type].size)


def permuted(type: str, ne: Sequence[int], axes: Sequence[int] = (1, 0, 2, 3)) -> Tensor:
    """A tensor whose fastest axis in memory is `axes[0]`, then `axes[1]`, and so on."""
    return permute(new_tensor(type, [four(ne)[axis] for axis in axes]), *axes)


def layouts(type: str, ne: Sequence[int] = ORDINARY) -> Iterator[Tensor]:
    """One shape as a packed tensor, a view, a transpose and a permutation."""
    yield new_tensor(type, ne)
    yield windowed(type, ne)
    yield permuted(type, ne)
    yield permuted(type, ne, (2, 0, 3, 1))


def sources(types: Sequence[str], ne: Sequence[int] = ORDINARY) -> Iterator[Tensor]:
    """Every layout and awkward shape in the first type, and a packed tensor and a view in the others."""
    yield from layouts(types[0], ne)
    yield from (new_tensor(types[0], shape) for shape in SHAPES)
    for type in types[1:]:
        yield new_tensor(type, ne)
        yield windowed(type, ne)


def few_sources() -> Iterator[Tensor]:
    """Each kind of source once, in few layouts, for the members of a large family: a layout is a compile."""
    yield from (new_tensor("f32", shape) for shape in (ORDINARY, *SHAPES))
    yield windowed("f16", ORDINARY)
    yield permuted("bf16", ORDINARY)


def extremes(type: str = "f32") -> Tensor:
    """Values on which rounding and comparisons go wrong."""
    halves = [-2.5, -1.5, -0.5, -0.0, 0.0, 0.5, 1.5, 2.5]
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 6e-8, 2**-25, 65504, 65520]
    huge = [2147483520, 2**31, -(2**31), 3e9, -3e9, 3.4e38, np.inf, -np.inf, np.nan]
    return tensor(np.array(halves + ties + huge), type)


def huge() -> Tensor:
    """Rows in which the sum of the squares overflows f32, or each square does, beside an ordinary one."""
    return tensor(np.sin(np.arange(520)) * np.array([3e18, 1, 1e30]).reshape(3, 1, 1))


def unlisted(count: int, indices: Array) -> Array:
    """For `unread`: which of so many rows the last axis of `indices` does not name. -1 names none."""
    is_unlisted = np.ones((*indices.shape[:-1], count + 1), bool)
    np.put_along_axis(is_unlisted, indices.clip(-1, count), False, axis=-1)
    return is_unlisted[..., :count]


def spread(tensor: Tensor, random: np.random.Generator) -> Array:
    """Values of many sizes, which reach the bends and the tails of every activation."""
    shape = tensor.ne[::-1]
    return np.asarray(random.standard_normal(shape, np.float32) * random.random(shape, np.float32) * 4)
