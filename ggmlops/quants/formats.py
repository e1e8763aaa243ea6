"""The fields of each type's block, in memory order. A block is its scale `d` times its codes."""

from typing import Any

import numpy as np

from ..core.types import TYPES, Array


def _block(**fields: str | int) -> np.dtype[Any]:
    """A number stands for that many bytes."""
    return np.dtype(
        [(name, kind if isinstance(kind, str) else f"({kind},)u1") for name, kind in fields.items()]
    )


FORMATS = {
    "f8_e4m3": _block(codes=1),
    "q1_0": _block(d="<f2", codes=16),
    "q2_0": _block(d="<f2", codes=16),
    "q4_0": _block(d="<f2", codes=16),
    "q4_1": _block(d="<f2", m="<f2", codes=16),
    "q5_0": _block(d="<f2", high=4, codes=16),
    "q5_1": _block(d="<f2", m="<f2", high=4, codes=16),
    "q8_0": _block(d="<f2", codes="(32,)i1"),
    "q2_K": _block(scales=16, codes=64, d="<f2", m="<f2"),
    "q3_K": _block(high=32, codes=64, scales=12, d="<f2"),
    "q4_K": _block(d="<f2", m="<f2", scales=12, codes=128),
    "q5_K": _block(d="<f2", m="<f2", scales=12, high=32, codes=128),
    "q6_K": _block(codes=128, high=64, scales="(16,)i1", d="<f2"),
    "iq1_s": _block(d="<f2", codes=32, high="(8,)<u2"),
    "iq1_m": _block(codes=32, high=16, scales="(4,)<u2"),
    "iq2_xxs": _block(d="<f2", codes="(8,2)<u4"),
    "iq2_xs": _block(d="<f2", codes="(32,)<u2", scales=8),
    "iq2_s": _block(d="<f2", codes=32, signs=32, high=8, scales=8),
    "iq3_xxs": _block(d="<f2", codes=64, signs="(8,)<u4"),
    "iq3_s": _block(d="<f2", codes=64, high=8, signs=32, scales=4),
    "iq4_nl": _block(d="<f2", codes=16),
    "iq4_xs": _block(d="<f2", high=2, scales=4, codes=128),
    "tq1_0": _block(codes=52, d="<f2"),
    "tq2_0": _block(codes=64, d="<f2"),
    "mxfp4": _block(exponent="u1", codes=16),
    "nvfp4": _block(scales=4, codes=32),
}
assert all(block.itemsize == TYPES[name].size for name, block in FORMATS.items())

IQ4_LEVELS: Array = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], "f4")
