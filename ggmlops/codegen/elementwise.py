"""The elementwise family: a formula over tensors that line up through their strides alone."""

from collections.abc import Callable, Sequence

from ..core.tensor import Tensor
from ..lowering.unary import GLU, GLU_OPS, UNARY
from .expr import INDEX, Value, fma, real
from .functions import clamp
from .quantised import decode, encode
from .strided import Map, Strided, lowers, views

# Each takes the node, then a value from each source.
FORMULAS: dict[str, Callable[..., Value]] = {
    "ADD": lambda node, a, b: a + b,
    "SUB": lambda node, a, b: a - b,
    "MUL": lambda node, a, b: a * b,
    "DIV": lambda node, a, b: a / b,
    "SCALE": lambda node, a: fma(a, real(node.params.s), real(node.params.b)),
    "CLAMP": lambda node, a: clamp(a, real(node.params.min), real(node.params.max)),
    **UNARY,
}


def simplify(tensors: Sequence[Strided]) -> list[Strided]:
    """The same elements with the fewest axes, in the memory order of the first tensor.

    If another tensor is packed along a different axis, that axis comes second, so that a backend can
    work in tiles that suit both.
    """
    assert all(tensor.block == 1 for tensor in tensors), "blocks need `copy`, or the tasks of `quantised`"
    sizes = tensors[0].sizes
    axes: list[tuple[int, list[int]]] = []
    for axis in sorted(range(len(sizes)), key=lambda axis: tensors[0].strides[axis]):
        n, steps = sizes[axis], [tensor.strides[axis] for tensor in tensors]
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1]]:
            axes[-1] = (axes[-1][0] * n, axes[-1][1])
        elif n != 1:
            axes.append((n, steps))
    axes = axes or [(1, [1] * len(tensors))]
    for which, step in enumerate(axes[0][1]):
        packed = [axis for axis, (_, steps) in enumerate(axes) if steps[which] == 1]
        if step > 1 and packed:
            axes.insert(1, axes.pop(packed[0]))
            break
    return [
        tensor.with_axes([(n, steps[which]) for n, steps in axes]) for which, tensor in enumerate(tensors)
    ]


def elementwise(dst: Strided, sources: Sequence[Strided], formula: Callable[..., Value]) -> Map:
    """`dst = formula(*sources)`, for tensors of equal sizes."""
    dst, *sources = simplify([dst, *sources])
    return Map(dst.sizes, dst.store(INDEX, formula(*(source.load(INDEX) for source in sources))))


def zeros(dst: Strided) -> Map:
    return elementwise(dst.bits, [], lambda: 0)


def in_tiles(tensor: Strided, tile: Sequence[int], whole: Sequence[int]) -> Strided:
    """Each axis split in two: the place within a tile, then the tile. A tensor of one tile repeats."""
    axes = []
    for (n, step), within, total in zip(tensor.axes, tile, whole, strict=True):
        axes += [(within, step), (total // within, step * within if n == total else 0)]
    return tensor.with_axes(axes)


@lowers(" ".join(FORMULAS))
def formula(node: Tensor) -> list[Map]:
    def task(*tensors: Strided) -> Map:
        dst, *sources = (in_tiles(tensor, node.src[-1].ne, node.ne) for tensor in tensors)
        return elementwise(dst, sources, lambda *values: FORMULAS[node.op.name](node, *values))

    dst, first, *others = views(node)
    values = Strided.scratch("f32", dst.sizes)  # a block's new scale depends on all of its results
    before, first = ([decode(values, first)], values) if first.block > 1 else ([], first)
    if dst.block == 1:
        return [*before, task(dst, first, *others)]
    return [*before, task(values, first, *others), encode(dst, values)]


@lowers(GLU_OPS)
def gated(node: Tensor) -> list[Map]:
    dst, *sources = views(node)
    if len(sources) == 1:
        halves = [sources[0].part(0, start, node.ne[0]) for start in (0, node.ne[0])]
        sources = halves[::-1] if node.params.swapped else halves
    return [elementwise(dst, sources, lambda gate, value: GLU[node.op.name](node, gate, value))]


def copy(dst: Strided, src: Strided) -> Map:
    """Moves, converts, decodes or quantises, between tensors of equal sizes."""
    if dst.operand.type == src.operand.type:
        dst, src = dst.bits, src.bits
    if dst.block > 1:
        return encode(dst, src)
    if src.block > 1:
        return decode(dst, src)
    return elementwise(dst, [src], lambda value: value)


@lowers("REPEAT")
def repeat(node: Tensor) -> list[Map]:
    return [copy(*(in_tiles(tensor, node.src[0].ne, node.ne) for tensor in views(node)))]


@lowers("CONCAT")
def concat(node: Tensor) -> list[Map]:
    (dst, a, b), axis = views(node), node.params.dim
    parts = ((a, 0), (b, a.sizes[axis]))
    return [copy(dst.part(axis, start, src.sizes[axis]), src) for src, start in parts if src.sizes[axis]]


@lowers("CPY CONT DUP")
def copy_in_order(node: Tensor) -> list[Map]:
    dst, src, *_ = views(node)
    if dst.operand.type == src.operand.type:
        dst, src = dst.bits, src.bits
    if dst.block > 1 or src.block > 1:
        if dst.sizes == src.sizes and 1 in (dst.block, src.block):
            return [copy(dst, src)]
        values = [Strided.scratch("f32", tensor.sizes) for tensor in (src, dst)]
        return [copy(values[0], src), copy(dst, values[1])]
    if shared := _common_axes(dst, src):
        return [copy(*shared)]
    # No set of axes describes both, as with rows of 6 into rows of 10: go through a packed copy.
    packed = [Strided.scratch(dst.operand.type, tensor.sizes) for tensor in (src, dst)]
    return [copy(packed[0], src), copy(dst, packed[1])]


def _common_axes(first: Strided, second: Strided) -> tuple[Strided, Strided] | None:
    """Both with the same sizes, each keeping its logical order."""
    remaining = _runs(first), _runs(second)
    shared: tuple[list[tuple[int, int]], ...] = ([], [])
    while remaining[0]:
        size = min(runs[0][0] for runs in remaining)
        for runs, axes in zip(remaining, shared, strict=True):
            n, step = runs.pop(0)
            if n % size:
                return None
            axes.append((size, step))
            if n > size:
                runs.insert(0, (n // size, step * size))
    return first.with_axes(shared[0]), second.with_axes(shared[1])


def _runs(tensor: Strided) -> list[tuple[int, int]]:
    """The axes, with neighbours joined where one stride describes both."""
    runs: list[tuple[int, int]] = []
    for n, step in tensor.axes:
        if runs and step == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * n, runs[-1][1])
        elif n != 1:
            runs.append((n, step))
    return runs


@lowers("ADD_REL_POS")
def add_rel_pos(node: Tensor) -> list[Map]:
    dst, a, pw, ph = views(node)
    (kw, qw, qh, batch), kh = pw.sizes, ph.sizes[0]

    def by_key(scores: Strided) -> Strided:
        key, query, image, _ = scores.strides
        return scores.with_axes([(kw, key), (kh, key * kw), (qw, query), (qh, query * qw), (batch, image)])

    across = pw.with_axes([pw.axes[0], (kh, 0), *pw.axes[1:]])
    down = ph.with_axes([(kw, 0), *ph.axes])
    return [elementwise(by_key(dst), [by_key(a), across, down], lambda score, w, h: score + h + w)]
