"""The kernels that webgpu keeps for large tensors, which no sample reaches."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.codegen.blocks import Table
from ggmlops.codegen.decoders import CODEBOOKS
from ggmlops.codegen.encoders import ENCODERS
from ggmlops.codegen.gpu.dequantise import Dequantise
from ggmlops.codegen.gpu.quantise import Quantise
from ggmlops.core.types import QUANTISED, TYPES
from ggmlops_webgpu.kernels.dispatch import program_for
from quant_data import assert_same_floats, hard_values
from support import run_on

pytestmark = pytest.mark.slow


def floats(*ne):
    return gg.new_tensor("f32", ne)


def halves(*ne):
    return gg.new_tensor("f16", ne)


def assert_passes(device, node):
    outcome = check_case(Case.of(node), device)
    assert outcome.status == "passed", outcome.detail


def stores_quads(device, node):
    return "set_quad" in program_for(device.backend.tasks(node)[0], 2**14, starts_on_words=True).code


ODD, EVEN = floats(1027, 1025), floats(1028, 1028)
BY_ELEMENTS = {
    "cast": gg.cast(ODD, "f16"),
    "transpose": gg.cont(gg.transpose(ODD)),
    "transpose to halves": gg.cast(gg.transpose(floats(1027, 343, 3)), "f16"),
    "transpose of bytes": gg.cont(gg.transpose(gg.new_tensor("i8", [49, 49, 440]))),
    "transpose and a row": gg.add(floats(1025, 1027), gg.transpose(ODD)),
    "wide rows of halves": gg.pad_ext(halves(1026, 1025), 1, 1, 2, 0),
    "transpose of few rows": gg.cont(gg.transpose(floats(8, 32, 4096))),
    "wide rows": gg.pad(gg.new_tensor("i8", ODD.ne), 2, 1),
    "narrow rows": gg.pad_ext_circular(floats(13, 40, 2009), 1, 1, 1, 1),
    "small planes": gg.pad(gg.new_tensor("f16", [2, 4, 70_001]), 1, 1),
    "strided loads": gg.pool_2d(floats(2048, 2050), "max", 2, 2, 2, 2, 0, 0),
    "sums of rows": gg.sum_rows(ODD),
    "sums of columns": gg.sum_rows(gg.transpose(floats(77, 301, 3))),
    "norms of columns": gg.norm(gg.transpose(floats(77, 301, 3)), 1e-5),
    "one stage of sums": gg.repeat_back(floats(2**15, 11), [2**15]),
}
IN_QUADS = {
    "in place": gg.scale_inplace(floats(1028, 1025), 3),
    "between quads": gg.sqr(gg.view_1d(EVEN, 2**20 + 4, 4)),
    "from halves": gg.cast(gg.new_tensor("f16", EVEN.ne), "i32"),
    "transpose": gg.cont(gg.transpose(floats(516, 684, 3))),
    "to halves": gg.cast(halves(*EVEN.ne), "bf16"),
    "transpose of halves": gg.cont(gg.transpose(halves(520, 680, 3))),
    "transpose, widened": gg.cast(gg.transpose(halves(520, 684, 3)), "f32"),
    "rows of halves": gg.add(halves(40, 30_001), floats(40)),
    "absent rows of halves": gg.pad_ext(halves(1030, 1025), 1, 1, 2, 0),
    "narrow rows": gg.add(floats(36, 30_001), floats(36)),
    "absent rows": gg.win_part(floats(388, 50, 50), 14),
    "absent columns": gg.pad_ext(floats(1026, 1025), 1, 1, 2, 0),
}


@pytest.mark.parametrize("name", BY_ELEMENTS)
def test_a_lane_takes_several_elements_at_once(webgpu, name):
    assert not stores_quads(webgpu, BY_ELEMENTS[name])
    assert_passes(webgpu, BY_ELEMENTS[name])


@pytest.mark.parametrize("name", IN_QUADS)
def test_rows_of_whole_quads_go_as_such(webgpu, name):
    assert stores_quads(webgpu, IN_QUADS[name])
    assert_passes(webgpu, IN_QUADS[name])


@pytest.mark.usefixtures("either_features")
@pytest.mark.parametrize(("dst_start", "src_start"), [(0, 0), (2, 6), (1, 0), (0, 3)])
def test_halves_may_start_within_a_quad_or_a_word(webgpu, dst_start, src_start):
    count = 2**20
    values = np.random.default_rng(0).normal(size=count + 8).astype(np.float16)
    whole, src = gg.tensor(np.ones_like(values)), gg.view_1d(gg.tensor(values), count, 2 * src_start)
    gg.compute(gg.add_inplace(gg.view_1d(whole, count, 2 * dst_start), src), device=webgpu.name)
    expected = np.ones_like(values)
    expected[dst_start:][:count] += values[src_start:][:count]
    np.testing.assert_array_equal(whole.numpy(), expected)


@pytest.mark.parametrize("type", CODEBOOKS)
def test_a_codebook_is_read_by_words(webgpu, type):
    for node in (
        gg.cast(gg.new_tensor(type, [1024, 256]), "f32"),
        gg.mul_mat(gg.new_tensor(type, [1024, 256]), floats(1024)),
    ):
        program = program_for(*webgpu.backend.tasks(node), 2**14)
        assert "i8" not in [each.type for each in program.operands if isinstance(each, Table)]


def test_subnormal_scales_are_kept(webgpu):
    blocks = np.random.default_rng(0).integers(0, 256, (2**13, 17), np.uint8)
    blocks[:, 0] %= 4
    tensor = gg.tensor_from_bytes(blocks.tobytes(), "mxfp4", [2**18])
    assert_same_floats(run_on(webgpu.name, gg.cast(tensor, "f32")), tensor.numpy())


def test_a_few_long_columns_stay_within_llvmpipes_loops(webgpu):
    assert webgpu.target.supports_op(gg.norm(gg.transpose(floats(8, 2**21)), 1e-5))


@pytest.mark.parametrize("type", ["f32", "i32"])
def test_the_gradient_of_a_bias_takes_two_launches(webgpu, type):
    node = gg.repeat_back(gg.new_tensor(type, [76, 4099, 3]), [76])
    assert len(webgpu.backend.tasks(node)) == 2
    assert_passes(webgpu, node)


@pytest.mark.parametrize(
    ("source", "type"),
    [
        *((each, "f32") for each in QUANTISED if TYPES[each].block > 1),
        *((each, "f16") for each in ("q4_K", "q3_K", "iq3_s", "iq1_m", "nvfp4", "tq1_0")),
        ("iq2_xs", "bf16"),
    ],
)
def test_many_blocks_are_decoded_to_the_same_bits(webgpu, source, type):
    node = gg.cast(gg.new_tensor(source, [768, 343]), type)  # the last group is not full
    assert isinstance(*webgpu.backend.tasks(node), Dequantise)
    outcome = check_case(Case.of(node), webgpu)
    assert (outcome.status, outcome.nmse) == ("passed", 0), outcome.detail


@pytest.mark.parametrize(
    ("type", "source"), [*((type, "f32") for type in ENCODERS), ("q8_0", "f16"), ("q4_1", "bf16")]
)
def test_many_blocks_are_quantised_to_the_same_bits(webgpu, type, source):
    values = hard_values(type, 5120).clip(-6e4, 6e4)[-8302:]  # the last group is not full
    values[:4, [0, 20]] = [[np.nan, 1], [1, -np.nan], [np.inf, 1], [1, -np.inf]]
    floats, whole = gg.tensor(values, source), gg.tensor(np.ones((len(values) + 16, 32)), type)
    size, before = whole.nb[1], whole.tobytes()
    node = gg.cpy(floats, gg.view_2d(whole, 32, len(values), size, 8 * size))
    assert isinstance(*webgpu.backend.tasks(node), Quantise)
    with np.errstate(invalid="ignore"):
        assert not np.isfinite(run_on(webgpu.name, node)[:4]).any()
    finite = gg.tensor(floats.numpy()[4:], type).tobytes()
    assert whole.tobytes()[12 * size :] == finite + before[-8 * size :]
    assert whole.tobytes()[: 8 * size] == before[: 8 * size]
