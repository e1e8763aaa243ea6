"""cuda-torch's quantised products. A GPU runs mmvq and mmq; without one they are only compiled."""

from dataclasses import replace

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.checking.reference import evaluate, nmse
from ggmlops.core.types import QUANTISED, TYPES
from ggmlops.ops.common.samples import windowed
from ggmlops.quants.noise import random_blocks
from ggmlops.runtime.discovery import open_device
from support import INTERPRETER, need_device, need_module, run_on

F16_ERROR = 2e-6  # in NMSE: weights, their scales and the activations are each rounded to 11 bits


@pytest.fixture
def cuda():
    return need_device("cuda-torch")


@pytest.fixture
def gpu(cuda):
    if cuda == INTERPRETER:
        pytest.skip("needs an NVIDIA GPU")
    return cuda


def weights(type, *ne, seed=0):
    shape = (*ne[:0:-1], ne[0] // TYPES[type].block)
    return gg.tensor_from_bytes(random_blocks(type, shape, np.random.default_rng(seed)).tobytes(), type, ne)


def noise(*ne, seed=1):
    return gg.tensor(np.random.default_rng(seed).normal(size=ne[::-1]))


def assert_right(device, *nodes):
    for got, want in zip(gg.compute(nodes, device=device, fallback="error"), evaluate(nodes), strict=True):
        assert nmse(got, want) < F16_ERROR


@pytest.mark.parametrize("type", QUANTISED)
def test_every_type_with_few_columns_and_with_many(gpu, type):
    a = weights(type, 4864 + 3 * max(TYPES[type].block, 32), 37)
    assert_right(gpu, *(gg.mul_mat(a, noise(a.ne[0], n)) for n in (1, 3, 7, 150)))


@pytest.mark.parametrize("type", ["q4_K", "q6_K", "mxfp4"])
@pytest.mark.parametrize("columns", [1, 2, 3, 9, 33, 300])
def test_views_and_batches_on_real_values(gpu, type, columns):
    for a, b in [
        (windowed(type, [768, 131, 2]), windowed("f16", [768, columns, 4, 2])),
        (gg.new_tensor(type, [4096, 260]), gg.new_tensor("f32", [4096, columns])),
    ]:
        outcome = check_case(Case.of(gg.mul_mat(a, b)), open_device(gpu))
        assert outcome.status == "passed", outcome.detail


@pytest.mark.parametrize("tokens", [1, 5, 40, 700])
def test_experts(gpu, tokens):
    ids = np.random.default_rng(0).permuted(np.tile(np.arange(12, dtype=np.int32), (tokens, 1)), axis=1)
    assert_right(
        gpu, gg.mul_mat_id(weights("q4_K", 512, 70, 12), noise(512, 1, tokens), gg.tensor(ids[:, :3]))
    )


def gated_experts(type, ids):
    x = noise(256, 1, ids.ne[1])
    made = [
        weights("q4_K", 256, 21, 12, seed=seed) if type == "q4_K" else noise(256, 21, 12, seed=seed)
        for seed in (2, 3)
    ]
    return gg.swiglu_split(*(gg.mul_mat_id(each, x, ids) for each in made))


@pytest.mark.parametrize("type", ["q4_K", "f32"])
def test_the_gates_and_values_of_few_experts_share_a_launch(cuda, type):
    ranked = gg.tensor(np.array([[11, -1, 4, 99], [0, 7, 11, 99]], np.int32))
    node = gated_experts(type, gg.view_2d(ranked, 3, 2, ranked.nb[1], 0))
    assert_right(cuda, node)
    assert len(gg.plan(node, cuda)._schedule.steps) == 1
    with pytest.raises(gg.GraphError, match="99"):
        run_on(cuda, gated_experts(type, ranked))


def test_experts_chosen_by_other_ids_share_no_launch(cuda):
    a, x = weights("q4_K", 256, 21, 12), noise(256, 1, 1)
    first, second = (gg.mul_mat_id(a, x, gg.tensor(np.array([ids], np.int32))) for ids in ([1, 2], [3, 4]))
    assert_right(cuda, gg.swiglu_split(first, second))


def gated(type, k, m, n):
    x = noise(k, n)
    return gg.swiglu_split(*(gg.mul_mat(weights(type, k, m, seed=seed), x) for seed in (2, 3))) + noise(m)


@pytest.mark.parametrize(
    ("k", "m", "columns"), [(256, 150_001, 13), (4096, 9001, 16), (4352, 9001, 8), (4352, 9001, 1)]
)
def test_more_tiles_than_a_block_holds_the_sums_of(gpu, k, m, columns):
    assert_right(gpu, gated("q4_0", k, m, columns))


@pytest.mark.parametrize("columns", [1, 6])
def test_products_of_other_types_and_heights_side_by_side(gpu, columns):
    x = noise(1024, columns)
    kinds = [("q4_K", 9000), ("q6_K", 30), ("iq3_s", 500)]
    assert_right(gpu, *(gg.mul_mat(weights(type, 1024, m), x) + noise(m) for type, m in kinds))


@pytest.mark.parametrize(
    ("k", "columns", "launches"), [(512, 1, 1), (512, 11, 1), (4096, 8, 1), (4096, 11, 2), (512, 20, 3)]
)
def test_a_gate_and_its_value_share_a_launch_for_few_columns(cuda, k, columns, launches):
    node = gated("q5_K", k, 21, columns)
    assert_right(cuda, node)
    assert len(gg.plan(node, cuda)._schedule.steps) == launches


def test_products_of_one_input_stand_together_and_pack_it_once(cuda):
    x = noise(256, 20)
    products = [gg.mul_mat(weights("q4_0", 256, 9, seed=seed), x) for seed in range(3)]
    nodes = [gg.rms_norm(each, 1e-6) for each in products]
    assert_right(cuda, *nodes)
    steps = gg.plan(nodes, cuda)._schedule.steps
    assert [step.nodes[-1] for step in steps] == [products[0], *products, *nodes]


def test_an_input_that_changes_between_its_products_is_packed_again(cuda):
    a, x = weights("q4_0", 256, 9), gg.cont(noise(256, 20))
    assert_right(cuda, gg.mul_mat(a, x), gg.mul_mat(a, gg.reshape(gg.scale_inplace(x, 3), x)))


@pytest.mark.parametrize("columns", [1, 20])
def test_weights_beyond_f16(cuda, columns):
    large = gg.tensor(np.full((3, 64), 127 * 2.0**12), "q8_0")
    tiny = gg.tensor_from_bytes(bytes([60, *[0x22] * 16]) * 6, "mxfp4", [64, 3])  # each is 2**-67
    for a, each in ((large, 127 * 2.0**12), (tiny, 2.0**-67)):
        np.testing.assert_array_equal(
            run_on(cuda, gg.mul_mat(a, gg.tensor(np.ones((columns, 64))))), 64 * each
        )


@pytest.mark.parametrize("type", ["q4_K", "q6_K", "q8_0", "iq2_xs"])
def test_one_column_keeps_the_precision_of_f32(cuda, type):
    node = gg.mul_mat(weights(type, 768, 20), noise(768))
    assert nmse(run_on(cuda, node), *evaluate([node])) < 1e-12


@pytest.mark.parametrize("columns", [1, 2, 20])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_reaches_its_column(cuda, columns, value):
    x = np.ones((columns, 64))
    x[0, 37] = value
    got = run_on(cuda, gg.mul_mat(gg.tensor(np.full((3, 64), 127), "q8_0"), gg.tensor(x)))
    np.testing.assert_array_equal(got, 127 * x.sum(1, keepdims=True).repeat(3, 1))


def test_weights_that_the_same_run_has_just_written(gpu):
    given = gg.new_tensor("f32", [4096, 512], "given")
    plan = gg.plan(gg.mul_mat(gg.cast(given, "q8_0"), gg.tensor(np.ones(4096))), gpu, fallback="error")
    for value in (127, -254, 0):
        np.testing.assert_array_equal(plan.run(given=np.full((512, 4096), value)), 4096 * value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "types"), [(90, QUANTISED), *((sm, ["q8_0", "f8_e4m3"]) for sm in (75, 80, 89, 120))]
)
def test_the_kernels_compile_and_fit(architecture, types):
    need_module("cuda.bindings.nvrtc")
    from ggmlops_cuda_torch import backend
    from ggmlops_cuda_torch.kernels import mmq, mmvq, nvrtc, pack

    target = need_module("other_gpus").gpu(architecture)

    def tasks(type, columns, k=4096):
        return backend.tasks(gg.mul_mat(gg.new_tensor(type, [k, 4096]), gg.new_tensor("f32", [k, columns])))

    _, few = tasks("q8_0", 16, 8192)
    packing, many = tasks("q8_0", 512)
    ids = gg.new_tensor("i32", [2, 1])
    experts = gg.mul_mat_id(gg.new_tensor("q4_K", [512, 64, 8]), gg.new_tensor("f32", [512]), ids)
    programs = [
        *(mmvq.program(tasks(type, 1), [16], target)[0] for type in types),
        mmvq.program([replace(few, second_a=few.a.operand), tasks("q6_K", 16, 8192)[1]], [2, 16], target)[0],
        mmq.program(many, target, 2),
        mmq.program(tasks("q4_K", 32)[1], target, 16),
        *(mmvq.program(tasks("q5_K", columns), [16], target)[0] for columns in (3, 8)),
        pack.program(packing),
        mmvq.program(backend.tasks(experts), [16], target)[0],
    ]
    for program in programs:
        assert program.shared_bytes <= target.shared_bytes
        assert nvrtc.machine_code(program.source, target).startswith(b"\x7fELF")


@pytest.mark.parametrize("type", ["f32", "f16", "q8_0"])
def test_a_small_result_of_long_sums_is_shared_out(type):
    """In the interpreter too."""
    device = open_device(need_device("cuda-torch"))
    columns = gg.new_tensor("f32", [1024, 3, 4])
    nodes = [gg.out_prod(gg.new_tensor(type, [32, 1024, 2]), gg.transpose(columns))]
    nodes += [gg.mul_mat(gg.new_tensor(type, [1024, 5, 2]), columns)] * (type != "q8_0")
    for node in nodes:
        assert device.backend.tasks(node)[-2].dst.sizes[3] == 4
        outcome = check_case(Case.of(node), device, large=True)
        assert outcome.status == "passed", outcome.detail
