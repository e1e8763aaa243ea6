"""Real ggml as the core sees it: the numbers that a version gives its ops, and a backend that is ggml."""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..core.descriptors import Op
from ..core.tensor import Tensor
from ..runtime.backend import Backend
from ..runtime.discovery import backends

FOLDER_VARIABLE = "GGMLOPS_LIBGGML"

_OPS = """
    NONE DUP ADD ADD_ID ACC SUB MUL DIV SQR SQRT LOG SIN COS SUM SUM_ROWS CUMSUM MEAN ARGMAX COUNT_EQUAL
    REPEAT REPEAT_BACK CONCAT SILU_BACK NORM RMS_NORM RMS_NORM_BACK GROUP_NORM L2_NORM MUL_MAT MUL_MAT_ID
    OUT_PROD SCALE SET CPY CONT RESHAPE VIEW PERMUTE TRANSPOSE GET_ROWS GET_ROWS_BACK SET_ROWS DIAG SOFT_MAX
    SOFT_MAX_BACK ROPE ROPE_BACK CLAMP CONV_TRANSPOSE_1D IM2COL IM2COL_BACK IM2COL_3D COL2IM_1D CONV_2D
    CONV_3D CONV_2D_DW CONV_TRANSPOSE_2D POOL_1D POOL_2D POOL_2D_BACK UPSCALE PAD PAD_REFLECT_1D ROLL ARANGE
    TIMESTEP_EMBEDDING ARGSORT TOP_K LEAKY_RELU TRI FILL FLASH_ATTN_EXT FLASH_ATTN_BACK SSM_CONV SSM_SCAN
    WIN_PART WIN_UNPART GET_REL_POS ADD_REL_POS RWKV_WKV6 GATED_LINEAR_ATTN RWKV_WKV7 SOLVE_TRI
    GATED_DELTA_NET LIGHTNING_INDEXER DSV4_HC_COMB DSV4_HC_PRE DSV4_HC_POST TOP_K_MASK UNARY MAP_CUSTOM1
    MAP_CUSTOM2 MAP_CUSTOM3 CUSTOM CROSS_ENTROPY_LOSS CROSS_ENTROPY_LOSS_BACK OPT_STEP_ADAMW OPT_STEP_SGD
    GLU SLEEP SIGMOID_BACK
"""
_UNARY = """
    ABS SGN NEG STEP TANH ELU RELU SIGMOID GELU GELU_QUICK SILU HARDSWISH HARDSIGMOID EXP EXPM1 SOFTPLUS
    GELU_ERF XIELU FLOOR CEIL ROUND TRUNC
"""
_GLU = """
    REGLU GEGLU SWIGLU SWIGLU_OAI GEGLU_ERF GEGLU_QUICK SWIGLU_CLAMP
"""


@dataclass(frozen=True)
class Numbering:
    """One version's ops by number, under "", and the sub-ops of each group, under its name."""

    version: str
    names: Mapping[str, Sequence[str]]

    def has(self, op: Op) -> bool:
        return (op.group or op.name) in self.names[""] and op.name in self.names[op.group or ""]

    def encode(self, node: Tensor) -> tuple[int, tuple[int, ...]]:
        """The node's op number and op_params in this version."""
        op, words = node.op, node.op_params
        if op.group:
            words = (self.names[op.group].index(op.name), *words[1:])
        return self.names[""].index(op.group or op.name), words

    def decode(self, number: int, words: Sequence[int]) -> tuple[str | None, list[int]]:
        """The op's name, if this version has that number, and its op_params as ggmlops has them."""
        group = name = _at(self.names[""], number)
        if group is None or group not in self.names:
            return name, list(words)
        name = _at(self.names[group], words[0] if words else 0)
        ours = RELEASED.names[group]
        return name, [ours.index(name), *words[1:]] if name in ours else list(words)


def _at(names: Sequence[str], number: int) -> str | None:
    return names[number] if 0 <= number < len(names) else None


RELEASED = Numbering("1.0.0", {"": _OPS.split(), "UNARY": _UNARY.split(), "GLU": _GLU.split()})


class RealGgml(Backend):
    """A backend whose devices are ggml's own. `check` allows those ggml's known differences."""

    is_real_ggml = True

    @abstractmethod
    def numbering(self) -> Numbering:
        """That of the library in the folder that FOLDER_VARIABLE names."""


def numbering() -> Numbering:
    """That of the library that the user has named, or else ggml 1.0.0's."""
    if os.environ.get(FOLDER_VARIABLE):
        for backend in backends().values():
            if isinstance(backend, RealGgml):
                return backend.numbering()
    return RELEASED
