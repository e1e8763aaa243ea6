"""`check` on real ggml and against it: its faults, its known differences, and the small cases."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking import known
from ggmlops.checking.cases import Case, from_line, from_record, read_cases, samples
from ggmlops.checking.check import Outcome, check_case
from ggmlops.checking.faults import causes
from ggmlops.checking.fixture import Fixture
from ggmlops.checking.known import excused
from ggmlops.checking.matrix import columns_of
from ggmlops.checking.shrink import Shrinker
from ggmlops.interop.upstream import RELEASED
from ggmlops.ops.common.samples import extremes, permuted, windowed
from ggmlops.runtime.discovery import open_device
from support import iota

# ggml 1.0.0's CPU backend says yes to each: the op, the verdict, and which of our samples show it.
FAULTS = {
    "PAD f16": ("PAD", "crashed", lambda node, a: a.type == "f16"),
    "REPEAT_BACK f16": ("REPEAT_BACK", "crashed", lambda node, a: a.type == "f16"),
    "REPEAT_BACK transposed": (
        "REPEAT_BACK",
        "crashed",
        lambda node, a: a.type == "f32" and a.nb[0] > a.nb[1] > 0,
    ),
    "GET_REL_POS f32": ("GET_REL_POS", "crashed", lambda node, a: a.type == "f32"),
    "PAD wraps once": (
        "PAD",
        "failed",
        lambda node, a: node.params.circular and node.params.lp0 > a.ne[0] > 0,
    ),
    "WIN_PART permuted": ("WIN_PART", "failed", lambda node, a: a.nb[0] > min(a.nb) > 0),
}


@pytest.fixture
def ggml(libggml):
    return open_device("ggml:CPU")


@pytest.mark.parametrize("fault", FAULTS)
def test_the_samples_find_each_known_fault_and_shrink_it(ggml, fault):
    op, status, shows = FAULTS[fault]
    cases = [case for case in samples([gg.registry[op]]) if shows(case.node, case.node.src[0])]
    outcome = check_case(next(case for case in cases if ggml.target.supports_op(case.node)), ggml)
    assert outcome.status == status

    small = Shrinker(lambda case: check_case(case, ggml)).shrink(outcome)
    assert small.case.node.src[0].layout.count <= 8
    for case in (from_record(small.to_json()["case"]), from_line(small.ggml_line)):
        assert check_case(case, ggml).status == status


def test_the_command_survives_and_prints_both_lines(cli, libggml, tmp_path, monkeypatch):
    monkeypatch.delenv("GGMLOPS_LIBGGML")
    command = "check -d ggml:CPU --op GET_REL_POS"
    done = cli(command, "--libggml", libggml, "--save-faults", tmp_path / "faults.txt")
    assert done.status == 1, done.err
    line = f"77 0 1 1 1 1 16{' 0' * 16} 1 0 1 1 1 1 4 4 4 4 -"
    assert f"test-backend-ops --test-file, for ggml 1.0.0: {line}\n" in done.out
    assert '  case: {"op": "GET_REL_POS", "type": "f32", "ne": [1, 1, 1, 1]' in done.out
    assert (tmp_path / "faults.txt").read_text().splitlines().count(line) == 1

    (run,) = cli(f"{command} --format json").json["runs"]
    assert min(run["passed"], run["failed"], run["crashed"], run["refused"]) > 0
    assert all(("shrunk" in case) == (case["status"] in ("failed", "crashed")) for case in run["cases"])
    assert all("qh == kh" in case["detail"] for case in run["cases"] if case["status"] == "refused")
    assert len(read_cases(tmp_path / "faults.txt")) < run["failed"] + run["crashed"]

    grouped = causes([run])
    assert list(dict.fromkeys(each.kind for each in grouped)) == ["wrong", "assert"]
    assert len(grouped) < sum(each.cases for each in grouped) == run["failed"] + run["crashed"]
    assert f"--libggml={libggml}" in columns_of([run])[0].trials[0].program


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (gg.clamp(extremes(), -1, 1), "either bound"),
        (gg.cast(extremes(), "i32"), "saturates"),
        (gg.relu(extremes()), "promise nothing"),
        (gg.reglu(gg.tensor([np.nan, 1, 2, 3])), "promise nothing"),
        (gg.soft_max(gg.tensor([[1, 2], [-np.inf, -np.inf]])), "wholly masked"),
        (gg.argmax(gg.tensor([[1.0, 3, 3]])), "ties"),
    ],
)
def test_a_known_difference_is_no_failure(ggml, node, words):
    for device, against in ((ggml, None), (open_device("cpu"), ggml)):
        outcome = check_case(Case.of(node), device, against)
        assert outcome.status == "differs"
        assert words in outcome.detail


def spoil(monkeypatch, device):
    """Make one element of the device's results wrong."""
    run = Fixture.run

    def spoiled(fixture, on):
        result, damage = run(fixture, on)
        result.flat[5] += on is device
        return result, damage

    monkeypatch.setattr(Fixture, "run", spoiled)


