"""The values that models have, made from a node's uniform draw."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.integers import ceil_div
from ..core.tensor import Tensor
from ..core.types import FLOATS, INTEGERS, QUANTISED, WRITTEN, Array
from ..quants import decode, encode
from ..quants.formats import FORMATS

POISON = 0xFF  # NaN in every float type and in the scale of a block, so reading it spoils the result
_F16_MAX = 65504.0


class Source(NamedTuple):
    """What a change of values knows of the source that it changes."""

    random: np.random.Generator
    is_narrow: bool  # its values, or the scales that they get, must fit f16
    outliers: Array  # the columns that hold them, alike in all sources of one width
    is_weights: bool  # it multiplies a source of its width that a kernel may round

    @property
    def reach(self) -> float:
        return 1e3 if self.is_narrow else 1e8


def _outliers(values: Array, source: Source) -> Array:
    """In a few columns of most rows, as a model's are."""
    columns = values[..., source.outliers]
    sizes = 10 ** source.random.uniform(3, 5, columns.shape)
    sizes.flat[0] = 1e5
    has_them = source.random.random((*columns.shape[:3], 1)) < 0.75
    has_them.flat[0] = True
    values[..., source.outliers] = np.where(has_them, np.copysign(sizes, columns), columns)
    return values


def _idle_outliers(values: Array, source: Source) -> Array:
    """The weights are 0 where the activations stand out, so the small values beside an outlier decide."""
    if not source.is_weights:
        return _outliers(values, source)
    values[..., source.outliers] = 0
    return values


def _small(values: Array, source: Source) -> Array:
    return values / source.reach


def _scaled_rows(values: Array, source: Source) -> Array:
    powers = source.random.integers(-1, 2, (*values.shape[:3], 1))
    powers.flat[:2] = (1, -1)
    return np.asarray(values * source.reach**powers)


def _large_mean(values: Array, source: Source) -> Array:
    return values + (30 if source.is_narrow else 1000)


def _runs(values: Array, source: Source) -> Array:
    """One run over most of the tensor, in which rounding errors add up, and then runs of 100."""
    starts = np.arange(values.size) // 100 * 100
    starts[: values.size * 3 // 4] = 0
    return values.reshape(-1)[starts].reshape(values.shape)


def _some_nan(values: Array, source: Source) -> Array:
    values.flat[source.random.integers(values.size, size=3)] = np.nan
    return values


class Kind(NamedTuple):
    """A kind of values."""

    name: str
    changes: Sequence[Callable[[Array, Source], Array]] = ()
    poisons: bool = False  # whether NaN lies where the op must not look


UNIFORM = Kind("")
KINDS = (
    Kind("outliers", [_outliers]),
    Kind("all rows scaled by 1e-8", [_small]),
    Kind("rows scaled by 1e8 and 1e-8", [_scaled_rows]),
    Kind("a large mean", [_large_mean]),
    Kind("constant runs", [_runs]),
)
IDLE_OUTLIERS = Kind("outliers whose weights are 0", [_idle_outliers])
UNREAD = Kind("NaN where the op must not look", poisons=True)
SOME_NAN = Kind("NaN among the values", [_some_nan])
MIXED = Kind("several kinds of values at once", [_runs, _outliers, _scaled_rows], poisons=True)


def kinds_for(node: Tensor, is_costly: bool = False) -> Iterator[Kind]:
    """The kinds, beyond the uniform one, that change something in this node's sources."""
    free = free_sources(node)
    has_unread = bool(node.op.unread or node.op.fills) and not all(each.root.store for each in node.parents)
    if free and set(node.op.rounds(node).values()) - {"f32"}:
        yield IDLE_OUTLIERS
    if is_costly:
        yield from [MIXED] if free or has_unread else []
        return
    yield from KINDS if free else ()
    if has_unread:
        yield UNREAD
    if free and len(node.parents) == 1 and node.parents[0].type in FLOATS and node.type not in QUANTISED:
        yield SOME_NAN  # with more sources it would depend on the order of terms where NaN spreads


def free_sources(node: Tensor) -> list[int]:
    """The sources that may hold any values: those with no data and no domain of their own."""
    if not node.layout.count:
        return []
    op = node.op
    bounded = set(op.draw(node, np.random.default_rng(0)) if op.draw else ()) - set(op.unbounded)
    return [
        index
        for index, source in enumerate(node.src)
        if source and source is not node and source.layout.count and source.type not in INTEGERS
        if not source.root.store and not any(source.overlaps(node.src[other]) for other in bounded)
        if not (op.fills and index == (op.writes or 0))
    ]


def change(node: Tensor, sources: Sequence[Array | None], kind: Kind, random: np.random.Generator) -> None:
    """Turn the uniform values in `sources` into those of a kind."""
    changed = dict(_changed(node, sources, kind, random)) if kind.changes else {}
    for index, stored in enumerate(sources):
        if stored is not None and index in changed:  # only now, since sources may share memory
            stored[...] = changed[index]
    for index, where in _unread(node, sources).items() if kind.poisons and node.layout.count else ():
        source = node.src[index]
        stored = sources[index]
        if (
            stored is not None
            and source is not node
            and source.type not in INTEGERS
            and not source.root.store
        ):
            np.copyto(stored, np.full(stored.itemsize, POISON, np.uint8).view(stored.dtype), where=where)


def _unread(node: Tensor, sources: Sequence[Array | None]) -> Mapping[int, Array]:
    if node.op.fills:
        return {node.op.writes or 0: np.array(True)}
    return node.op.unread(node, *sources) if node.op.unread else {}


def _changed(
    node: Tensor, sources: Sequence[Array | None], kind: Kind, random: np.random.Generator
) -> Iterator[tuple[int, Array]]:
    rounded = node.op.rounds(node)
    widths = sorted({source.ne[0] for source in node.parents} - {0})
    columns = {width: random.integers(width, size=ceil_div(width, 100)) for width in widths}
    for index in free_sources(node):
        tensor = node.src[index]
        stored = sources[index]
        assert stored is not None
        is_narrow = tensor.type not in ("f32", "bf16") or node.type in QUANTISED
        is_weights = index not in rounded and any(node.src[each].ne[0] == tensor.ne[0] for each in rounded)
        source = Source(random, is_narrow, columns[tensor.ne[0]], is_weights)
        if tensor.type in FLOATS + WRITTEN:
            values = decode(stored, tensor.type).astype(np.float32)
            for step in kind.changes:
                values = step(values, source)
            largest = 448 if "f8_e4m3" in (tensor.type, node.type) else _F16_MAX if is_narrow else np.inf
            yield index, encode(values.clip(-largest, largest).astype(np.float32), tensor.type)
        else:
            yield index, _changed_blocks(stored.copy(), tensor.type, kind, source)


def _changed_blocks(stored: Array, type: str, kind: Kind, source: Source) -> Array:
    """A type that cannot be encoded has its blocks repeated and their scales changed."""
    for step in kind.changes:
        if step is _runs:
            stored = _runs(stored, source)
        elif step in (_small, _scaled_rows):
            blocks = stored.view(FORMATS[type])
            factors = step(np.ones(stored.shape), source)
            for name in {"d", "m"} & set(blocks.dtype.names or ()):
                blocks[name] = blocks[name] * factors
            if type == "mxfp4":
                blocks["exponent"] = blocks["exponent"] + np.log2(factors).round()
    return stored
