"""torch's own way to do a node, for `ggmlops bench` to time beside ours."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ggmlops.core.integers import ceil_div
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import FLOATS, TYPES
from ggmlops.ops.window import rel_pos_rows

from .compiler import DTYPES
from .graphs import capture, time_on_gpu


def _pad(node: Tensor, out: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    pads = list(node.params.values())[:8]
    while len(pads) > 4 and pads[-2:] == [0, 0]:
        del pads[-2:]
    return F.pad(a, pads, mode="circular" if node.params.circular else "constant")


def _repeat_back(node: Tensor, out: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    split = [size for n, m in zip(a.shape, out.shape, strict=True) for size in (n // m, m)]
    return torch.sum(a.reshape(split), (0, 2, 4, 6), out=out)


def _win_part(node: Tensor, out: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    nx, ny, w = node.params.values()
    batch, height, width, channels = a.shape
    padded = F.pad(a, (0, 0, 0, nx * w - width, 0, ny * w - height))
    return padded.view(batch, ny, w, nx, w, channels).transpose(2, 3).contiguous()


def _win_unpart(node: Tensor, out: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    w = node.params.w
    batch, height, width, channels = out.shape
    nx, ny = ceil_div(width, w), ceil_div(height, w)
    whole = a.view(batch, ny, nx, w, w, channels).transpose(2, 3).reshape(batch, ny * w, nx * w, channels)
    return out.copy_(whole[:, :height, :width])


def _add_rel_pos(node: Tensor, out: torch.Tensor, a: torch.Tensor, pw: torch.Tensor, ph: torch.Tensor) -> Any:
    return a.view(*ph.shape, pw.shape[-1]) + ph[..., None] + pw[..., None, :]


def _depthwise(node: Tensor, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    s0, s1, p0, p1, d0, d1 = node.params.values()
    return F.conv2d(b, a, None, (s1, s0), (p1, p0), (d1, d0), groups=b.shape[1])


def _copy(node: Tensor, out: torch.Tensor, a: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return out.view(a.shape).copy_(a)


def _mul_mat(node: Tensor, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.shape[:2] == (1, 1):
        return F.linear(b, a[0, 0])
    groups = b.unflatten(1, (a.shape[1], -1)).unflatten(0, (a.shape[0], -1))
    return torch.matmul(groups, a[:, None, :, None].mT)


def _attention(node: Tensor, out: torch.Tensor, q: Any, k: Any, v: Any, mask: Any = None) -> torch.Tensor:
    mask = None if mask is None else mask[:, :, : q.shape[2]]
    is_grouped = k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=node.params.scale, enable_gqa=is_grouped)


def _has_match(node: Tensor) -> bool:
    if any(each.type not in DTYPES for each in (node, *node.parents)):
        return False
    if node.op.name == "FLASH_ATTN_EXT":
        return not (node.params.max_bias or node.params.logit_softcap or any(node.src[4:]))
    return node.op.name in _OPS


# Each takes the node, a result to write into where torch can, and the sources.
_OPS: dict[str, Callable[..., Any]] = {
    "ADD": lambda node, out, a, b: torch.add(a, b, out=out),
    "SUB": lambda node, out, a, b: torch.sub(a, b, out=out),
    "MUL": lambda node, out, a, b: torch.mul(a, b, out=out),
    "DIV": lambda node, out, a, b: torch.div(a, b, out=out),
    "SCALE": lambda node, out, a: torch.mul(a, node.params.s, out=out),
    "CLAMP": lambda node, out, a: torch.clamp(a, node.params.min, node.params.max, out=out),
    "CPY": _copy,
    "CONT": _copy,
    "DUP": _copy,
    "PAD": _pad,
    "PAD_REFLECT_1D": lambda node, out, a: F.pad(
        a.flatten(0, 1), tuple(node.params.values()), mode="reflect"
    ),
    "REPEAT": lambda node, out, a: a.repeat([n // m for n, m in zip(out.shape, a.shape, strict=True)]),
    "REPEAT_BACK": _repeat_back,
    "WIN_PART": _win_part,
    "WIN_UNPART": _win_unpart,
    "GET_REL_POS": lambda node, out, a, rows: a[0, 0][rows],
    "ADD_REL_POS": _add_rel_pos,
    "CONV_2D_DW": _depthwise,
    "MUL_MAT": _mul_mat,
    "FLASH_ATTN_EXT": _attention,
}
# torch's products take one type. The others are converted to this source's, before the timing.
_TYPE_GIVER = {"MUL_MAT": 0, "FLASH_ATTN_EXT": 1}


def _noise(tensor: Tensor, device: torch.device) -> torch.Tensor:
    count = tensor.layout.nbytes // TYPES[tensor.type].size
    dtype = DTYPES[tensor.type]
    flat = (
        torch.rand(count, dtype=dtype, device=device)
        if tensor.type in FLOATS
        else torch.zeros(count, dtype=dtype)
    )
    return flat.to(device).as_strided(tensor.ne[::-1], tensor.layout.strides[::-1])


def prepare(node: Tensor, kind: str, repeats: int) -> Callable[[], float] | None:
    """A function that gives the seconds for `repeats` runs, or None if torch has no match for the node."""
    if not _has_match(node) or (kind == "gpu" and not torch.cuda.is_available()):
        return None
    device = torch.device("cuda" if kind == "gpu" else "cpu")
    tensors = [_noise(tensor, device) for tensor in (node, *node.parents)]
    if node.op.name in _TYPE_GIVER:
        tensors = [each.to(DTYPES[node.src[_TYPE_GIVER[node.op.name]].type]) for each in tensors]
    if node.op.name == "GET_REL_POS":
        tensors.append(torch.from_numpy(rel_pos_rows(node.ne[2], node.ne[1])).long().to(device))
    run = partial(_OPS[node.op.name], node, *tensors)
    try:
        run()
    except RuntimeError:  # such as a broadcast that torch does not have
        return None
    if kind == "gpu":
        return partial(time_on_gpu, capture([run] * repeats, device), device)

    def time_on_cpu() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        return time.perf_counter() - start

    return time_on_cpu