@pytest.mark.parametrize(
    "node", [gg.clamp(extremes(), -1, 1), gg.relu(extremes()), gg.argsort(iota(9), "asc")]
)
def test_a_known_difference_hides_no_other_error(ggml, monkeypatch, node):
    spoil(monkeypatch, ggml)
    assert check_case(Case.of(node), ggml).status == "failed"


@pytest.mark.parametrize("type", ["f32", "f16"])  # ggml aborts on the second
def test_against_ggml_a_wrong_device_fails(ggml, monkeypatch, type):
    spoil(monkeypatch, cpu := open_device("cpu"))
    assert check_case(Case.of(gg.pad(iota(3, 3, type=type), 1)), cpu, ggml).status == "failed"


def test_where_ggml_is_wrong_the_reference_decides(ggml):
    for node, words in (
        (gg.pad_ext_circular(iota(2, 2), 3), "NMSE"),
        (gg.pad(iota(2, type="f16"), 1), "aborted"),
    ):
        outcome = check_case(Case.of(node), open_device("cpu"), ggml)
        assert outcome.status == "differs"
        assert outcome.detail.startswith("meets the reference, and ggml:CPU does not")
        assert words in outcome.detail


@pytest.mark.parametrize(
    "op", [name for name, op in gg.registry.items() if not op.is_view and RELEASED.has(op)]
)
def test_every_op_agrees_with_ggml_on_some_plain_sample(ggml, op):
    """So the reference means what ggml means, and the generic node is one that ggml understands."""

    def is_plain(node):
        return all(
            each.layout.is_contiguous and 0 < each.layout.count < 10**6 for each in (node, *node.parents)
        )

    cases = [case for case in samples([gg.registry[op]]) if is_plain(case.node)]
    assert any(check_case(case, ggml).status in ("passed", "differs") for case in cases)


def test_sorts_are_compared_by_the_values_that_they_select():
    a, want = np.array([[5.0, 7, 7, 1]] * 5), np.array([[1, 2, 0]] * 5)
    got = np.array([[2, 1, 0], [0, 1, 2], [1, 1, 0], [1, 2, 3], [1, 2, -4]])
    assert known.select_alike(a, got, want).all(1).tolist() == [True, False, False, False, False]
    assert known.select_alike(a, got, want, in_order=False).all(1).tolist() == [
        True,
        True,
        False,
        False,
        False,
    ]


def test_shrinking_keeps_what_the_fault_needs_and_nothing_else():
    def check(case):
        a = case.node.src[0]
        is_wrong = a.ne[1] > 5 and a.nb[0] > a.nb[1]
        return (
            Outcome(case, "crashed", "the fault" if is_wrong else "another")
            if a.ne[1] > 1
            else Outcome(case, "passed")
        )

    large = Case.of(gg.add_inplace(permuted("f32", [64, 100, 6, 2]), windowed("f16", [32, 50, 3, 1])))
    node = Shrinker(check).shrink(check(large)).case.node
    assert [str(each.layout) for each in node.src] == ["f32[2,6] nb=24,4", "f16[1]"]
    assert not node.in_place
    assert Shrinker(lambda case: Outcome(case, "passed")).shrink(check(large)) is None


def test_a_known_difference_covers_a_glu_of_odd_width():
    a = np.array([1, np.inf, 2, 3, np.nan], np.float32).reshape(1, 1, 1, 5)
    got, want = np.full((1, 1, 1, 2), 7, np.float32), np.zeros((1, 1, 1, 2), np.float32)
    assert excused(gg.geglu(gg.tensor(a)), [a], got, want)[0].ravel().tolist() == [7, 0]
