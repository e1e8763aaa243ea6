"""Op descriptors: everything about an op that does not depend on a backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Literal

import numpy as np

from .errors import GraphError, unknown
from .layout import Layout, four, sizes
from .params import Param, Params, flag
from .tensor import Tensor
from .types import FLOATS, Array, in_words, require_written, type_info


@dataclass(frozen=True)
class Draft:
    """A node being built. `type`, `ne` and `nb` are the caller's wishes, for ops that take them."""

    src: tuple[Any, ...]
    params: Params
    type: str | None = None
    ne: tuple[int, ...] | None = None
    nb: tuple[int, ...] = ()

    def wanted_ne(self) -> tuple[int, ...]:
        if self.ne is None:
            raise GraphError("the result's ne is needed")
        return self.ne


@dataclass(frozen=True)
class Result:
    """What inference gives. The rank is the length of `ne`; without `nb` the result is packed."""

    type: str
    ne: Sequence[int]
    nb: Sequence[int] = ()
    derived: Mapping[str, Any] = field(default_factory=dict)  # parameters that follow from the rest

    @classmethod
    def like(cls, tensor: Tensor, type: str | None = None) -> Result:
        return cls(type or tensor.type, tensor.ne[: tensor.rank])


# For each source: its gradient, a function that builds it, 0 if the result does not vary with it, or None.
SourceGradients = Sequence[Tensor | Callable[[], Tensor] | Literal[0] | None]
Gradient = Callable[[Tensor, Tensor], SourceGradients]


@dataclass(frozen=True, eq=False)
class Op:
    """An op, written down once."""

    name: str
    summary: str = field(repr=False)
    sources: tuple[str, ...]  # their names; one that may be absent ends in "?"
    infer: Callable[[Draft], Result] = field(repr=False)
    # (node, *sources as four-axis arrays) -> result. Floats arrive as f64 unless the op is exact.
    # Leaves and views compute nothing and have none.
    reference: Callable[..., Any] | None = field(default=None, repr=False)
    samples: Callable[[], Iterable[Tensor]] = field(default=tuple, repr=False)
    params: tuple[Param, ...] = ()
    types: tuple[str, ...] = FLOATS  # that its sources may have
    tolerance: float = 1e-7  # the largest NMSE against the reference; 0 is exact
    # Valid values for some sources, by position, where uniform noise would not do.
    draw: Callable[[Tensor, np.random.Generator], Mapping[int, Array]] | None = field(
        default=None, repr=False
    )
    # Why ggml's own builder cannot make this node, or None if it can. A node that it builds and then
    # computes wrongly, or aborts on, is not marked: finding those is the audit's job.
    beyond_ggml: Callable[[Tensor], str | None] = field(default=lambda node: None, repr=False)
    # Nodes at the sizes of real models, for `bench`.
    benchmarks: Callable[[], Iterable[Tensor]] = field(default=tuple, repr=False)
    # For `bench`: the share of a source, by position, that a run reads or writes, if not all of it.
    touches: Callable[[Tensor], Mapping[int, float]] = field(default=lambda node: {}, repr=False)
    writes: int | None = None  # the source that the result always overwrites
    # Whether it reads none of that source, or else of the first, and sets all of its result.
    fills: bool = False
    # Further sources that it changes, element by element. Its reference gives the result, and then each.
    updates: tuple[int, ...] = ()
    has_inplace: bool = False  # whether the result may overwrite the first source
    is_view: bool = False  # the result is the first source's memory, from the parameter `offset` on
    group: str | None = None  # ggml's op, UNARY or GLU, if this is a sub-op; word 0 then names it
    # The node's value from its sources in other ops, or None, for a device that refuses it. Never in place.
    rewrite: Callable[[Tensor], Tensor | None] = field(default=lambda node: None, repr=False)
    # For an op whose data holds indices: the words for one that a kernel reports as out of range.
    fault: Callable[[Tensor, int], str] | None = field(default=None, repr=False)
    # Those of the drawn sources that may also be scaled, shifted upward or repeated, as undrawn ones are.
    unbounded: tuple[int, ...] = ()
    # (node, *sources as they are stored) -> for some sources, by position, where the op must not look.
    unread: Callable[..., Mapping[int, Array]] | None = field(default=None, repr=False)
    # The sources, by position, that a kernel may round, and how far: "f32", "f16", "bf16" or "q8".
    rounds: Callable[[Tensor], Mapping[int, str]] = field(default=lambda node: {}, repr=False)
    # Called as the reference is: the size of the terms in each element of the result, if they cancel by the
    # formula itself. The tolerance then holds for that size, where it is the larger.
    terms: Callable[..., Array] | None = field(default=None, repr=False)
    # (node, the f32 gradient of its result) -> those of its sources, in other ops.
    gradient: Gradient | None = field(default=None, repr=False)

    def __call__(
        self,
        *src: Tensor | None,
        type: str | None = None,
        ne: Sequence[int] | None = None,
        nb: Sequence[int] = (),
        in_place: bool = False,
        **params: Any,
    ) -> Tensor:
        """Build a node, or raise a GraphError that names this op and its sources."""
        try:
            self._check_sources(src)
            wanted = None if ne is None else sizes(ne)
            type = None if type is None else type_info(type).name
            draft = Draft(src, Params(self.params, params), type, wanted, tuple(nb))
            return self._build(draft, flag(in_place, "inplace"))
        except GraphError as error:
            raise GraphError(f"{self.name}: {error}", *self._sources_in_words(src)) from None

    def _sources_in_words(self, src: Sequence[Any]) -> list[str]:
        given = zip(self.sources, src, strict=False)
        words = [f"{name.rstrip('?')} = {each!r}" for name, each in given if isinstance(each, Tensor)]
        return [f"({', '.join(words)})"] if words else []

    def _check_sources(self, src: Sequence[Any]) -> None:
        if len(src) > len(self.sources):
            raise GraphError(f"takes the sources {', '.join(self.sources)}, got {len(src)}")
        for index, name in enumerate(self.sources):
            source = src[index] if index < len(src) else None
            if not isinstance(source, Tensor) and not (source is None and name.endswith("?")):
                got = "nothing" if source is None else f"a {type(source).__name__}"
                raise GraphError(f"{name.rstrip('?')} must be a Tensor, got {got}; see gg.tensor")
            if source is not None and not self.is_view:
                if index == self.writes and source.type not in self.types:
                    require_written(source.type)  # the more telling cause
                require_type(name.rstrip("?"), source.type, self.types)

    def _build(self, draft: Draft, in_place: bool) -> Tensor:
        result = self.infer(draft)
        src = draft.src
        layout = Layout.of(result.type, result.ne or [1], result.nb)
        rank = len(result.ne)
        params = Params(self.params, {**draft.params, **result.derived}) if result.derived else draft.params
        while src and src[-1] is None:
            src = src[:-1]
        if self.is_view:
            offset = src[0].view_offs + params.get("offset", 0)
            return Tensor(self, params, src, layout, rank, src[0].root, offset)
        in_place = in_place or params.get("inplace", False)  # a few of ggml's ops record it
        if in_place and not self.has_inplace:
            raise GraphError("has no in-place form")
        written = 0 if in_place else self.writes
        if written is None or written >= len(src):
            return Tensor(self, params, src, layout, rank)
        target = src[written]
        name = self.sources[written].rstrip("?")
        if (layout.type, layout.ne) != (target.type, target.ne):
            raise GraphError(f"the result {layout} cannot overwrite {name}, which is {target.layout}")
        self._check_targets({name: target, **{self.sources[index]: src[index] for index in self.updates}})
        return Tensor(self, params, src, target.layout, rank, target.root, target.view_offs)

    @staticmethod
    def _check_targets(targets: Mapping[str, Tensor]) -> None:
        for name, target in targets.items():
            if target.layout.may_overlap_itself:
                raise GraphError(f"cannot write {name}, whose elements overlap: {target.layout}")
        for first, second in combinations(targets, 2):
            if targets[first].overlaps(targets[second]):
                raise GraphError(f"cannot write both {first} and {second}, which share memory")


