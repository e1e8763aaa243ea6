"""Values that models have, and that values between -1 and 1 never show: each gives the right result."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ggmlops as gg
from ggmlops import extend
from ggmlops import tensor as T
from ggmlops.checking.reference import evaluate
from ggmlops.core.types import TYPES
from ggmlops.lowering.table import shared_table
from ggmlops.quants.noise import random_blocks
from support import INTERPRETER, run_on

FEW_AND_MANY = pytest.mark.parametrize("columns", [1, 16])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_rows_within(got, want, limit=5e-4):
    """NMSE, with each row judged by its own size."""
    errors = np.square(got - want).sum(-1) / np.square(want).sum(-1)
    assert errors.max() <= limit


@FEW_AND_MANY
@pytest.mark.parametrize("type", ["f16", "q8_0"])
def test_a_product_takes_activations_beyond_f16(device, type, columns):
    weights = T(np.full((16, 32), 0.5), type)
    for value in (1e5, 2e-8):
        got = run_on(device, gg.mul_mat(weights, T(np.full((columns, 32), value))))
        assert_allclose(got, 16 * value, rtol=2e-3)


@FEW_AND_MANY
def test_an_outlier_does_not_erase_its_group(device, columns):
    weights = np.ones((16, 32))
    weights[::2, 0] = 0  # the other rows' sums are large, and must not hide these
    for outlier in (30, 1e3, 1e5):
        x = np.ones((columns, 32))
        x[:, 0] = outlier
        assert_allclose(run_on(device, gg.mul_mat(T(weights, "q8_0"), T(x)))[:, ::2], 31, rtol=2e-3)


def with_outliers(x, channels):
    """Of 1e3 to 1e5 times the rest, in rows that are scaled by 1e-8, 1 and 1e8."""
    x[..., channels] *= np.geomspace(1e3, 1e5, len(channels))
    return x * np.resize(np.float32([1e-8, 1, 1e8]), x.shape[:-1])[..., None]


@pytest.mark.parametrize("columns", [3, 7])
@pytest.mark.parametrize("type", ["q8_0", "q5_1", "q4_K", "q6_K"])
def test_bytes_keep_what_is_left_when_outliers_cancel(type, columns):
    """Each row's second half repeats its first, and the outliers there have the other sign."""
    depth, channels = 256 if "K" in type else 96, [0, 5, 40, 95]
    half = random_blocks(type, (21, depth // TYPES[type].block), np.random.default_rng(0))
    weights = gg.tensor_from_bytes(np.hstack([half, half]).tobytes(), type, [2 * depth, 21])
    x = with_outliers(normal(columns, depth), channels)
    x = np.hstack([x, np.where(np.isin(np.arange(depth), channels), -x, x)])
    got = run_on("cpu-numba", gg.mul_mat(weights, T(x)))
    assert_rows_within(got, x.astype(float) @ weights.numpy().T.astype(float))


@pytest.mark.parametrize("tokens", [1, 9])
def test_experts_ignore_the_outliers_that_their_weights_do(device, tokens):
    channels = [3, 4, 700, 863]
    values = normal(2, 20, 864)  # more than one block of a tile, and an odd number of groups
    values[..., channels] = 0
    experts, x = T(values, "q8_0"), with_outliers(normal(tokens, 1, 864), channels)
    got = run_on(device, gg.mul_mat_id(experts, T(x), T(np.tile(np.int32([0, 1]), (tokens, 1)))))
    assert_rows_within(got, np.einsum("emk,tk->tem", experts.numpy().astype(float), x[:, 0]))


@pytest.mark.parametrize(
    ("convolve", "kernel", "image", "steps"),
    [
        (gg.conv_2d_direct, (16, 8, 3, 3), (1, 8, 8, 8), ()),
        (gg.conv_2d_direct, (16, 72, 1, 1), (1, 72, 8, 8), ()),
        (gg.conv_2d, (16, 8, 3, 3), (1, 8, 8, 8), ()),
        (gg.conv_1d, (16, 8, 9), (1, 8, 44), ()),
        (gg.conv_1d_dw, (2, 1, 72), (1, 2, 90), ()),
        (gg.conv_2d_dw, (2, 1, 8, 9), (1, 2, 12, 12), ()),
        (gg.conv_3d, (16 * 4, 2, 3, 3), (4, 3, 8, 8), (4,)),
        (gg.conv_3d_direct, (16 * 4, 2, 3, 3), (4, 3, 8, 8), (1, 1, 1, 0, 0, 0, 1, 1, 1, 4, 1, 16)),
        (gg.conv_transpose_2d_p0, (72, 4, 2, 2), (1, 72, 4, 4), (2,)),
        (gg.conv_transpose_1d, (72, 8, 2), (72, 16), (2, 0, 1)),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_convolution_takes_pixels_beyond_f16(device, convolve, kernel, image, steps):
    """Each result has 72 terms."""
    for value in (1e5, 2e-8):
        node = convolve(T(np.full(kernel, 1 / 64), "f16"), T(np.full(image, value)), *steps)
        assert_allclose(gg.compute(node, device=device, fallback="error"), value * 72 / 64, rtol=2e-3)


def attend(device, k, v, mask, type="f32"):
    q = T(np.ones((len(mask), 32)))
    keys, values = (T(np.outer(each, np.ones(32)), type) for each in (k, v))
    return run_on(device, gg.flash_attn_ext(q, keys, values, T(mask), 1))


def assert_masked_keys_are_unread(device, queries, type):
    for bad in (np.nan, np.inf):
        mask = np.tile([0, -np.inf], (queries, 1))
        assert_allclose(attend(device, [0, bad], [1, bad], mask, type), 1, rtol=1e-6)
        mask[0, 1] = 0  # one query does see it
        got = attend(device, [0, 0], [1, bad], mask, type)
        assert not np.isfinite(got[0]).any()
        assert_allclose(got[1:], 1, rtol=1e-6)


@FEW_AND_MANY
@pytest.mark.parametrize("type", ["f32", "f16"])
def test_attention_reads_nothing_that_is_masked(device, columns, type):
    assert_masked_keys_are_unread(device, columns, type)


@pytest.mark.slow
def test_attention_for_a_gpu_reads_nothing_that_is_masked(clc_as_gpu):
    assert_masked_keys_are_unread(clc_as_gpu.name, 16, "f32")


@FEW_AND_MANY
def test_a_finite_mask_hides_nothing(device, columns):
    mask = np.full((columns, 2), np.finfo(np.float32).min)
    assert_allclose(attend(device, [0, 0], [0, 2], mask), 1, rtol=1e-6)


def test_soft_max_reads_nothing_that_is_masked(device):
    lowest = np.finfo(np.float32).min
    scores, mask = T([[1, np.nan, np.inf], [0, 0, 0]]), T([[0, -np.inf, -np.inf], [lowest] * 3])
    assert_allclose(run_on(device, gg.soft_max_ext(scores, mask, 1)), [[1, 0, 0], [1 / 3] * 3], rtol=1e-6)


def tenths(*shape):
    return T(np.full(shape, 0.1))


def ones(*shape):
    return T(np.ones(shape))


LONG_SUMS = {
    "pool_2d": (lambda: gg.pool_2d(tenths(1024, 1024), "avg", 1024, 1024, 1024, 1024, 0, 0), 0.1),
    "pool_1d": (lambda: gg.pool_1d(tenths(2**18), "avg", 2**18, 2**18, 0), 0.1),
    "conv_2d_dw": (lambda: gg.conv_2d_dw_direct(ones(1, 1, 512, 512), tenths(1, 512, 512)), 2**18 / 10),
    "ssm_conv": (lambda: gg.ssm_conv(tenths(1, 1, 2**18), ones(1, 2**18)), 2**18 / 10),
    "dot": (lambda: gg.mul_mat(tenths(2, 2**20), ones(2**20)), 2**20 / 10),
    "mul_mat": (lambda: gg.mul_mat(tenths(4, 2**18), ones(4, 2**18)), 2**18 / 10),
    "mean": (lambda: gg.mean(tenths(2**20)), 0.1),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_keeps_its_terms(device, name):
    if device == INTERPRETER and name != "mean":
        pytest.skip("the interpreter takes minutes over a loop this long")
    make, want = LONG_SUMS[name]
    assert_allclose(run_on(device, make()), want, rtol=5e-5)


def test_a_window_that_is_summed_in_runs(device):
    x = normal(2, 1030)
    assert_allclose(run_on(device, gg.pool_1d(T(x), "avg", 1030, 1, 0)).ravel(), x.mean(1), atol=1e-6)


NORMS = {
    "rms_norm": (gg.rms_norm, 1),
    "norm": (gg.norm, 1),
    "norm_inplace": (gg.norm_inplace, 1),
    "l2_norm": (gg.l2_norm, 1 / 64),
    "group_norm": (lambda x, eps: gg.group_norm(gg.reshape(x, [4096, 1, 1, x.ne[1]]), 1, eps), 1),
}


def assert_norm_takes_any_size(device, name):
    (normalise, size), signs = NORMS[name], np.resize([1, -1], 4096)
    for sizes, eps in (([1e18, 1, 3e38], 1e-6), ([1e-25, 1e-37, 1], 0)):
        got = run_on(device, normalise(T(np.outer(sizes, signs)), eps))
        assert_allclose(got.reshape(3, -1), np.outer([size] * 3, signs), rtol=1e-4)


@pytest.mark.parametrize("name", NORMS)
def test_squares_neither_overflow_nor_vanish(device, name):
    assert_norm_takes_any_size(device, name)


def test_squares_for_a_gpu_neither_overflow_nor_vanish(clc_as_gpu):
    assert_norm_takes_any_size(clc_as_gpu.name, "norm_inplace")


def test_a_large_group_takes_any_size(device):
    signs = np.resize([1, -1], 9000).reshape(1, 1, 9000)
    x = np.stack([size * signs for size in (1e18, 3e38, 1e-25, 1)])
    assert_allclose(run_on(device, gg.group_norm(T(x), 1, 0)), [signs] * 4, rtol=1e-4)


def test_the_gradient_of_a_norm_takes_any_size(device):
    signs = np.resize([1, -1], 4096)
    node = gg.rms_norm_back(T(np.tile(signs + 1.0, (2, 1))), T(np.outer([1e18, 1e-25], signs)), 0)
    assert_allclose(run_on(device, node), np.outer([1e-18, 1e25], np.ones(4096)), rtol=1e-4)


def test_a_large_mean_leaves_the_variance(device):
    signs = np.resize([1, -1], 4096)
    assert_allclose(run_on(device, gg.norm(T(1e6 + signs / 8), 0)), signs, rtol=1e-5)


def test_an_op_of_ones_own_keeps_nan(device, monkeypatch):
    monkeypatch.setattr(gg.registry, "_ops", dict(gg.registry._ops))
    monkeypatch.setattr(shared_table, "_kernels", dict(shared_table._kernels))

    def kernel(node):
        result, a = extend.views(node)
        x = extend.minimum(extend.maximum(a.load(extend.INDEX), -np.inf), np.inf)
        return [extend.Map(a.sizes, result.store([0, *extend.INDEX[1:]], extend.over_row("max", x)))]

    def infer(draft):
        return extend.Result("f32", [1, draft.src[0].ne[1]])

    op = extend.Op("TOP", "A test.", ("a",), infer, lambda node, a: a.max(-1, keepdims=True))
    rows = [[1, np.nan, 3], [-np.nan, 1, 2], [-3, -2, -np.inf], [-np.inf] * 3, [-1, 5, np.inf], [-1, 0, 2]]
    got = run_on(device, extend.register_op(op, kernel)(T(rows)))
    np.testing.assert_array_equal(got.ravel(), [np.nan, np.nan, -2, -np.inf, np.inf, 2])


@pytest.mark.parametrize("type", ["q8_0", "q4_0", "q5_1", "iq4_nl"])
def test_quantising_keeps_a_fault_visible(device, type):
    x = np.ones((3, 32))
    x[:2, 20] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        got = run_on(device, gg.cast(T(x), type))
    assert not np.isfinite(got[:2]).any()
    assert_allclose(got[2], 1, rtol=1e-2)


def test_rope_keeps_its_angles_in_a_long_context(device):
    if device == INTERPRETER:
        pytest.skip("the interpreter's fma rounds twice")
    positions, factors = np.int32([131071, 2**24 - 1]), np.linspace(1, 8, 32, dtype=np.float32)
    node = gg.rope_ext(T(np.tile([1.0, 0], (2, 1, 32))), T(positions), T(factors), 64, freq_base=5e5)
    angles = np.outer(positions, 5e5 ** (np.arange(32) / -32) / factors)
    assert_allclose(run_on(device, node).view(np.complex64)[:, 0], np.exp(1j * angles), atol=2e-6)


def test_a_large_first_value_leaves_a_groups_mean(device):
    x = np.stack([normal(9000), 1e6 + normal(9000)])[:, None, None]
    x[0, 0, 0, [0, 1]] = 1e5, -1e5
    want = (x - x.mean(-1, float, keepdims=True)) / x.std(-1, float, keepdims=True)
    assert_allclose(run_on(device, gg.group_norm(T(x), 1, 0)), want, rtol=1e-4, atol=2e-7)


@pytest.mark.parametrize("eps", [0, 1e-6, 0.5])
def test_many_rounds_of_mixing_keep_their_factors_in_range(device, eps):
    """Three streams have only the first to mix with, which can never be balanced."""
    logits = np.full((4, 4), -1000.0)
    logits[:, 0] = logits[0] = 0
    mixes = gg.tensor(np.concatenate([np.zeros(8), logits.flat])[None])
    node = gg.dsv4_hc_comb(mixes, gg.tensor(np.ones(3)), gg.tensor(np.zeros(24)), eps, 300)
    assert_allclose(run_on(device, node), evaluate([node])[0].reshape(node.shape), atol=1e-5)
