"""Attention windows and relative positions."""

from ..codegen.elementwise import elementwise, remap
from ..codegen.expr import INDEX, arg, real, to_float, to_int
from ..codegen.map import Map
from ..codegen.strided import Strided, views
from ..core.integers import ceil_div
from ..core.tensor import Tensor
from ..core.types import FLOATS
from .table import lowers


@lowers("ADD_REL_POS", FLOATS, inplace=(False, True))
def add_rel_pos(node: Tensor) -> list[Map]:
    dst, a, pw, ph = views(node)
    kw, qw, qh, batch = pw.sizes
    kh = ph.sizes[0]

    def by_key(scores: Strided) -> Strided:
        key, query, image, _ = scores.strides
        return scores.with_axes([(kw, key), (kh, key * kw), (qw, query), (qh, query * qw), (batch, image)])

    across = pw.with_axes([pw.axes[0], (kh, 0), *pw.axes[1:]])
    down = ph.with_axes([(kw, 0), *ph.axes])
    return [elementwise(by_key(dst), [by_key(a), across, down], lambda score, w, h: score + h + w)]


@lowers("WIN_PART", FLOATS)
def win_part(node: Tensor) -> list[Map]:
    dst, src = views(node)
    nx, ny, w = node.params.values()
    channel, u, v, px, py, image = INDEX[:6]
    step = dst.strides[3]
    by_window = dst.with_axes([*dst.axes[:3], (nx, step), (ny, step * nx), (src.sizes[3], step * nx * ny)])
    x, y = px * arg(w) + u, py * arg(w) + v
    return remap(by_window, src, [channel, x, y, image], (x < arg(src.sizes[1])) & (y < arg(src.sizes[2])))


@lowers("WIN_UNPART", FLOATS)
def win_unpart(node: Tensor) -> list[Map]:
    dst, src = views(node)
    channel, x, y, image = INDEX[:4]
    w = arg(node.params.w)
    nx, ny = (arg(ceil_div(n, node.params.w)) for n in dst.sizes[1:3])
    px, py = x // w, y // w
    return remap(dst, src, [channel, x - px * w, y - py * w, (image * ny + py) * nx + px])


@lowers("GET_REL_POS", FLOATS)
def get_rel_pos(node: Tensor) -> list[Map]:
    dst, src = views(node)
    channel, k, q = INDEX[:3]
    _, kh, qh, _ = dst.sizes
    if qh == kh:
        return remap(dst.with_axes(dst.axes[:3]), src, [channel, q + arg(kh - 1) - k])
    sq, sk = max(kh / qh, 1), max(qh / kh, 1)
    row = to_int(to_float(q) * real(sq) - to_float(k) * real(sk) + real((kh - 1) * sk))
    # Beyond 2**24 rows f32 could round past the table's end.
    return remap(dst.with_axes(dst.axes[:3]), src, [channel, row], row < arg(src.sizes[1]))
