"""The index remap family: each element of the result is one element of the source, or zero."""

from collections.abc import Sequence

from ..codegen.expr import COLUMN, INDEX, Expr, arg, near_edges, real, to_float, to_int, where
from ..codegen.strided import Map, Strided, lowers, views
from ..core.tensor import Tensor


def remap(
    dst: Strided, src: Strided, index: Sequence[Expr], when: Expr | None = None, interior: range | None = None
) -> list[Map]:
    """`dst[INDEX] = src[index]` where `when` holds, and 0 elsewhere."""
    if index[0] is COLUMN and (wide_dst := dst.words) and (wide_src := src.words):
        dst, src = wide_dst, wide_src
    return [Map(dst.sizes, dst.bits.store(INDEX, src.bits.load(index, when)), interior=interior)]


@lowers("PAD")
def pad(node: Tensor) -> list[Map]:
    dst, src = views(node)
    pads = [(node.params[f"lp{axis}"], node.params[f"rp{axis}"]) for axis in range(4)]
    padded = [axis for axis in range(4) if any(pads[axis])]
    index = list(INDEX[:4])
    for axis in padded:
        (left, right), n = pads[axis], src.sizes[axis]
        index[axis] = _wrap(INDEX[axis], left, right, n) if node.params.circular else INDEX[axis] - arg(left)
    inside = None if node.params.circular else src.contains(index, padded)
    return remap(
        dst, src, index, inside, range(pads[0][0], pads[0][0] + src.sizes[0]) if 0 in padded else None
    )


def _wrap(position: Expr, left: int, right: int, n: int) -> Expr:
    size, shifted = arg(n), position - arg(left)
    if max(abs(left), abs(right)) > n:
        wrapped = (position + arg(-left % n)) % size
    else:  # within one period, which needs no division
        wrapped = where(shifted < 0, shifted + size, where(shifted >= size, shifted - size, shifted))
    return near_edges(wrapped, shifted) if position is COLUMN else wrapped


@lowers("PAD_REFLECT_1D")
def pad_reflect(node: Tensor) -> list[Map]:
    dst, src = views(node)
    shifted, last = INDEX[0] - arg(node.params.p0), arg(src.sizes[0] - 1)
    mirrored = where(shifted < 0, 0 - shifted, where(shifted > last, 2 * last - shifted, shifted))
    interior = range(node.params.p0, node.params.p0 + src.sizes[0])
    return remap(dst, src, [near_edges(mirrored, shifted), *INDEX[1:4]], interior=interior)


@lowers("WIN_PART")
def win_part(node: Tensor) -> list[Map]:
    (dst, src), (nx, ny, w) = views(node), node.params.values()
    channel, u, v, px, py, image = INDEX[:6]
    step = dst.strides[3]
    by_window = dst.with_axes([*dst.axes[:3], (nx, step), (ny, step * nx), (src.sizes[3], step * nx * ny)])
    x, y = px * arg(w) + u, py * arg(w) + v
    return remap(by_window, src, [channel, x, y, image], (x < arg(src.sizes[1])) & (y < arg(src.sizes[2])))


@lowers("WIN_UNPART")
def win_unpart(node: Tensor) -> list[Map]:
    dst, src = views(node)
    channel, x, y, image = INDEX[:4]
    w, (nx, ny) = arg(node.params.w), (arg(-(-n // node.params.w)) for n in dst.sizes[1:3])
    px, py = x // w, y // w
    return remap(dst, src, [channel, x - px * w, y - py * w, (image * ny + py) * nx + px])


@lowers("GET_REL_POS")
def get_rel_pos(node: Tensor) -> list[Map]:
    dst, src = views(node)
    (channel, k, q), (_, kh, qh, _) = INDEX[:3], dst.sizes
    if qh == kh:
        return remap(dst.with_axes(dst.axes[:3]), src, [channel, q + arg(kh - 1) - k])
    sq, sk = max(kh / qh, 1), max(qh / kh, 1)
    row = to_int(to_float(q) * real(sq) - to_float(k) * real(sk) + real((kh - 1) * sk))
    # Beyond 2**24 rows f32 could round past the table's end.
    return remap(dst.with_axes(dst.axes[:3]), src, [channel, row], row < arg(src.sizes[1]))
