"""Writes large pads, casts, sums and window ops as cases for `ggmlops bench`: moving_data.py FILE"""

from pathlib import Path

import typer

import ggmlops as gg
from ggmlops.checking.cases import Case, benchmarks, write_cases
from ggmlops.codegen.decoders import DECODERS
from ggmlops.codegen.encoders import ENCODERS
from ggmlops.planning.profile import traffic

OPS = "PAD PAD_REFLECT_1D CPY CLAMP SUM SUM_ROWS MEAN REPEAT_BACK WIN_PART WIN_UNPART GET_REL_POS ADD_REL_POS"
FEWEST_BYTES = 20_000_000  # with fewer, a GPU's time is that of the launch
WEIGHTS, ODD = [4096, 14336], [4095, 14335]  # the largest matrix in a layer of an 8B model, and its neighbour
CASTS = [
    *(("f32", type) for type in (*ENCODERS, "f16", "bf16")),
    *((type, "f32") for type in (*DECODERS, "f16", "bf16")),
    *((type, "f16") for type in ("q4_0", "q8_0", "q3_K", "q4_K", "q6_K", "iq1_m", "iq3_s", "tq1_0", "nvfp4")),
    *((type, "bf16") for type in ("f16", "q4_K", "q3_K", "tq1_0")),
    *(("f16", type) for type in ("q4_0", "q5_1", "q8_0")),
]
ODD_CASTS = [("f32", "f16"), ("f16", "f32"), ("f16", "bf16")]
TRANSPOSES = [("f32", "f32"), ("f32", "f16"), ("f16", "f16")]


def of_512_mib() -> list[gg.Tensor]:
    images, x = gg.new_tensor("f32", [1024, 1024, 128]), gg.new_tensor("f32", [4096, 4096, 8])
    return [
        *(pad(images, 1, 1, 1, 1) for pad in (gg.pad_ext, gg.pad_ext_circular)),
        gg.clamp(x, -0.5, 0.5),
        *(gg.cast(each, "i32") for each in (x, gg.transpose(x))),
        *(gg.repeat_back(x, ne) for ne in ([4096], [4096, 4096], [1, 4096, 8])),
    ]


def of_weights() -> list[gg.Tensor]:
    return [
        *(gg.cast(gg.new_tensor(src, WEIGHTS), dst) for src, dst in CASTS),
        *(
            gg.cast(gg.transpose(gg.new_tensor(src, ne)), dst)
            for src, dst in TRANSPOSES
            for ne in (WEIGHTS, ODD)
        ),
        *(gg.cast(gg.new_tensor(src, ODD), dst) for src, dst in ODD_CASTS),
        *(pad(gg.new_tensor("f16", WEIGHTS), 1, 1, 1, 1) for pad in (gg.pad_ext, gg.pad_ext_circular)),
    ]


def main(file: Path) -> None:
    usual = benchmarks(gg.registry[name] for name in OPS.split())
    large = [case for case in usual if case.node and traffic(case.node) > FEWEST_BYTES]
    write_cases(file, [*large, *map(Case.of, (*of_512_mib(), *of_weights()))])


if __name__ == "__main__":
    typer.run(main)
