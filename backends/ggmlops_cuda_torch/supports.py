"""What cuda-torch refuses, and why. It runs every other valid node."""

from functools import partial

from ggmlops.core.errors import size_text
from ggmlops.core.tensor import Tensor
from ggmlops.lowering import im2col, norm, pool, rope, ssm
from ggmlops.lowering.ssm import SCAN_OPS, wide_state
from ggmlops.lowering.table import shared_table
from ggmlops.runtime.backend import Capabilities
from ggmlops.runtime.kernel_table import KernelTable, Limit

from . import attention_lowering, lowering, sort_lowering
from .attention_lowering import WIDEST_HEAD, SplitAttention, TiledAttention, shared_bytes
from .kernels.im2col import fold_back, overlap_in_pairs, unfold


def _wide_head(node: Tensor) -> str | None:
    width = max(source.ne[0] for source in node.src[:3])
    return f"a head of {width}" if width > WIDEST_HEAD else None


wide_head = Limit(f"heads of up to {WIDEST_HEAD} elements", _wide_head)

table = KernelTable(shared_table)

# As in the pull request, so that a graph falls back here where it did in ggml.
table.refuse("REPEAT_BACK", types_other_than=["f32"], why="as of llama.cpp #16734, ggml's takes f32 only")

# Limits of our own kernels.
table.refuse("FLASH_ATTN_EXT", when=wide_head, why="a tile of wider heads would not fit in shared memory")
table.refuse(SCAN_OPS, when=wide_state, why="a row of state must fit one work group")

# Its own lowerings, each with the modes that it handles.
_ACCUMULATORS = ("default", "f32", "bf16", "f16")
_PRECISIONS = {"prec_acc": _ACCUMULATORS, "prec_src": (*_ACCUMULATORS, "q8", "q4")}
table.relower("MUL_MAT", lowering.mul_mat, hint=("none", "hadamard"), **_PRECISIONS)
table.relower("MUL_MAT_ID", lowering.mul_mat_id, **_PRECISIONS)
table.relower("OUT_PROD", lowering.out_prod)
table.relower("LIGHTNING_INDEXER", lowering.lightning_indexer)
table.relower("IM2COL", partial(im2col.im2col, unfold=unfold), is_2D=(False, True))
table.relower("IM2COL_3D", partial(im2col.im2col_3d, unfold=unfold))
table.relower("IM2COL_BACK", partial(im2col.im2col_back, fold_back=fold_back), is_2D=(False, True))
table.relower("POOL_2D", partial(pool.pool, clamps=True), op=("max", "avg"))
table.relower("POOL_2D_BACK", partial(pool.pool_2d_back, overlap=overlap_in_pairs), op=("max", "avg"))
table.relower("CUMSUM", lowering.cumsum)
table.relower("GROUP_NORM", partial(norm.group_norm, few_pieces=64))
table.relower("SUM SUM_ROWS MEAN COUNT_EQUAL", lowering.sums)
table.relower("REPEAT_BACK", lowering.repeat_back)
table.relower("ARGMAX", lowering.argmax)
table.relower("ARGSORT TOP_K", sort_lowering.sort, order=("asc", "desc"))
table.relower("TOP_K_MASK", lowering.top_k_mask)
table.relower("SSM_CONV", partial(ssm.ssm_conv, packs_weights=False))
table.relower("ROPE ROPE_BACK", rope.on_a_gpu, **rope.MODES)
table.relower(
    "UPSCALE",
    lowering.upscale,
    mode=("nearest", "bilinear", "bicubic"),
    align_corners=(False, True),
    antialias=(False, True),
)


def table_for(limits: Capabilities) -> KernelTable:
    """Attention's tiles follow from the GPU's shared memory, and a wide head may have none that fits."""
    lower = partial(attention_lowering.flash_attn_ext, limits=limits)

    def large_tile(node: Tensor) -> str | None:
        last = lower(node)[-1] if node.layout.count and not _wide_head(node) else None
        if not isinstance(last, TiledAttention | SplitAttention):
            return None
        needed = shared_bytes(last.task, last.tile, limits)
        return f"the smallest takes {size_text(needed)}" if needed > limits.shared_memory else None

    fitted = KernelTable(table)
    fitted.relower("FLASH_ATTN_EXT", lower, prec_acc=_ACCUMULATORS)
    if limits != Capabilities():
        fits = Limit(f"tiles of up to {size_text(limits.shared_memory)}", large_tile)
        fitted.refuse("FLASH_ATTN_EXT", when=fits, why="that is this GPU's shared memory")
    return fitted
