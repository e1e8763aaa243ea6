"""Kernels on quantised types, bit for bit against NumPy, which is held to ggml in test_quants."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.checking.reference import evaluate, nmse
from ggmlops.core.types import QUANTISED, TYPES, WRITTEN
from ggmlops.lowering import matmul
from ggmlops.runtime.discovery import open_device
from ggmlops.runtime.task import scratch_end
from ggmlops_cpu_numba import backend as cpu_backend
from quant_data import any_bytes, assert_same_floats, hard_values
from support import INTERPRETER, need_device, run_on


@pytest.mark.parametrize("type", QUANTISED)
@pytest.mark.slow
def test_any_bytes_decode_exactly(device, type):
    blocks = gg.tensor_from_bytes(any_bytes(type, 2**14), type, [2**14])
    assert_same_floats(run_on(device, gg.cast(blocks, "f32")), blocks.numpy())


@pytest.mark.parametrize("type", WRITTEN)
@pytest.mark.slow
def test_quantising_gives_the_same_bits(device, type):
    values = hard_values(type, 256)
    target = gg.tensor(np.ones_like(values), type)
    run_on(device, gg.cpy(gg.tensor(values), target))
    np.testing.assert_array_equal(*(bytearray(x.tobytes()) for x in (target, gg.tensor(values, type))))


@pytest.mark.slow
@pytest.mark.parametrize("type", ["q8_0", "q4_0", "q4_1"])
def test_a_value_that_is_not_finite_spoils_its_whole_block(device, type):
    values = np.ones((8, 32), np.float32)
    values[range(8), [3] * 4 + [20] * 4] = [np.nan, -np.nan, np.inf, -np.inf] * 2
    with np.errstate(invalid="ignore"):
        assert not np.isfinite(run_on(device, gg.cast(gg.tensor(values), type))).any()


def test_the_scale_of_iq4_nl_is_summed_in_order(device):
    """Another order changes about one scale in 5,000."""
    values = np.random.default_rng(0).uniform(-1, 1, (64 if device == INTERPRETER else 50_000, 32))
    target = gg.tensor(np.ones_like(values), "iq4_nl")
    run_on(device, gg.cpy(gg.tensor(values), target))
    assert target.tobytes() == gg.tensor(values, "iq4_nl").tobytes()


@pytest.mark.parametrize("type", QUANTISED)
@pytest.mark.slow
def test_each_type_is_read_at_any_index(type):
    """CUDA's product with one column gives each element a column of its own."""
    node = gg.mul_mat(gg.new_tensor(type, [512, 3]), gg.new_tensor("f32", [512]))
    outcome = check_case(Case.of(node), open_device(need_device("cuda-torch")))
    assert outcome.status == "passed" and outcome.nmse < 1e-10


@cache
def cpu_without_amx():
    info = open_device("cpu-numba").info
    return cpu_backend.connect(replace(info, capabilities=replace(info.capabilities, has_tensor_cores=False)))


def assert_multiplies(device, type, length, rows, *columns):
    node = gg.mul_mat(gg.new_tensor(type, [length, rows]), gg.new_tensor("f32", [length, *columns]))
    outcome = check_case(Case.of(node), device)
    assert outcome.status == "passed", outcome.detail


@pytest.mark.slow
@pytest.mark.parametrize("columns", [1, 26])
@pytest.mark.parametrize("type", QUANTISED)
def test_each_type_is_multiplied_on_the_cpu(type, columns):
    for device in (open_device("cpu-numba"), cpu_without_amx()):
        assert_multiplies(device, type, 1024 + 3 * max(TYPES[type].block, 32), 37, columns)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("type", "columns"), [("q4_K", 2), ("q5_1", 7), ("q5_1", 11), ("f16", 11), ("f32", 4)]
)
def test_a_few_columns_share_long_rows_on_the_cpu(type, columns):
    assert_multiplies(cpu_without_amx(), type, 2**14 + 3 * max(TYPES[type].block, 11), 37, columns)


