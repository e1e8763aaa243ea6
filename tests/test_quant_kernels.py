"""Kernels on quantised types, bit for bit against NumPy, which is held to ggml in test_quants."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.types import QUANTISED, WRITTEN
from quant_data import any_bytes, assert_same_floats, hard_values
from support import run_on


@pytest.mark.parametrize("type", QUANTISED)
def test_any_bytes_decode_exactly(device, type):
    blocks = gg.tensor_from_bytes(any_bytes(type, 2**14), type, [2**14])
    assert_same_floats(run_on(device, gg.cast(blocks, "f32")), blocks.numpy())


@pytest.mark.parametrize("type", WRITTEN)
def test_quantising_gives_the_same_bits(device, type):
    values = hard_values(type, 256)
    target = gg.tensor(np.ones_like(values), type)
    run_on(device, gg.cpy(gg.tensor(values), target))
    assert target.tobytes() == gg.tensor(values, type).tobytes()
