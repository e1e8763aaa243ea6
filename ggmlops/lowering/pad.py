"""Padding and ROLL: each element of the result is one element of the source, or zero."""

from ..codegen.elementwise import remap
from ..codegen.expr import COLUMN, INDEX, Expr, arg, near_edges, where
from ..codegen.map import Map
from ..codegen.strided import views
from ..core.tensor import Tensor
from ..core.types import PLAIN
from ..ops.pad import SHIFTS
from .table import lowers


@lowers("PAD", PLAIN, circular=(False, True))
def pad(node: Tensor) -> list[Map]:
    dst, src = views(node)
    pads = [(node.params[f"lp{axis}"], node.params[f"rp{axis}"]) for axis in range(4)]
    padded = [axis for axis in range(4) if any(pads[axis])]
    index = list(INDEX[:4])
    for axis in padded:
        left, right = pads[axis]
        n = src.sizes[axis]
        index[axis] = _wrap(INDEX[axis], left, right, n) if node.params.circular else INDEX[axis] - arg(left)
    inside = None if node.params.circular else src.contains(index, padded)
    return remap(
        dst, src, index, inside, range(pads[0][0], pads[0][0] + src.sizes[0]) if 0 in padded else None
    )


def _wrap(position: Expr, left: int, right: int, n: int) -> Expr:
    size = arg(n)
    shifted = position - arg(left)
    if max(abs(left), abs(right)) > n:
        wrapped = (position + arg(-left % n)) % size
    else:  # within one period, which needs no division
        wrapped = where(shifted < 0, shifted + size, where(shifted >= size, shifted - size, shifted))
    return near_edges(wrapped, shifted) if position is COLUMN else wrapped


@lowers("PAD_REFLECT_1D", PLAIN)
def pad_reflect(node: Tensor) -> list[Map]:
    dst, src = views(node)
    shifted = INDEX[0] - arg(node.params.p0)
    last = arg(src.sizes[0] - 1)
    mirrored = where(shifted < 0, 0 - shifted, where(shifted > last, 2 * last - shifted, shifted))
    interior = range(node.params.p0, node.params.p0 + src.sizes[0])
    return remap(dst, src, [near_edges(mirrored, shifted), *INDEX[1:4]], interior=interior)


@lowers("ROLL", PLAIN)
def roll(node: Tensor) -> list[Map]:
    dst, src = views(node)
    index = list(INDEX[:4])
    shifts = [node.params[name] % n for name, n in zip(SHIFTS, node.ne, strict=True)]
    for axis in (1, 2, 3):
        back = INDEX[axis] - arg(shifts[axis])
        index[axis] = where(back < 0, back + arg(node.ne[axis]), back)
    # Each row is two runs.
    ahead = shifts[0]
    behind = node.ne[0] - shifts[0]
    runs = [(ahead, 0, behind), (0, behind, ahead)]
    return [
        task for to, start, n in runs if n for task in remap(dst.part(0, to, n), src.part(0, start, n), index)
    ]