class UnknownOpError(GraphError, KeyError):
    """No op has this name."""

    __str__ = GraphError.__str__  # KeyError would quote the message


class Registry(Mapping[str, Op]):
    """The op descriptors by ggml's name, in either case."""

    def __init__(self) -> None:
        self._ops: dict[str, Op] = {}

    def add(self, op: Op) -> Op:
        if op.name in self._ops:
            raise GraphError(f"an op named {op.name} is already registered")
        self._ops[op.name] = op
        return op

    def __getitem__(self, name: str) -> Op:
        if (op := self._ops.get(str(name).upper())) is None:
            raise UnknownOpError(unknown("op", name, self._ops))
        return op

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._ops))

    def __len__(self) -> int:
        return len(self._ops)


registry = Registry()

# For `terms`: the share that counts of a term that need only be rounded, and is no long sum. The usual
# tolerance of this share is about ten steps of f32.
ROUNDED_ONCE = 2**-8


def rebuilt(node: Tensor, replaced: Mapping[Tensor, Tensor] | None = None, /, **changes: Any) -> Tensor:
    """The node with some other sources or options."""
    options = {"type": node.type, "ne": node.ne, "in_place": node.in_place and node.op.has_inplace}
    sources = (each and (replaced or {}).get(each, each) for each in node.src)
    return node.op(*sources, **{**options, **node.params, **changes})


def require(condition: object, message: str) -> None:
    if not condition:
        raise GraphError(message)


def unless_packed(node: Tensor, rows_only: bool = False) -> str | None:
    """For `beyond_ggml`, where ggml's builder asserts that the sources, or their rows, are contiguous."""
    for source in node.parents:
        layout = source.layout
        if not ((layout.blocks[0] == 1 or layout.strides[0] == 1) if rows_only else layout.is_contiguous):
            return (
                f"ggml's {node.op.name} needs contiguous {'rows' if rows_only else 'sources'}, not {layout}"
            )
    return None


def require_ne(name: str, tensor: Tensor, *choices: Sequence[int]) -> None:
    wanted = " or ".join(str(list(ne)) for ne in choices)
    require(tensor.ne in map(four, choices), f"{name} must have ne {wanted}, got {tensor.layout}")


def require_type(name: str, type: str, allowed: Sequence[str]) -> None:
    require(type in allowed, f"{name} must be of type {in_words(allowed)}, got {type}")


def unless_packed_f32(*tensors: Tensor) -> str | None:
    """For `beyond_ggml`."""
    unfit = [each for each in tensors if each.type != "f32" or not each.layout.is_contiguous]
    return f"ggml takes contiguous f32 here, not {unfit[0].layout}" if unfit else None
