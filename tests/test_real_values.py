"""Values that models have, and that values between -1 and 1 never show: each gives the right result."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ggmlops as gg
from ggmlops import tensor as T
from ggmlops.quants.noise import random_blocks
from ggmlops.types import TYPES
from support import run_on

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
