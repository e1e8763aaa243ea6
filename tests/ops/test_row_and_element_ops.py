"""Activations, gated units, norms, SOFT_MAX, CONCAT and GET_ROWS against written-out values."""

import math
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ggmlops as gg
from ggmlops.core.reference import expected
from support import INTERPRETER, iota, run_on

INF, NAN = math.inf, math.nan


def floats(values):
    return gg.tensor(values, "f32")


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("floor", [-INF, -3, -1, 0, 0, 1, 8388609, NAN]),
        ("ceil", [-INF, -2, 0, 0, 1, 2, 8388609, NAN]),
        ("round", [-INF, -3, -1, 0, 0, 2, 8388609, NAN]),
        ("trunc", [-INF, -2, 0, 0, 0, 1, 8388609, NAN]),
        ("sgn", [-1, -1, -1, 0, 1, 1, 1, 0]),
        ("step", [0, 0, 0, 0, 1, 1, 1, 0]),
        ("relu", [0, 0, 0, 0, 0.49999997, 1.5, 8388609, NAN]),
    ],
)
def test_exact_functions(device, name, want):
    x = floats([-INF, -2.5, -0.5, 0, 0.49999997, 1.5, 8388609, NAN])
    assert_array_equal(run_on(device, getattr(gg, name)(x)), np.float32(want))


@pytest.mark.parametrize(
    ("name", "at_one"),
    [("gelu", 0.841192), ("gelu_erf", 0.8413447), ("gelu_quick", 0.8457958), ("silu", 0.7310586)],
)
def test_activations_reach_their_limits(device, name, at_one):
    got = run_on(device, getattr(gg, name)(floats([-INF, -1e30, 0, 1, 1e30, INF, NAN])))
    assert_allclose(got, [0, 0, 0, at_one, 1e30, INF, NAN], rtol=1e-6)


def test_sub_ops_keep_ggmls_words():
    x = gg.new_tensor("f32", [4])
    assert (gg.gelu_erf(x).op.group, gg.gelu_erf(x).op_params[0]) == ("UNARY", 16)
    assert gg.glu(x, "swiglu", True).op_params[:2] == (2, 1)
    assert gg.swiglu_oai(x, x, 0.5, 2).op_params[:4] == (3, 0, 1056964608, 1073741824)
    assert gg.xielu(x, 4, 20, 0.5, 1e-7).op_params[:5] == (17, 1083217071, 1101004800, 1056964608, 869711765)
    assert struct.unpack("f", struct.pack("i", gg.leaky_relu(x, 0.25).op_params[0])) == (0.25,)


def test_gated_units(device):
    row = floats([-1, 2, 3, -4, 9])  # an odd element at the end belongs to neither half
    assert_array_equal(run_on(device, gg.reglu(row)), [0, -8])
    assert_array_equal(run_on(device, gg.reglu_swapped(row)), [-3, 0])
    gate, value = floats([0, 9]), floats([1, -9])
    assert_allclose(run_on(device, gg.swiglu_clamp(gate, value, 1)), [0, -0.7310586], rtol=1e-6)
    assert_allclose(run_on(device, gg.swiglu_oai(gate, value, 0, 3)), [0, -3], rtol=1e-6)


def test_norms(device):
    assert_allclose(run_on(device, gg.norm(floats([[1, 3], [9, 1]]), 0)), [[-1, 1], [1, -1]], rtol=1e-6)
    assert_array_equal(run_on(device, gg.norm(floats([1000.1] * 77), 1e-6)), 0)
    assert_allclose(run_on(device, gg.rms_norm(floats([1, -7]), 0)), [0.2, -1.4], rtol=1e-6)
    for n in (33, 132, 260):
        assert_allclose(run_on(device, gg.rms_norm(floats([1] * n), 0)), 1, rtol=1e-6)


def test_soft_max_loses_no_part_of_a_row(device):
    one = np.eye(1, 1024, 1000)
    assert_array_equal(run_on(device, gg.soft_max(floats(one * 200))), one)


def test_soft_max_with_a_mask_slopes_and_sinks(device):
    mask = floats([[0, -INF], [-INF, -INF]])
    assert_array_equal(run_on(device, gg.soft_max_ext(iota(2, 2), mask, 1)), [[1, 0], [0, 0]])
    assert np.isnan(run_on(device, gg.soft_max(floats([0, NAN, 1])))).all()

    # Three heads have the slopes 1/4, 1/16 and 1/2, so the second key weighs 2**4, 2 and 2**8.
    scores, mask = floats(np.zeros((3, 1, 2))), floats([0, 16 * math.log(2)])
    got = run_on(device, gg.soft_max_ext(scores, mask, 1, 4, sinks=floats([0, -INF, math.log(43)])))
    assert_allclose(got[:, 0], [[1 / 18, 16 / 18], [1 / 3, 2 / 3], [1 / 300, 256 / 300]], rtol=1e-5)


