"""What webgpu refuses, and why. It runs every other valid node that is within the adapter's limits."""

from collections.abc import Sequence
from functools import partial

from ggmlops.codegen.gpu.integer_dots import with_integer_dots
from ggmlops.core.descriptors import registry
from ggmlops.core.errors import size_text
from ggmlops.core.tensor import Tensor
from ggmlops.lowering import attention, copy, matmul, moe, repeat, rope
from ggmlops.lowering.ssm import SCAN_OPS, wide_state
from ggmlops.lowering.table import shared_table
from ggmlops.lowering.upscale import upscale
from ggmlops.runtime.backend import Capabilities
from ggmlops.runtime.kernel_table import KernelTable, Limit
from ggmlops.runtime.task import CONSTANT, Lowering, Task, scratch_used

from .kernels.dispatch import program_for

# What the standard promises of every adapter.
MINIMUMS = Capabilities(largest_buffer=2**27, shared_memory=2**14, most_buffers=8)


def _i64_values(node: Tensor) -> str | None:
    values = node.parents[:1] if node.op.name == "SET_ROWS" else node.parents
    return "got i64" if any(each.type == "i64" for each in values) else None


i64_values = Limit("no i64 but as indices", _i64_values)
wide_positions = Limit(
    "only positions that fit 32 bits",
    lambda node: (
        f"got {node.src[0].layout} to {node.layout}"
        if node.layout.count and any(task.needs_64_bits for task in upscale(node))
        else None
    ),
)

table = KernelTable(shared_table)

_WITH_I64 = " ".join(name for name, op in registry.items() if "i64" in op.types and shared_table.kernel(op))
table.refuse(_WITH_I64, when=i64_values, why="WGSL's integers have 32 bits")
table.refuse("UPSCALE", when=wide_positions, why="WGSL's integers have 32 bits")
table.refuse(SCAN_OPS, when=wide_state, why="a row of state must fit one work group")

_ACCUMULATORS = ("default", "f32", "bf16", "f16")
_PRECISIONS = {"prec_acc": _ACCUMULATORS, "prec_src": (*_ACCUMULATORS, "q8", "q4")}
_HINTS = ("none", "hadamard")
_by_experts = partial(moe.mul_mat_id, takes_blocks=True, for_many=True)
table.relower("CPY", copy.in_groups)
table.relower("MUL_MAT", matmul.in_groups, hint=_HINTS, **_PRECISIONS)
table.relower("MUL_MAT_ID", _by_experts, **_PRECISIONS)
table.relower("FLASH_ATTN_EXT", attention.in_groups, prec_acc=_ACCUMULATORS)
table.relower("REPEAT_BACK", repeat.repeat_back_in_two_stages)
table.relower("ROPE ROPE_BACK", rope.on_a_gpu, **rope.MODES)


def _in_bytes(lower: Lowering, node: Tensor) -> Sequence[Task]:
    tasks = lower(node)
    return with_integer_dots(tasks) if node.params.prec_src in ("default", "q8", "q4") else tasks


def within(base: KernelTable, limits: Capabilities) -> KernelTable:
    """For an adapter. These limits hold for any op."""

    def excess(node: Tensor) -> str | None:
        kernel = fitted.kernel(node.op)
        tasks = kernel.lower(node) if kernel and node.layout.count else ()
        nbytes = max(scratch_used(tasks), *(each.root.layout.nbytes for each in (node, *node.parents)))
        if nbytes > limits.largest_buffer:
            return (
                f"needs a buffer of {size_text(nbytes)}, and binds up to {size_text(limits.largest_buffer)}"
            )
        if max(each.layout.count for each in (node, *node.parents)) > 2**31 - 2**20:
            return "counts elements in 32 bits"
        for task in tasks:
            buffers = len({each if each.slot == CONSTANT else each.slot for each in task.operands})
            if buffers > limits.most_buffers:
                return f"may need {buffers} buffers in a launch, and binds up to {limits.most_buffers}"
            is_limited = limits.most_loop_turns < 2**63
            turns = program_for(task, limits.shared_memory, False).loop_turns if is_limited else 0
            if turns > limits.most_loop_turns:
                return f"could loop more than {limits.most_loop_turns:,} times, after which this driver stops"
        return _i64_values(node) and "has no 64-bit integers"

    fitted = KernelTable(base, excess)
    if limits.has_integer_dots:
        fitted.relower("MUL_MAT", partial(_in_bytes, matmul.in_groups), hint=_HINTS, **_PRECISIONS)
        fitted.relower("MUL_MAT_ID", partial(_in_bytes, _by_experts), **_PRECISIONS)
    return fitted
