"""The kinds of values that `check` draws, and the judge of rows, on kernels in NumPy with planted faults."""

from dataclasses import replace

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case, from_record, samples
from ggmlops.checking.check import check_case
from ggmlops.checking.fixture import Fixture
from ggmlops.checking.judge import judge
from ggmlops.checking.shrink import Shrinker
from ggmlops.checking.values import KINDS, MIXED, UNREAD, kinds_for
from ggmlops.core.reference import expected
from ggmlops.core.types import QUANTISED
from ggmlops.interop.own_ops import NumpyBackend, NumpyDevice
from ggmlops.quants import decode
from ggmlops.runtime.backend import YES, Capabilities, DeviceInfo
from ggmlops.runtime.discovery import open_device

F32, F16 = np.float32, np.float16


class Planted(NumpyBackend):
    """It runs `kernel(node, *sources)` in place of every op's reference."""

    def __init__(self, kernel, name="planted", is_real_ggml=False):
        super().__init__()
        self.kernel = kernel
        self.name = name
        self.is_real_ggml = is_real_ggml
        self.binds = 0

    def supports_op(self, node, which=None):
        return YES

    def discover(self):
        yield DeviceInfo(self.name, self.name, "0", "a test", "cpu", Capabilities())

    def connect(self, info):
        return PlantedDevice(self, info)


class PlantedDevice(NumpyDevice):
    def bind(self, steps):
        self.backend.binds += 1
        return super().bind(steps)

    def _call(self, call):
        node = call.node
        op = replace(node.op, reference=lambda _, *sources: self.backend.kernel(node, *sources))
        super()._call(replace(call, node=replace(node, op=op)))


def right(node, *sources):
    return node.op.reference(node, *sources)


def checked(node, kernel, against=None, **options):
    return check_case(Case.of(node), Planted(kernel, **options).open(), against)


def product(type, k=64, m=16, n=16):
    return gg.mul_mat(gg.new_tensor(type, [k, m]), gg.new_tensor("f32", [k, n]))


def attention(queries):
    q, k, v = (gg.new_tensor(*each) for each in (("f32", [16, queries]), *[("f16", [16, 30])] * 2))
    return gg.flash_attn_ext(q, k, v, gg.new_tensor("f16", [30, queries]), 0.25)


def through_f16(node, a, b):
    return right(node, a, b.astype(F16).astype(float))


def flushes_to_f16(node, a, b):
    return right(node, a, np.where(abs(b) < 1, b.astype(F16), b))


def scaled_into_f16(node, a, b):
    scale = 2 ** np.ceil(np.log2(abs(b).max(3, keepdims=True)) - 15)
    return through_f16(node, a, b / scale) * scale


def in_8_bits(b):
    groups = b.reshape(-1, 32)
    step = abs(groups).max(1, keepdims=True) / 127
    return (np.round(groups / step) * step).reshape(b.shape)


def through_8_bits(node, a, b):
    return right(node, a, in_8_bits(b))


def outliers_apart(node, a, b):
    rest = b - in_8_bits(b)
    groups = abs(b).reshape(-1, 32)
    has_outlier = (groups.max(1) > 8 * np.median(groups, axis=1)).repeat(32).reshape(b.shape)
    return right(node, a, in_8_bits(b) + np.where(has_outlier, rest, 0))


def drops_outliers(node, a, b):
    return right(node, a, np.where(abs(b) > 100, 0, b))


def reads_masked_values(node, q, k, v, mask):
    return right(node, q, k, v, mask) + 0 * v.sum()


def lowest_is_masked(node, q, k, v, mask):
    return right(node, q, k, v, np.where(mask < -1e38, -np.inf, mask))


def one_f32_sum(node, a):
    return np.cumsum(a.astype(F32))[-1].reshape(1, 1, 1, 1) / a.size


def squares_in_f32(node, a):
    return a / np.sqrt(np.square(a.astype(F32)).mean(3, keepdims=True) + node.params.eps)


def variance_in_one_pass(node, a):
    a = a.astype(F32)
    mean = a.mean(3, keepdims=True)
    return (a - mean) / np.sqrt(abs(np.square(a).mean(3, keepdims=True) - mean**2) + node.params.eps)


