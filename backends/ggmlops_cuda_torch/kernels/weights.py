"""The launchers' side of weights.cuh: the source and the arguments that mmvq and mmq share."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

from ggmlops.codegen.decoders import CODEBOOKS, codebook
from ggmlops.core.types import TYPES
from ggmlops.runtime.backend import Call

from ..lowering import CHUNK, BlockProduct
from .formulas import epilogue
from .nvrtc import address, text_of
from .routes import table_steps

_POINTERS = ("a", "second_a", "b", "codebook", "routes", "packed", "restoring")
_INTEGERS = (
    "k",
    "m",
    "n",
    "row_bytes",
    "heads",
    "heads_per_a",
    "images_per_a",
    "first_matrix",
    "matrices",
    "packed_columns",
    "blocks",
    "all_blocks",
    "bands",
    "longer_blocks",
)
HEADERS = ("ptx.cuh", "range.cuh", "formats.cuh")


class Product(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        ("a_steps", ctypes.c_int64 * 2),
        ("b_steps", ctypes.c_int64 * 3),
        ("route_step", ctypes.c_int64),
        ("table_steps", ctypes.c_int64 * 2),
        *((name, ctypes.c_int32) for name in _INTEGERS),
    )


def alignment(task: BlockProduct, call: Call) -> int:
    """Of the start of every row of weights, up to 16 bytes."""
    steps = [*task.a.moves[1:], task.routes.step if task.routes else 0]
    starts = [address(each, call) for each in task.weights]
    return math.gcd(16, *starts, *(step * TYPES[task.a.operand.type].size for step in steps))


def tile_bytes(task: BlockProduct, align: int) -> int:
    """TILE_BYTES, which the kernels assert."""
    chunk_bytes = CHUNK // task.a.block * TYPES[task.a.operand.type].size
    return 256 * ((chunk_bytes + 16 - math.gcd(align, chunk_bytes) + 15) // 16 | 1)


def source(task: BlockProduct, align: int, constants: Mapping[str, int]) -> str:
    """What stands between HEADERS and a kernel, for one product."""
    shared = {
        "ALIGN": align,
        "WHOLE_CHUNKS": task.a.sizes[0] % CHUNK == 0,
        "IS_BATCHED": math.prod(task.dst.sizes[2:]) > 1,
        "IS_ROUTED": task.routes is not None,
        "HAS_ROWS": bool(task.routes and task.routes.has_rows),
        "IS_CONSTANT": task.is_constant,
    }
    lines = [f"constexpr int {name} = {int(value)};" for name, value in {**shared, **constants}.items()]
    lines.append(f"using Type = {task.a.operand.type};")
    return "\n".join([*lines, text_of("weights.cuh"), epilogue(task.epilogue_or_store).source])


def memory(task: BlockProduct, call: Call) -> list[Any]:
    return [each.region(call).buffer for each in task.operands]


def arguments(task: BlockProduct, call: Call) -> tuple[Product, Any]:
    """A kernel's `p` and `operands`."""
    assert call.device
    a, routes = task.a, task.routes
    size = TYPES[a.operand.type].size
    m, n, heads, images = task.dst.sizes
    product = Product(
        a=address(a.operand, call),
        second_a=task.second_a and address(task.second_a, call),
        b=address(task.b.operand, call),
        a_steps=tuple(step * size for step in a.moves[2:]),
        b_steps=task.b.moves[1:],
        k=a.sizes[0],
        m=m,
        n=n,
        row_bytes=a.moves[1] * size,
        heads=heads,
        heads_per_a=heads // a.sizes[2],
        images_per_a=images // a.sizes[3],
    )
    if name := CODEBOOKS.get(a.operand.type):
        product.codebook = call.device.constant(codebook(name).tobytes()).buffer.data_ptr()
    if routes:
        product.routes = address(routes.table.operand, call)
        product.route_step = routes.step * size
        product.table_steps = table_steps(task)
        product.first_matrix = routes.first
        product.matrices = routes.matrices
    if task.pack:
        product.packed = address(task.pack.packed.operand, call)
        product.packed_columns = task.pack.b.sizes[1]
        product.restoring = address(task.pack.restoring.operand, call)
    return product, epilogue(task.epilogue_or_store).arguments(call)
