"""What the loose tolerance of MUL_MAT and FLASH_ATTN_EXT would let through."""

import numpy as np
import pytest

import ggmlops as gg
from support import run_on

F32_ERROR = 1e-10


def noise(*ne, seed=0):
    return np.random.default_rng([seed, *ne]).uniform(-1, 1, ne[::-1]).astype(np.float32)


def nmse(got, expected):
    assert got.shape == expected.shape
    return ((got - expected) ** 2).sum() / (expected**2).sum()


def attention(q, k, v, mask, scale):
    """In f64, with NumPy's axes: head, row, element."""
    weights = np.exp(q.astype(float) @ k.swapaxes(1, 2) * scale + mask)
    return (weights / weights.sum(axis=2, keepdims=True) @ v).swapaxes(0, 1)


@pytest.mark.parametrize(("k", "m", "n"), [(801, 270, 23), (40, 70, 400), (4200, 37, 1), (130, 2, 50)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_of_f32_has_f32_accuracy(device, k, m, n, transposed):
    a, b = noise(k, m), noise(k, n, seed=1)
    left = gg.transpose(gg.tensor(a.T.copy())) if transposed else gg.tensor(a)
    assert nmse(run_on(device, gg.mul_mat(left, gg.tensor(b))), b.astype(float) @ a.T) < F32_ERROR


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_prec_src_keeps_b_from_being_rounded(device, type):
    a, b = gg.tensor(np.round(noise(70, 40) * 64), type), noise(70, 20)
    got = run_on(device, gg.mul_mat(a, gg.tensor(b), prec_src="f32"))
    assert nmse(got, b.astype(float) @ np.round(noise(70, 40) * 64).T) < F32_ERROR


@pytest.mark.parametrize("n", [1, 20])
def test_a_nan_spoils_only_its_own_products(device, n):
    a, b = noise(21, 35), np.zeros((n, 21), np.float32)
    a[7, 0] = np.nan
    got = run_on(device, gg.mul_mat(gg.tensor(a), gg.tensor(b)))
    np.testing.assert_array_equal(got, b @ a.T)


@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (40, 700), (1, 1100), (40, 1100)])
@pytest.mark.parametrize("has_mask", [False, True])
def test_attention_of_f32_has_f32_accuracy(device, queries, keys, has_mask):
    q, k, v = noise(48, queries, 2), noise(48, keys, 2), noise(40, keys, 2)
    mask = 3 * noise(keys, queries, 2) if has_mask else 0
    node = gg.flash_attn_ext(*map(gg.tensor, (q, k, v)), gg.tensor(mask) if has_mask else None, 1)
    assert nmse(run_on(device, node), attention(q, k, v, mask, 1)) < F32_ERROR


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("type", ["f32", "f16"])
def test_wholly_masked_blocks_do_not_reach_the_result(device, queries, type):
    q, k, v = noise(32, queries, 2), noise(32, 1280, 2), noise(32, 1280, 2, seed=1)
    mask = np.zeros((queries, 1280), np.float32)
    dead = np.r_[0:256, 512:768, 1024:1280]
    mask[:, dead] = -np.inf
    expected = attention(q, k, v, mask, 0.5)
    k[:, dead] = v[:, dead] = np.nan
    node = gg.flash_attn_ext(
        gg.tensor(q), gg.tensor(k, type), gg.tensor(v, type), gg.tensor(mask, "f16"), 0.5
    )
    assert nmse(run_on(device, node), expected) < (F32_ERROR if type == "f32" else 1e-5)


@pytest.mark.parametrize(("queries", "keys"), [(1, 100), (20, 100), (1, 1100), (20, 1100)])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_wholly_masked_head_gives_zeros(device, queries, keys, has_sinks):
    q, kv = gg.tensor(noise(32, queries, 2)), gg.tensor(np.full((2, keys, 32), np.nan, np.float32))
    mask = gg.tensor(np.full((queries, keys), -np.inf, np.float32))
    node = gg.flash_attn_ext(q, kv, kv, mask, 1, sinks=gg.tensor(noise(2)) if has_sinks else None)
    np.testing.assert_array_equal(run_on(device, node), np.zeros((queries, 2, 32)))


@pytest.mark.parametrize(("queries", "keys"), [(1, 600), (20, 600), (1, 1100), (20, 1100)])
def test_scores_beyond_the_range_of_exp_pick_the_best_key(device, queries, keys):
    q, k, v = noise(32, queries, 1), noise(32, keys, 1), noise(32, keys, 1, seed=1)
    got = run_on(device, gg.flash_attn_ext(*map(gg.tensor, (q, k, v)), None, 1e6))
    assert nmse(got[:, 0], v[0, (q[0] @ k[0].T).argmax(axis=1)]) < F32_ERROR


def test_attention_with_very_long_rows(device):
    q, k, v = noise(4200, 4, 1), noise(4200, 9, 1), noise(1300, 9, 1)
    node = gg.flash_attn_ext(*map(gg.tensor, (q, k, v)), None, 0.05)
    assert nmse(run_on(device, node), attention(q, k, v, 0, 0.05)) < F32_ERROR


@pytest.mark.parametrize(("k", "m", "n"), [(400, 270, 800), (50, 2, 1100), (50, 1100, 3), (8, 2100, 2050)])
def test_a_fused_product_meets_the_right_elements(k, m, n):
    """Several blocks each way, either operand read in place, and a result large enough to be streamed."""
    a, b, bias, residual = noise(k, m), noise(k, n, seed=1), noise(m), noise(m, n, seed=2)
    node = gg.relu(gg.mul_mat(gg.tensor(a), gg.tensor(b)) + gg.tensor(bias)) + gg.tensor(residual)
    assert nmse(run_on("cpu-numba", node), np.maximum(b.astype(float) @ a.T + bias, 0) + residual) < F32_ERROR