def reads_every_expert(node, a, b, ids):
    return right(node, a, b, ids) + 0 * a.sum()


def loses_small_rows(node, a):
    return right(node, np.where(abs(a) < 1e-12 * abs(a).max(), 0, a))


def last_sample(op):
    return list(gg.registry[op].samples())[-1]


ROWS = gg.new_tensor("f32", [64, 6])
EXPERTS = [gg.new_tensor(*each) for each in (("q8_0", [32, 4, 5]), ("f32", [32]), ("i32", [2]))]
CONVOLVED = [gg.new_tensor("f16", [3, 3, 2, 4]), gg.new_tensor("f32", [8, 8, 2])]
FAULTS = [
    (product("f16"), through_f16, "with outliers"),
    (product("q8_0"), flushes_to_f16, "with all rows scaled by 1e-8"),
    (product("q8_0"), through_8_bits, "with outliers"),
    (product("q4_0", n=1), through_8_bits, "with outliers"),
    (gg.conv_2d_direct(*CONVOLVED, 1, 1, 0, 0, 1, 1), through_f16, "with outliers"),
    (product("q8_0"), drops_outliers, "with outliers: "),
    (attention(1), reads_masked_values, "with NaN where the op must not look"),
    (attention(16), reads_masked_values, "with NaN where the op must not look"),
    (gg.mul_mat_id(*EXPERTS), reads_every_expert, "with NaN where the op must not look"),
    (last_sample("FLASH_ATTN_EXT"), lowest_is_masked, "NMSE 1 is over"),
    (last_sample("POOL_2D"), one_f32_sum, "with constant runs"),
    (last_sample("RMS_NORM"), squares_in_f32, "NMSE"),
    (gg.norm(ROWS, 1e-6), variance_in_one_pass, "with a large mean"),
    (gg.scale(ROWS, 2), loses_small_rows, "with rows scaled by 1e8 and 1e-8: NMSE 1 of a row"),
    (gg.sum_rows(ROWS), lambda node, a: np.nansum(a, 3, keepdims=True), "with NaN among the values"),
]


@pytest.mark.parametrize(("node", "kernel", "words"), FAULTS)
def test_a_planted_fault_fails_and_names_its_values(node, kernel, words):
    outcome = checked(node, kernel)
    assert (outcome.status, outcome.detail[: len(words)]) == ("failed", words)
    assert checked(from_record(outcome.case.record).node, kernel).detail == outcome.detail
    assert checked(node, right).status == "passed"


def geglu_by_tanh(node, a):
    x, value = np.split(a.astype(F32), 2, axis=3)
    return x / 2 * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3))) * value


def in_f32(node, *sources):
    return right(node, *(each.astype(F32) for each in sources))


@pytest.mark.parametrize(
    ("node", "kernel"),
    [
        (product("f16", 32, 1, 4096), scaled_into_f16),  # rows of one element, many of which nearly cancel
        (product("q8_0", 32, 1, 4096), outliers_apart),
        (gg.sum_rows(gg.new_tensor("f32", [33, 4096])), in_f32),
        (gg.norm(gg.new_tensor("f32", [2, 4096]), 1e-6), in_f32),
        (gg.rms_norm_back(*(gg.new_tensor("f32", [2, 4096]) for _ in "ab"), 0.01), in_f32),
        (gg.geglu(gg.new_tensor("f32", [2, 4096])), geglu_by_tanh),
        (gg.soft_max_ext(gg.new_tensor("f32", [3, 4096]), None, 0.3), in_f32),
    ],
)
def test_rounding_and_cancellation_fail_no_right_kernel(node, kernel):
    outcome = checked(node, kernel)
    assert outcome.status == "passed", outcome.detail


def test_a_product_is_held_to_its_tolerance_in_every_long_row():
    node = product("q8_0", 64, 512, 8)
    sources = Fixture(node).sources
    for error, status in ((4e-4, "passed"), (7e-4, "failed")):
        got = expected(node, sources)
        got[..., 3, :] *= 1 + error**0.5
        assert judge(node, sources, got).status == status


def test_uniform_values_have_no_floor_for_the_whole():
    node = gg.sum_rows(gg.tensor([1e4, -1e4, 1]))
    assert checked(node, lambda node, a: right(node, a) + 0.01).status == "failed"
    assert judge(node, Fixture(node).sources, np.array([1.01], F32)).status == "passed"