def test_concat(device):
    a = iota(2, 2)
    assert_array_equal(run_on(device, gg.concat(a, gg.transpose(a), 0)), [[0, 1, 0, 2], [2, 3, 1, 3]])
    assert_array_equal(run_on(device, gg.concat(iota(2), floats([7, 8]), 1)), [[0, 1], [7, 8]])


def test_get_rows(device):
    got = run_on(device, gg.get_rows(iota(2, 3, type="f16"), gg.tensor([2, 0, 2])))
    assert got.dtype == np.float32
    assert_array_equal(got, [[4, 5], [0, 1], [4, 5]])
    assert_array_equal(run_on(device, gg.get_rows(iota(1, 2, 2), gg.tensor([[1], [0]]))), [[[1]], [[2]]])


def test_an_index_out_of_range_raises_and_the_plan_lives_on(device):
    table, ids = iota(2, 3), gg.new_tensor("i32", [2], "ids")
    rows = gg.set_name(gg.get_rows(table, ids), "tokens")
    total = gg.get_rows(table, gg.tensor([0, 0])) + rows
    plan = gg.plan(total, device=device, fallback="error")
    for index in (3, -1, 2**31 - 1, -(2**31)):
        with pytest.raises(gg.GraphError, match=f"GET_ROWS 'tokens'.* index {index} is outside the 3 rows"):
            plan.run(ids=np.int32([1, index]))
    assert_array_equal(plan.run(ids=np.int32([2, 0])), [[4, 6], [0, 2]])

    plan.launch(ids=np.int32([5, 0]))
    plan.launch(ids=np.int32([0, 0]))  # a good launch does not hide the bad one before it
    with pytest.raises(gg.GraphError, match="index 5"):
        plan.output(total)


def test_no_index_fits_an_empty_table(device):
    with pytest.raises(gg.GraphError, match="index 0 is outside the 0 rows"):
        run_on(device, gg.get_rows(floats(np.zeros((0, 2))), gg.tensor([0])))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a: gg.unary(a, "gleu"), "did you mean 'gelu'"),
        (lambda a: gg.glu(a, "add"), "unknown GLU op 'add'"),
        (lambda a: gg.relu(gg.cast(a, "i32")), "must be of type f32, f16, bf16"),
        (lambda a: gg.swiglu_split(a, gg.transpose(a)), "one type and shape"),
        (lambda a: gg.norm(a, -1), "eps must not be negative"),
        (lambda a: gg.soft_max_ext(a, None, 1, 8), "needs a mask"),
        (lambda a: gg.soft_max_ext(a, iota(4, 2), 1), r"mask must have ne \[4,3 or more\]"),
        (lambda a: gg.soft_max_ext(a, None, 1, sinks=iota(2)), r"sinks must have ne \[1\]"),
        (lambda a: gg.concat(a, iota(4, 2), 0), r"may differ only in ne\[0\]"),
        (lambda a: gg.concat(a, a, 4), "dim must be 0, 1, 2 or 3"),
        (lambda a: gg.get_rows(a, iota(2)), "b must be of type i32"),
        (lambda a: gg.get_rows(a, iota(2, 2, type="i32")), r"needs b of ne \[N,1,1\]"),
    ],
)
def test_invalid_nodes_name_the_cause(build, message):
    with pytest.raises(gg.GraphError, match=message):
        build(iota(4, 3))


def test_only_a_near_tie_has_two_right_roundings():
    # The first product is 1e-13 below the tie 34.875, and in f32 it is the tie itself.
    node = gg.geglu_erf_split(gg.tensor([7.75, 7.75], "bf16"), gg.tensor([4.5, 4], "bf16"))
    sources = [source.numpy().reshape(1, 1, 1, 2) for source in node.src]
    for got, want in (([35, 31], [35, 31]), ([34.75, 31], [34.75, 31]), ([35.25, 30.875], [34.75, 31])):
        rounded = expected(node, sources, np.array(got, sources[0].dtype).reshape(1, 1, 1, 2))
        assert rounded.ravel().tolist() == want


def test_a_long_row_keeps_its_small_terms(device):
    """Added one by one to the first, each of the others would round to nothing."""
    if device == INTERPRETER:
        pytest.skip("too large to emulate")
    row = np.full(2**22, math.log(2.0**-25), np.float32)
    row[:16] = 0
    assert_allclose(run_on(device, gg.soft_max(floats(row)))[0], 1 / (16 + 2**-3), rtol=1e-4)
