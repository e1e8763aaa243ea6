"""What cuda-torch runs."""

from functools import partial

from ggmlops import portable
from ggmlops.gates import KernelTable, Limit
from ggmlops.graph import Tensor
from ggmlops.kernels import convolution, normalisation, pooling, sliding
from ggmlops.kernels.products import out_prod
from ggmlops.kernels.scoring import lightning_indexer
from ggmlops.ops.products import ACCUMULATORS, HINTS, OPERANDS
from ggmlops.ops.rotary import ROPE_MODES
from ggmlops.types import FLOATS, QUANTISED

from . import patches, tasks


def _wide_head(node: Tensor) -> str | None:
    width = max(source.ne[0] for source in node.src[:3])
    return f"a head of {width}" if width > tasks.WIDEST_HEAD else None


kernels = KernelTable(portable.kernels)
kernels.relower("IM2COL", partial(convolution.im2col, unfold=patches.unfold))
kernels.relower("IM2COL_3D", partial(convolution.im2col_3d, unfold=patches.unfold))
kernels.relower("IM2COL_BACK", partial(convolution.im2col_back, fold_back=patches.fold_back))
kernels.relower("POOL_2D", partial(pooling.pool, clamps=True))
kernels.relower("POOL_2D_BACK", partial(pooling.pool_2d_back, overlap=patches.overlap_in_pairs))
kernels.relower("CUMSUM", tasks.cumsum)
kernels.relower("GROUP_NORM", partial(normalisation.group_norm, few_pieces=64))
kernels.relower("SUM SUM_ROWS MEAN COUNT_EQUAL", tasks.sums)
kernels.relower("ARGMAX", tasks.argmax)
kernels.relower("SSM_CONV", partial(sliding.ssm_conv, packs_weights=False))
kernels.relower("TOP_K_MASK", tasks.top_k_mask)
kernels.relower("UPSCALE", tasks.upscale)
kernels.add("REPEAT_BACK", ["f32"], tasks.repeat_back)  # as in llama.cpp #16734
kernels.add("ROPE ROPE_BACK", (*FLOATS, "i32"), tasks.rope, mode=[*ROPE_MODES], no_trunc=(False, True))
kernels.add(
    "MUL_MAT",
    FLOATS + QUANTISED,
    tasks.mul_mat,
    prec_acc=[*ACCUMULATORS],
    prec_src=[*OPERANDS],
    hint=[*HINTS],
)
kernels.add(
    "MUL_MAT_ID",
    (*FLOATS, *QUANTISED, "i32"),
    tasks.mul_mat_id,
    prec_acc=[*ACCUMULATORS],
    prec_src=[*OPERANDS],
)
kernels.add("OUT_PROD", FLOATS + QUANTISED, partial(out_prod, how=tasks.DECODING))
kernels.add("LIGHTNING_INDEXER", FLOATS + QUANTISED, partial(lightning_indexer, how=tasks.DECODING))
kernels.add(
    "FLASH_ATTN_EXT",
    (*FLOATS, *QUANTISED, "i32"),
    tasks.flash_attn_ext,
    [Limit(f"heads of up to {tasks.WIDEST_HEAD} elements", _wide_head)],
    prec_acc=[*ACCUMULATORS],
)
