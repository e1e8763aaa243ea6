"""The node of a graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..quants import decode
from .arrays import checked_bytes
from .errors import GraphError
from .layout import Four, Layout
from .params import Params
from .types import INTEGERS, Array

if TYPE_CHECKING:
    from ..runtime.store import Store
    from .descriptors import Op


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An immutable node: an input, a tensor with data, or an op on other nodes. Builders make these."""

    op: Op
    params: Params
    _sources: tuple[Tensor | None, ...]
    layout: Layout
    rank: int
    view_src: Tensor | None = None  # the tensor whose memory this one shares
    view_offs: int = 0
    store: Store | None = None
    name: str | None = None

    __array_ufunc__ = None  # so that NumPy leaves `np.float32(2) * tensor` to us

    @property
    def type(self) -> str:
        return self.layout.type

    @property
    def ne(self) -> Four:
        """Elements on each axis, fastest first."""
        return self.layout.ne

    @property
    def nb(self) -> Four:
        """Bytes from one element to the next on each axis."""
        return self.layout.nb

    @property
    def shape(self) -> tuple[int, ...]:
        """NumPy's shape: `ne` up to the rank, reversed."""
        return self.ne[: self.rank][::-1]

    @property
    def src(self) -> tuple[Any, ...]:
        """The sources in ggml's order, with None for an absent one. A cast is its own destination."""
        if self.op.writes == len(self._sources):
            return (*self._sources, self)
        return self._sources

    @property
    def parents(self) -> list[Tensor]:
        """The nodes that must run before this one."""
        return list(filter(None, self._sources))

    @property
    def op_params(self) -> tuple[int, ...]:
        return self.params._words

    @property
    def root(self) -> Tensor:
        """The tensor that owns this one's memory."""
        return self.view_src or self

    @property
    def is_input(self) -> bool:
        return not self._sources and self.op.reference is None and self.store is None

    @property
    def computes(self) -> bool:
        """False for a leaf and for a view: they need no kernel."""
        return self.op.reference is not None

    @property
    def in_place(self) -> bool:
        return self.view_src is not None and self.computes

    @property
    def can_fault(self) -> bool:
        """Whether a source holds indices, of which a kernel may report one as out of range."""
        return self.op.fault is not None and any(source.type in INTEGERS for source in self.parents)

    @property
    def updated(self) -> list[Tensor]:
        """The sources that the node writes besides its result."""
        return [self.src[index] for index in self.op.updates]

    def overlaps(self, other: Tensor) -> bool:
        """Whether the two reach over some of the same bytes, gaps included."""
        ends = (each.view_offs + each.layout.nbytes for each in (self, other))
        return self.root is other.root and max(self.view_offs, other.view_offs) < min(ends)

    def numpy(self) -> Array:
        """The current value of a tensor with data, or of a view of one, as a new array.

        A quantised type is decoded to f32.
        """
        return decode(self._items("numpy"), self.type).reshape(self.shape)

    def tobytes(self) -> bytes:
        """The current value as ggml stores it, packed: quantised blocks are not decoded."""
        return self._items("tobytes").tobytes()

    def _items(self, what: str) -> Array:
        store = self.root.store
        if store is None or self.computes:
            raise GraphError(f"{what}: {self!r} has no data; evaluate it with gg.compute")
        return store.copy_out(lambda data: self.layout.array(data, self.view_offs).copy())

    def assign(self, array: Any) -> None:
        """Replace the value of a tensor with data, for every plan that uses it. `bytes` go in as they are."""
        if self.store is None:
            raise GraphError(f"assign: {self!r} has no data of its own; make it with gg.tensor")
        self.store.assign(checked_bytes(array, self.type, self.shape, f"assign to {self!r}"))

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return f"<{self.op.name if self.op.name != 'NONE' else 'tensor'}{name} {self.layout}>"

    def __add__(self, other: Tensor | float) -> Tensor:
        return OPERATORS["+"](self, other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return OPERATORS["-"](self, other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return OPERATORS["*"](self, other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return OPERATORS["/"](self, other)

    def __rsub__(self, other: float) -> Tensor:
        return OPERATORS["-"](other, self)

    def __rtruediv__(self, other: float) -> Tensor:
        return OPERATORS["/"](other, self)

    def __neg__(self) -> Tensor:
        return OPERATORS["*"](self, -1)

    __radd__ = __add__
    __rmul__ = __mul__


# What each operator builds. The binary ops, which are built on this module, fill it in.
OPERATORS: dict[str, Callable[[Tensor | float, Tensor | float], Tensor]] = {}
