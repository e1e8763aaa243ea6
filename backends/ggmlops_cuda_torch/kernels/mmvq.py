"""A launch of mmvq.cu. Products of one width and one depth can share it, each with blocks of its own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ggmlops.core.integers import ceil_div, power_of_two
from ggmlops.runtime.backend import Call

from ..hardware import Gpu
from ..lowering import CHUNK, BlockProduct
from . import nvrtc, weights
from .nvrtc import Program, source_of, text_of

_WARPS = 16  # on a multiprocessor, which then has 128 registers for each thread
_MOST_STAGES = 2
_RESERVED_BYTES = 1024  # of shared memory, which CUDA keeps for each block


class Shape(NamedTuple):
    """Of one product's share of a launch."""

    stages: int
    held: int  # tiles whose sums wait in shared memory
    blocks: int  # for each of its matrices
    shared_bytes: int


def _bands(task: BlockProduct) -> int:
    return ceil_div(task.dst.sizes[0], 16)


def _matrices(task: BlockProduct) -> int:
    return math.prod(task.dst.sizes[2:])


def _is_in_integers(task: BlockProduct) -> bool:
    return task.dst.sizes[1] == 1 and task.a.block > 1


def _warp_bytes(task: BlockProduct, align: int, is_one_chunk: bool, stages: int, held: int) -> int:
    """WARP_BYTES, which the kernel asserts."""
    columns = power_of_two(task.dst.sizes[1], 1)
    passage = 4 * CHUNK if _is_in_integers(task) else 0 if task.pack else min(columns, 4) * (2 * CHUNK + 64)
    sums = held * 64 * columns
    return stages * weights.tile_bytes(task, align) + (max(passage, sums) if is_one_chunk else passage + sums)


def _bands_per_block(tasks: Sequence[BlockProduct], places: int) -> int:
    """The fewest with which all blocks run at once. Each then prepares the activations only once."""
    bands = ceil_div(sum(_bands(task) * _matrices(task) for task in tasks), places)
    most = max(map(_bands, tasks))
    while bands < most and sum(ceil_div(_bands(task), bands) * _matrices(task) for task in tasks) > places:
        bands += 1
    return min(bands, most)


def _shape(task: BlockProduct, align: int, warps: int, bands: int, room: int) -> Shape:
    """The deepest pipeline, and then the most sums, that fit `room` bytes. The fewest may not."""
    pair = 2 if task.second_a else 1
    chunks = ceil_div(task.a.sizes[0], CHUNK * warps)
    wanted = min(power_of_two(bands, 1), 8)  # bands held; rounded, so that few sizes need their own kernel
    choices = [
        (stages, pair * held)
        for held in (wanted, *(fewer for fewer in (4, 2, 1) if fewer < wanted))
        for stages in range(min(_MOST_STAGES, max(pair * bands * chunks, 2)), 1, -1)
    ]
    fitting = (each for each in choices if warps * _warp_bytes(task, align, chunks == 1, *each) <= room)
    stages, held = next(fitting, (1, pair))
    blocks = ceil_div(_bands(task), bands if chunks == 1 else min(bands, held // pair))
    return Shape(stages, held, blocks, warps * _warp_bytes(task, align, chunks == 1, stages, held))


def program(tasks: Sequence[BlockProduct], aligns: Sequence[int], gpu: Gpu) -> tuple[Program, list[Shape]]:
    chunks = ceil_div(tasks[0].a.sizes[0], CHUNK)
    least = max(_warp_bytes(task, align, False, 1, 2) for task, align in zip(tasks, aligns, strict=True))
    warps = min(chunks, _WARPS, gpu.shared_bytes // least)
    resident = _WARPS // warps  # blocks on a multiprocessor
    room = (gpu.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES
    bands = _bands_per_block(tasks, resident * gpu.multiprocessors)
    shapes = [_shape(task, align, warps, bands, room) for task, align in zip(tasks, aligns, strict=True)]
    parts = []
    for number, (task, align, shape) in enumerate(zip(tasks, aligns, shapes, strict=True)):
        constants = {
            "STAGES": shape.stages,
            "HELD": shape.held,
            "IS_PAIRED": task.second_a is not None,
            "IS_PACKED": task.pack is not None,
            "SHARED_BYTES": shape.shared_bytes,
        }
        activations = text_of("mmvq_i8.cuh" if _is_in_integers(task) else "mmvq_f16.cuh")
        own = weights.source(task, align, constants), activations, text_of("mmvq.cu")
        parts += [f"namespace product{number} {{", *own, "}"]
    constants = {
        "WARPS": warps,
        "RESIDENT": resident,
        "ONE_CHUNK": warps == chunks,
        "COLUMNS": power_of_two(tasks[0].dst.sizes[1], 1),
    }
    source = source_of(constants, *map(text_of, weights.HEADERS), *parts, _entry(len(tasks)))
    blocks = sum(shape.blocks * _matrices(task) for task, shape in zip(tasks, shapes, strict=True))
    return Program(source, blocks, 32 * warps, max(shape.shared_bytes for shape in shapes)), shapes


def _entry(count: int) -> str:
    parameters = ", ".join(f"product{k}::Product p{k}, product{k}::Operands o{k}" for k in range(count))
    lines = [
        f'extern "C" __global__ __launch_bounds__(32 * WARPS, RESIDENT) void kernel({parameters}) {{',
        "    extern __shared__ __align__(16) u8 shared[];",
        "    int block = blockIdx.x;",
    ]
    for k in range(count - 1):
        lines.append(f"    if (block < p{k}.all_blocks) return product{k}::run(p{k}, o{k}, shared, block);")
        lines.append(f"    block -= p{k}.all_blocks;")
    last = count - 1
    return "\n".join([*lines, f"    product{last}::run(p{last}, o{last}, shared, block);", "}"])


def launch(products: Sequence[tuple[BlockProduct, Call]], gpu: Gpu) -> nvrtc.Launch:
    tasks = [task for task, _ in products]
    whole, shapes = program(tasks, [weights.alignment(*each) for each in products], gpu)
    arguments = []
    for (task, call), shape in zip(products, shapes, strict=True):
        product, operands = weights.arguments(task, call)
        product.blocks = shape.blocks
        product.all_blocks = shape.blocks * _matrices(task)
        product.bands, product.longer_blocks = divmod(_bands(task), shape.blocks)
        arguments += [product, operands]
    return nvrtc.Launch(whole, arguments, [buffer for each in products for buffer in weights.memory(*each)])
