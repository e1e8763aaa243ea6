"""The quantised types in NumPy, against real ggml's functions and the gguf package."""

import ctypes
from pathlib import Path

import gguf
import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.core.types import FOR_WEIGHTS, QUANTISED, TYPES, WRITTEN, dtype_of
from ggmlops.quants import decode, encode
from ggmlops.quants.noise import random_blocks
from ggmlops.runtime.discovery import open_device
from quant_data import any_bytes, assert_same_floats, hard_values

IN_GGUF = [type for type in QUANTISED if type not in ("q1_0", "q2_0", "f8_e4m3")]


def call(folder, function, source, result, count):
    library = ctypes.CDLL(str(next(Path(folder).glob("libggml-base.*"))))
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (source, result))
    getattr(library, function)(*pointers, ctypes.c_int64(count))
    return result


def test_there_are_26_types():
    assert len(QUANTISED) == 26


@pytest.mark.parametrize("type", QUANTISED)
def test_any_bytes_decode_as_in_ggml(libggml, type):
    raw = any_bytes(type, 2**18)
    theirs = call(libggml, f"dequantize_row_{type}", raw, np.empty(2**18, np.float32), 2**18)
    assert_same_floats(decode(raw.view(dtype_of(type)), type), theirs)


@pytest.mark.parametrize("type", WRITTEN)
def test_encoding_gives_the_bits_of_ggml(libggml, type):
    values = hard_values(type, 4096)
    ours = encode(values, type).view(np.uint8)
    theirs = call(libggml, f"quantize_row_{type}_ref", values, np.empty_like(ours), values.size)
    if type == "iq4_nl":  # under a scale of 0 ggml leaves the codes of the block before
        theirs[~values.any(1), 2:] = 0
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("type", FOR_WEIGHTS)
def test_weights_get_the_bits_of_ggml(libggml, type):
    random = np.random.default_rng(0)
    # Groups of very different sizes, so that some get a scale of 0; and enough blocks for several threads.
    uneven = random.standard_t(3, (1200, 16, 16)) * 10 ** random.uniform(-4, 0, (1200, 16, 1))
    uneven[::7, 3] = 0
    uneven[::5] += random.normal(size=(240, 16, 1))
    parts = hard_values(type, 1024)[1:], uneven, np.float32(2).repeat(256) - np.arange(256) * 2**-23
    values = np.concatenate([part.reshape(-1, TYPES[type].block) for part in parts], dtype=np.float32)
    ours = encode(values, type).view(np.uint8)
    theirs = call(libggml, f"quantize_row_{type}_ref", values, np.empty_like(ours), values.size)
    is_defined = (
        np.abs(values).max(1) > 2**-125 if type == "mxfp4" else slice(None)
    )  # its exponent wraps round
    np.testing.assert_array_equal(ours[is_defined], theirs[is_defined])


@pytest.mark.parametrize("type", IN_GGUF)
def test_decoding_equals_the_gguf_package(type):
    blocks = random_blocks(type, (5, 40), np.random.default_rng(0))
    theirs = gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType(TYPES[type].number))
    np.testing.assert_array_equal(decode(blocks, type), theirs)


@pytest.mark.parametrize("type", QUANTISED)
def test_random_blocks_are_lively_noise(type):
    values = decode(random_blocks(type, (2000,), np.random.default_rng(0)), type)
    assert np.abs(values).max() < 1.1 and values.std() > 0.1


def test_a_tie_in_q8_0_is_no_fault_of_ggml(libggml):
    """Its encoder for x86 rounds 2.5 to 2, and its reference to 3."""
    node = gg.cast(gg.tensor([127, 2.5] + [1] * 30), "q8_0")
    assert gg.compute(node)[1] == 3
    assert not check_case(Case.of(node), open_device("ggml:CPU")).is_fault


def test_a_tensor_quantises_and_reads_back():
    row = np.arange(-16, 16)
    weights = gg.tensor([row, 2 * row], "q5_0")
    assert (weights.ne, weights.nb) == ((32, 2, 1, 1), (22, 22, 44, 44))
    np.testing.assert_array_equal(weights.numpy(), np.float32([row, 2 * row]), strict=True)
    weights.assign([4 * row, -row])
    np.testing.assert_array_equal(gg.view_1d(weights, 32, 22).numpy(), -row)


def test_f8_rounds_to_even_and_saturates():
    values = gg.tensor([17, 19, 1e9, -np.inf, 2**-10, 3 * 2**-10, np.nan], "f8_e4m3").numpy()
    np.testing.assert_array_equal(values, [16, 20, 448, -448, 0, 2**-8, np.nan])


def test_blocks_go_in_and_out_as_bytes():
    block = np.float16(0.5).tobytes() + bytes([0b0101] * 16)
    signs = gg.tensor_from_bytes(block, "q1_0", [128])
    assert signs.numpy()[:5].tolist() == [0.5, -0.5, 0.5, -0.5, -0.5]
    assert signs.tobytes() == block
    signs.assign(np.float16(2).tobytes() + bytes(16))
    assert set(signs.numpy()) == {-2}


def test_quantised_inputs_and_outputs(device):
    x, values = gg.new_tensor("q8_0", [32, 2], name="x"), np.arange(64, 128).reshape(2, 32)
    plan = gg.plan(x, device=device)
    np.testing.assert_array_equal(plan.run(x=values)[1], values[1])
    stored = np.asarray(plan.output(x))
    assert stored.shape == (2, 1, 34) and stored[1, 0, 2:].tolist() == values[1].tolist()
    np.testing.assert_array_equal(plan.run(x=stored[::-1].tobytes())[0], values[1])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gg.tensor(np.ones(256), "iq2_xs"), "cannot quantise to iq2_xs"),
        (lambda: gg.tensor_from_bytes(bytes(74), "iq2_xs", [256]).assign(np.ones(256)), "cannot quantise"),
        (lambda: gg.tensor([1] * 255 + [np.nan], "q4_K"), "q4_K cannot hold the value nan"),
        (lambda: gg.tensor([1] * 31 + [-np.inf], "mxfp4"), "mxfp4 cannot hold the value -inf"),
        (lambda: gg.tensor([1] * 63 + [3000], "nvfp4"), "nvfp4 cannot hold the value 3000"),
        (lambda: gg.tensor([1] * 255 + [1e13], "q3_K"), "q3_K cannot hold"),
        (lambda: gg.tensor(np.float16([1] * 31 + [np.inf]), "mxfp4"), "mxfp4 cannot hold"),
        (lambda: gg.tensor([1] * 255 + [1e9], "q6_K"), "q6_K cannot hold the value 1000000000"),
        (lambda: gg.tensor(np.ones(33), "q4_0"), "multiple of 32 elements, got 33"),
        (lambda: gg.tensor(1.0, "q4_0"), "multiple of 32 elements, got 1"),
        (lambda: gg.tensor([1] * 63 + [np.nan], "q8_0"), "q8_0 cannot hold the value nan"),
        (lambda: gg.tensor([1] * 31 + [np.inf], "iq4_nl"), "iq4_nl cannot hold the value inf"),
        (lambda: gg.tensor([-1e5] * 32, "q4_1"), "q4_1 cannot hold the value -100000"),
        (lambda: gg.tensor_from_bytes(bytes(17), "q4_0", [32]), "needs 18 bytes, got 17"),
        (lambda: gg.tensor_from_bytes("text", "q4_0", [32]), "cannot read a str as bytes"),
    ],
)
def test_bad_values_are_named(make, words):
    with pytest.raises(gg.GraphError, match=words):
        make()