def test_a_case_is_bound_once():
    backend = Planted(right)
    assert check_case(Case.of(attention(3)), backend.open()).status == "passed"
    assert backend.binds == 1


def test_only_uniform_values_can_be_asked_for():
    case, device = Case.of(product("f16")), Planted(through_f16).open()
    assert [check_case(case, device, only_uniform=each).status for each in (True, False)] == [
        "passed",
        "failed",
    ]


def test_shrinking_keeps_the_kind_of_values():
    def check(case):
        def kernel(node, a):  # at small sizes it has another fault
            return variance_in_one_pass(node, a) + (a.size < 20)

        return check_case(case, Planted(kernel).open())

    small = Shrinker(check).shrink(check(Case.of(gg.norm(ROWS, 1e-6))))
    assert small.detail.startswith("with a large mean")
    assert 20 <= small.case.node.layout.count < 64


@pytest.mark.parametrize(
    ("node", "kernel"), [(product("q8_0"), through_8_bits), (product("f16"), through_f16)]
)
def test_only_ggml_is_excused_for_its_rounding(node, kernel):
    ggml = Planted(kernel, "theirs", is_real_ggml=True).open()
    case = Case.of(node)
    assert "ggml rounds activations" in check_case(case, ggml).detail
    for ours, status in ((Planted(right).open(), "differs"), (Planted(kernel).open(), "failed")):
        assert [check_case(case, *pair).status for pair in ((ours, ggml), (ggml, ours))] == [status] * 2
    assert checked(node, lambda *given: kernel(*given) * 1.1, is_real_ggml=True).status == "failed"


@pytest.mark.parametrize(
    ("node", "words"),
    [(product("q8_0"), "8 bits"), (gg.geglu(ROWS), "table of f16")],
)
def test_real_ggml_differs_by_its_rounding(libggml, node, words):
    outcome = check_case(Case.of(node), open_device("ggml:CPU"))
    assert outcome.status == "differs"
    assert words in outcome.detail


@pytest.mark.parametrize("op", [name for name, op in gg.registry.items() if op.unread])
def test_the_reference_does_not_look_where_its_op_must_not(op):
    poisoned = 0
    for case in samples([gg.registry[op]]):
        if UNREAD in kinds_for(case.node) and max(each.layout.count for each in case.node.parents) < 10**5:
            fixture = Fixture(case.node)
            clean, before = (
                expected(case.node, fixture.sources),
                [each.copy() for each in fixture.memory.values()],
            )
            fixture.draw(UNREAD)
            np.testing.assert_array_equal(expected(case.node, fixture.sources), clean, case.name)
            poisoned += not all(map(np.array_equal, before, fixture.memory.values()))
    assert poisoned


@pytest.mark.parametrize("type", ["f16", "bf16", *QUANTISED])
def test_every_kind_gives_finite_values_of_every_type(type):
    fixture = Fixture(product(type, 256, 4, 2))
    for kind in (*KINDS, MIXED):
        fixture.draw(kind)
        assert np.isfinite(decode(fixture.sources[0], type).astype(F32)).all(), kind.name


def test_a_source_with_a_domain_keeps_it():
    fixture = Fixture(gg.solve_tri(gg.new_tensor("f32", [6, 6]), ROWS))
    a, b = (each.copy() for each in fixture.sources)
    for kind in KINDS:
        fixture.draw(kind)
        assert np.array_equal(fixture.sources[0], a) and not np.array_equal(fixture.sources[1], b)


@pytest.mark.parametrize("sides", [("planted", "theirs"), ("theirs", "planted")])
def test_diff_excuses_only_ggml(sides):
    weights = gg.tensor(np.tile([0, *[1.0] * 31], (4, 1)), "q8_0")
    node = gg.mul_mat(weights, gg.tensor([1000, *[1.0] * 31]))
    gg.register_backend(Planted(through_8_bits, "theirs", is_real_ggml=True))
    gg.register_backend(ours := Planted(through_8_bits))
    assert gg.diff(node, device=sides[0], against=sides[1]).first.culprit == "planted"
    ours.kernel = right
    assert gg.diff(node, device=sides[0], against=sides[1]).nodes[0].status == "differs"