@pytest.mark.slow
@pytest.mark.parametrize("type", ["q8_0", "f16", "bf16"])
def test_a_product_in_several_pieces_along_each_axis_on_the_cpu(type):
    assert_multiplies(open_device("cpu-numba"), type, 1120 if type == "q8_0" else 301, 530, 275)


@pytest.mark.parametrize(("columns", "length"), [(3, 256), (26, 256), (26, 1536), (3, 2**15)])
@pytest.mark.parametrize("shared", ["mean", "values"])
def test_what_the_weights_cancel_leaves_the_rest_on_the_cpu(shared, columns, length):
    """In a long row, the halves lie in pieces that are multiplied apart."""
    random = np.random.default_rng(0)
    half = gg.tensor(random.uniform(-1, 1, (40, length // 2)), "q8_0").numpy()
    large = 1e3 if shared == "mean" else np.tile(random.normal(0, 100, (columns, length // 2)), 2)
    x = random.normal(large, 1, (columns, length))
    x[0] = random.normal(size=length)
    node = gg.mul_mat(gg.tensor(np.hstack([half, -half]), "q8_0"), gg.tensor(x, "f32"))
    for got, wanted in zip(gg.compute(node), evaluate([node])[0].reshape(columns, 40), strict=True):
        assert nmse(got, wanted) < 5e-4


def test_the_errors_of_values_that_repeat_do_not_add_up_on_the_cpu():
    random, feature = np.random.default_rng(0), np.arange(4096) < 512
    x = np.tile((feature - feature.mean()) / feature.std(), (26, 1))
    node = gg.mul_mat(gg.tensor(random.uniform(0, 1, (64, 4096)), "q8_0"), gg.tensor(x))
    assert nmse(gg.compute(node), evaluate([node])[0]) < 5e-4


@pytest.mark.parametrize(("type", "columns"), [("q8_0", 1), ("q4_K", 3), ("q8_0", 26)])
def test_large_weights_beside_an_outlier_do_not_magnify_its_rounding_on_the_cpu(type, columns):
    random = np.random.default_rng(0)
    weights, x = random.normal(size=(64, 4096)), random.normal(size=(columns, 4096))
    weights[:, 97:128] *= 10
    x[:, 96] = 50
    node = gg.mul_mat(gg.tensor(weights, type), gg.tensor(x, "f32"))
    assert nmse(gg.compute(node), evaluate([node])[0]) < 5e-4


def test_two_operands_of_f16_are_not_rounded_on_the_cpu():
    a, b = (gg.tensor(np.tile(np.repeat([2047, x], 32), (64, 1)), "f16") for x in (-2040, 2040))
    np.testing.assert_allclose(gg.compute(gg.mul_mat(a, b)), 32 * (2047**2 - 2040**2), rtol=1e-4)


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_narrow_weights_keep_their_bits_and_their_infinities_on_the_cpu(type):
    values, x = np.random.default_rng(0).uniform(0.5, 1, (2, 64, 70))
    node = gg.mul_mat(gg.tensor(values, type), gg.tensor(x))
    assert nmse(gg.compute(node), evaluate([node])[0]) < 1e-9
    values[5, 9] = np.inf
    assert set(gg.compute(gg.mul_mat(gg.tensor(values, type), gg.tensor(x)))[:, 5]) == {np.inf}


@pytest.mark.parametrize("length", [64, 256])
@pytest.mark.parametrize(("type", "scales"), [("mxfp4", 1), ("nvfp4", 4)])
def test_the_cpus_products_read_every_scale_of_one_byte(type, scales, length):
    blocks = np.full((256, length // TYPES[type].block, TYPES[type].size), 0x11, np.uint8)  # each level is 1
    blocks[:, :, :scales] = 0
    blocks[:, 0, :scales] = np.arange(256)[:, None]
    weights = gg.tensor_from_bytes(blocks.tobytes(), type, [length, 256])
    column = np.eye(length)[0] * 127 / 128
    got = gg.compute(gg.mul_mat(weights, gg.tensor(column)))
    np.testing.assert_allclose(got, weights.numpy()[:, 0] * column[0], rtol=1e-6, atol=1e-40)


def test_a_product_in_several_panels():
    a, b = gg.new_tensor("q8_0", [4096, 600, 2]), gg.new_tensor("f32", [4096, 5, 2])
    node = gg.mul_mat(a, b, prec_src="f32")
    tasks = matmul.mul_mat(node)
    assert len(tasks) == 6 and scratch_end(tasks) <= 8 * 2**20
    outcome = check_case(Case.of(node), open_device("cpu-numba"))
    assert outcome.status == "passed" and outcome.nmse < 1e-10


def test_full_precision_keeps_large_activations(device):
    weights, large = gg.tensor(np.full((3, 32), 127), "q8_0"), gg.tensor(np.full((9, 32), 2.0**20))
    assert set(run_on(device, gg.mul_mat(weights, large, prec_src="f32")).flat) == {127 * 2**25}


def test_a_codebook_survives_fusion(device):
    values = hard_values("iq4_nl", 8)[:8]
    weights = gg.tensor(values, "iq4_nl")
    doubled = gg.get_rows(weights, gg.tensor([5, 1])) * 2
    np.testing.assert_array_equal(run_on(device, doubled), weights.numpy()[[5, 1]] * 2)


@pytest.mark.parametrize(("type", "index", "shown"), [("f16", -1, -1), ("q8_0", 2**32, 2**31 - 1)])
def test_set_rows_reports_an_index_out_of_range(device, type, index, shown):
    cache, rows = gg.tensor(np.zeros((3, 32)), type), gg.tensor(np.full((2, 32), 127.0))
    with pytest.raises(gg.GraphError, match=f"the index {shown} is outside the 3 rows"):
        run_on(device, gg.set_rows(cache, rows, gg.tensor([index, 1], "i64")))
    assert cache.numpy()[:, 0].tolist() == [0, 127, 0]


def test_quantising_to_an_unwritten_type_is_refused():
    values, target = gg.new_tensor("f32", [256, 1]), gg.new_tensor("q4_K", [256, 1])
    for build in (gg.cpy, lambda b, a: gg.set_rows(a, b, gg.tensor([0]))):
        with pytest.raises(gg.GraphError, match="cannot quantise to q4_K"):
            build(values, target)


def test_attention_over_a_cache_that_is_mostly_unused(device):
    """The unused end of the cache decodes to NaN."""
    random, keys = np.random.default_rng(0), 1600
    used = gg.tensor(random.uniform(-1, 1, (600, 32)), "q8_0")
    cache = gg.tensor_from_bytes(used.tobytes().ljust(keys * 34, b"\xff"), "q8_0", [32, keys])
    q, bias = gg.tensor(random.uniform(-1, 1, (1, 32))), np.where(np.arange(keys) < 40, 0, -np.inf)
    got = run_on(device, gg.flash_attn_ext(q, cache, cache, gg.tensor(bias, "f16"), 1))
    (want,) = evaluate([gg.flash_attn_ext(q, used, used, gg.tensor(bias[:600], "f16"), 1)])
    assert nmse(got, want) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(("k", "v", "size"), [("q8_0", "q4_1", 128), ("q4_K", "f16", 256)])
def test_few_queries_read_a_quantised_cache_in_place_on_the_cpu(k, v, size):
    sources = [("f32", [size, 2, 4]), (k, [size, 700, 2]), (v, [size, 700, 2]), ("f16", [700, 2])]
    node = gg.flash_attn_ext(*(gg.new_tensor(*each) for each in sources), 0.1)
    assert cpu_backend.scratch_bytes(node) == 0
    outcome = check_case(Case.of(node), open_device("cpu-numba"))
    assert outcome.status == "passed" and outcome.nmse < 1e-10, outcome.detail


def test_attention_reports_a_listed_row_out_of_range(device):
    q, cache, mask = (gg.tensor(np.ones(shape)) for shape in ((1, 8), (3, 8), (1, 2)))
    with pytest.raises(gg.GraphError, match="the index 3 is outside the 3 rows"):
        run_on(device, gg.flash_attn_ext_rows(q, cache, cache, mask, gg.tensor([0, 3]), 1))
