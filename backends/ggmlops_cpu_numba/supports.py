"""What cpu-numba runs: every valid node. It refuses nothing, since every plan falls back to it."""

from functools import partial

from ggmlops.lowering.ssm import SCAN_OPS
from ggmlops.lowering.table import shared_table
from ggmlops.runtime.backend import Capabilities
from ggmlops.runtime.kernel_table import KernelTable

from . import lowering

table = KernelTable(shared_table)

# Its own lowerings, each with the modes that it handles.
_HINTS = ("none", "hadamard")
_PRECISIONS = {
    "prec_acc": ("default", "f32", "bf16", "f16"),
    "prec_src": ("default", "f32", "bf16", "f16", "q8", "q4"),
}
table.relower("MUL_MAT", lowering.mul_mat, hint=_HINTS, **_PRECISIONS)
table.relower("MUL_MAT_ID", lowering.mul_mat_id, **_PRECISIONS)
table.relower("FLASH_ATTN_EXT", lowering.flash_attn_ext, prec_acc=_PRECISIONS["prec_acc"])
table.relower("ARGMAX ARGSORT TOP_K", lowering.sort, order=("asc", "desc"))
table.relower(SCAN_OPS, lowering.scan, right=(False, True), upper=(False, True), uni=(False, True))


def table_for(limits: Capabilities) -> KernelTable:
    """A CPU's tensor cores are AMX."""
    fitted = KernelTable(table)
    if limits.has_tensor_cores:
        fitted.relower("MUL_MAT", partial(lowering.on_amx, lowering.mul_mat), hint=_HINTS, **_PRECISIONS)
        fitted.relower("MUL_MAT_ID", partial(lowering.on_amx, lowering.mul_mat_id), **_PRECISIONS)
    return fitted
