"""An op from outside the package, with a kernel and without."""

import numpy as np
import pytest

import ggmlops as gg
from ggmlops import extend
from ggmlops.checking.cases import samples
from ggmlops.checking.check import check_case
from ggmlops.lowering.table import shared_table
from ggmlops.runtime.discovery import backends, open_device
from support import backend_of, python

PLUGIN = """
import ggmlops as gg
from ggmlops import extend

def op(name):
    def samples():
        return [gg.registry[name](gg.new_tensor("f32", [5]))]
    def infer(draft):
        return extend.Result.like(draft.src[0])
    return extend.Op(name, "x + 1.", ("a",), infer, lambda node, a: a + 1, samples)

def kernel(node):
    result, a = extend.views(node)
    return [extend.elementwise(result, [a], lambda x: x + 1)]

FAST, SLOW = extend.register_op(op("FAST"), kernel), extend.register_op(op("SLOW"))

def graph():
    return SLOW(FAST(gg.new_tensor("f32", [5])))
"""


@pytest.fixture(autouse=True)
def _forget_registered_ops(monkeypatch):
    monkeypatch.setattr(gg.registry, "_ops", dict(gg.registry._ops))
    monkeypatch.setattr(shared_table, "_kernels", dict(shared_table._kernels))


def own(name="MINE", reference=lambda node, a: a[..., ::-1], **fields):
    return extend.Op(
        name, "A test.", ("a",), lambda draft: extend.Result.like(draft.src[0]), reference, **fields
    )


def test_a_formula_runs_on_every_backend_in_every_mode(device):
    def reference(node, a):
        return (a - a.max(-1, keepdims=True)) * (-1 if node.params.negated else 1)

    def kernel(node):
        result, a = extend.views(node)
        below = (x := a.load(extend.INDEX)) - extend.over_row("max", x)
        return [
            extend.Map(result.sizes, result.store(extend.INDEX, -below if node.params.negated else below))
        ]

    op = extend.register_op(
        own("BELOW", reference, params=(extend.Param("negated", 0, "bool", False),)), kernel
    )
    node = op(gg.tensor([[1.0, 4.0], [3.0, 2.0]]), negated=True)
    assert gg.compute(node, device=device, fallback="error").tolist() == [[3, 0], [0, 1]]
    assert "numpy" not in backends()


def test_without_a_kernel_the_reference_runs_and_the_plan_says_so(device):
    flip = extend.register_op(own(has_inplace=True))
    doubled = gg.new_tensor("f32", [2, 3], "x") * 2
    flipped = flip(gg.transpose(doubled), in_place=True)
    result = doubled + gg.cont(gg.transpose(flipped))
    with pytest.warns(gg.FallbackWarning, match="MINE to numpy: .* its NumPy reference runs on the host"):
        plan = gg.plan(result, device)
    assert plan.run(x=[[1, 2], [3, 4], [5, 6]]).tolist() == [[20, 24], [12, 16], [4, 8]]
    assert [plan.device_of(each) for each in (flipped, result)] == ["numpy", backend_of(device)]
    with pytest.raises(gg.UnsupportedOpError, match="has no kernel"):
        gg.plan(result, device, fallback="error")


def test_the_host_takes_every_layout_and_no_built_in_op():
    flip = extend.register_op(own(samples=lambda: map(flip, extend.sample_sources(extend.FLOATS))))
    assert {check_case(case, open_device("numpy")).status for case in samples([flip])} == {"passed"}
    node = gg.relu(gg.tensor([1.0]))
    assert gg.plan(node, "numpy", fallback="allow").device_of(node) == "cpu-numba"


def test_a_reference_cannot_spoil_its_source():
    x = gg.tensor([1.0, 2.0])
    op = extend.register_op(own(reference=lambda node, a: np.negative(a, out=a), tolerance=0))
    assert (gg.compute(op(x), device="numpy").tolist(), x.numpy().tolist()) == ([-1, -2], [1, 2])


@pytest.mark.parametrize(
    ("reference", "words"),
    [(lambda node, a: 1 / 0, "ZeroDivisionError"), (lambda node, a: a[0], "the shape")],
)
def test_a_faulty_reference_is_named(reference, words):
    node = extend.register_op(own(reference=reference))(gg.tensor([1.0, 2.0]))
    with pytest.raises(gg.DeviceError, match=f"the reference of MINE failed: .*{words}"):
        gg.compute(node, device="numpy")


@pytest.mark.parametrize(
    ("op", "words"),
    [
        (own("ADD"), "already registered"),
        (own("mine"), "in capitals"),
        (own(reference=None), "by a reference"),
        (own(params=(extend.Param("a", 0, "size"), extend.Param("b", 1))), "a and b share word 1"),
        (own(params=(extend.Param("a", 16),)), "words 0 to 15"),
    ],
)
def test_a_bad_descriptor_changes_nothing(op, words):
    before = dict(gg.registry)
    with pytest.raises(gg.GraphError, match=words):
        extend.register_op(op)
    assert dict(gg.registry) == before and "numpy" not in backends()


def test_explain_sees_the_ops_of_a_graphs_file(cli, tmp_path):
    (tmp_path / "model.py").write_text(PLUGIN)
    nodes = cli("explain --format json -d opencl", f"{tmp_path / 'model.py'}:graph").json["nodes"]
    assert [node["device"] for node in nodes[1:]] == ["opencl", "numpy"]
    rows = cli("ops fast slow add --format csv").out.split()
    assert rows[1:] == ["FAST,yes,yes,yes,yes,yes,", "SLOW,no,no,no,no,no,yes", "ADD,yes,yes,yes,yes,yes,"]


def test_the_command_and_its_workers_load_entry_points(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ggmlops.ops]\nbroken = gone\nmine = mine\n")
    done = python("-m", "ggmlops", "check", "--op", "FAST", "--jobs", 1, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "the ops of broken failed to load" in done.stderr
