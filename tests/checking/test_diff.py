"""gg.diff and `ggmlops diff`, with a plug-in backend that has one wrong kernel."""

import shlex

import numpy as np
import pytest

import ggmlops as gg
import llama
from ggmlops.codegen.elementwise import elementwise
from ggmlops.codegen.expr import maximum
from ggmlops.codegen.strided import views
from ggmlops.core.types import FLOATS
from ggmlops.lowering.table import shared_table
from ggmlops.runtime.backend import Capabilities, DeviceInfo
from ggmlops.runtime.discovery import backends
from ggmlops.runtime.kernel_table import KernelBackend, KernelTable
from llama_convert import convert
from llama_text import Vocabulary
from plugin_backend import Plugin, fails, right, wrong
from small_models import TEXT

X = np.linspace(-2, 2, 40, dtype=np.float32)
GRAPH = """
import ggmlops as gg

def graph():
    x = gg.new_tensor("f32", [40], "x")
    y = gg.set_name(gg.scale(x, 3), "tripled")
    return gg.set_name(gg.clamp(y, -1, 1), "clamped") * y + x
"""


def graph():
    exec(GRAPH, names := {})
    return names["graph"]()


class Faulty(KernelBackend):
    """The CPU's kernels, except that CLAMP forgets its upper bound."""

    def __init__(self):
        def clamp(node):
            dst, src = views(node)
            return [elementwise(dst, [src], lambda x: maximum(x, node.params.min))]

        kernels = KernelTable(shared_table)
        kernels.add("CLAMP", FLOATS, clamp)
        super().__init__("faulty", kernels, "ggmlops_cpu_numba.device", "")

    def discover(self):
        yield DeviceInfo("faulty", "faulty", "0", "a test", "cpu", Capabilities())


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    gg.register_backend(Faulty())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(GRAPH)


def test_the_wrong_kernel_is_named_and_later_nodes_only_inherit_its_error(faulty):
    found = gg.diff(graph(), {"x": X}, device="faulty")
    scale, clamp, mul, add = found.nodes
    assert (found.ok, found.first, clamp.node.name, clamp.culprit) == (False, clamp, "clamped", "faulty")
    assert [each.status for each in found.nodes] == ["passed", "failed", "passed", "passed"]
    assert (scale.nmse, scale.accumulated, mul.nmse, add.nmse) == (0, 0, 0, 0)
    y = 3 * X
    got, want = np.maximum(y, -1) * y + X, y.clip(-1, 1) * y + X
    assert add.accumulated == pytest.approx(np.square(got - want).sum() / np.square(want).sum(), rel=1e-5)
    assert "first wrong: node 2, CLAMP 'clamped', failed on faulty" in str(found)


def test_the_reference_decides_which_side_is_wrong(faulty):
    assert gg.diff(graph(), {"x": X}, device="cpu", against="faulty").first.culprit == "faulty"


@pytest.mark.parametrize("save", [(), ("--save", "my node.jsonl.gz")])
def test_check_replays_the_saved_node(cli, faulty, save):
    done = cli("diff model.py:graph -d faulty", *save)
    assert done.status == 1
    assert "drawn at random: <tensor 'x'" in done.out
    _, *replay = shlex.split(done.out.partition("replay it with:")[2])
    again = cli("", *replay)
    worst = done.out.partition("failed on faulty: ")[2].splitlines()[0]
    assert again.status == 1
    assert "expected 1.0" in worst
    assert worst in again.out  # the same element and values: the inputs were saved
    assert cli("check -d cpu --cases", replay[-1]).status == 0


def test_given_inputs_are_used(cli, faulty, tmp_path):
    np.save("x.npy", -abs(X))  # never above the bound
    done = cli("diff model.py:graph -d faulty --input x=x.npy --format json")
    assert (done.status, done.json["first"], done.json["saved"], done.json["drawn"]) == (0, None, None, [])
    assert not list(tmp_path.glob("*.jsonl"))


def test_every_backend_passes(device):
    table = gg.tensor(np.arange(120.0).reshape(3, 40))
    rows = gg.get_rows(table, gg.new_tensor("i32", [5], "rows"))  # drawn within range
    found = gg.diff(rows + graph(), device=device)
    assert found.ok, str(found)
    assert [each.device for each in found.nodes] == [device] * 6


@pytest.mark.parametrize("sides", [("ggml:CPU", "cpu"), ("cpu", "ggml:CPU")])
def test_real_ggml_is_either_side(libggml, sides):
    options = dict(zip(("device", "against"), sides, strict=True))
    assert gg.diff(graph(), **options).compared == 4
    assert gg.diff(graph(), **options).ok
    wrapped = gg.win_part(gg.permute(gg.tensor(np.arange(32.0).reshape(4, 4, 2)), 0, 2, 1, 3), 2)
    assert gg.diff(wrapped, **options).first.culprit == "ggml:CPU"  # it ignores the strides
    assert gg.diff(gg.cast(gg.tensor([3e9]), "i32"), **options).nodes[0].status == "differs"


def test_refused_nodes_run_on_the_cpu_and_carry_the_error():
    gg.register_backend(Plugin(wrong))
    x = gg.tensor(X)
    _, refused = gg.diff((x + x) * x, device="plugin").nodes
    assert (refused.status, refused.device, refused.detail) == ("refused", "cpu-numba", "plugin only adds")
    assert refused.nmse == 0 < refused.accumulated
    assert not gg.diff(x * x, device="plugin").ok  # nothing was compared
    assert gg.diff(x + x, device="plugin", max_nmse=1e-3).ok


def test_a_crash_ends_the_run_and_is_saved(cli, tmp_path):
    gg.register_backend(Plugin(fails))
    x = gg.tensor(X)
    found = gg.diff((x + x) * x, device="plugin")
    assert [(each.status, each.culprit) for each in found.nodes] == [("crashed", "plugin")]
    found.save(tmp_path / "crash.jsonl")
    assert "the launch failed" in cli("check -d plugin --cases", tmp_path / "crash.jsonl").out


def test_a_kernel_that_is_right_only_alone_shows_in_the_whole_plan():
    def spoils_its_source(n, out, a, b):
        right(n, out, a, b)
        b[:n] = 0

    gg.register_backend(Plugin(spoils_its_source))
    x = gg.tensor(X)
    found = gg.diff(gg.tensor(X) + x + x, device="plugin")
    assert (found.first, found.ok) == (None, False)
    assert "the whole plan on plugin is wrong" in str(found)


def test_an_overflow_is_found_although_both_sides_agree():
    narrow = gg.cast(gg.tensor([1.0, 7e4]) * 1, "f16")
    found = gg.diff(gg.cast(narrow, "f32") * 2, device="cpu")
    assert [each.status for each in found.nodes] == ["passed", "not finite", "passed", "passed"]
    assert found.first.detail == "1 of 2 values are infinite, as on reference"


def test_a_mask_is_no_fault_but_a_weight_with_nan_is():
    x = gg.tensor([1.0, 2.0])
    assert gg.diff(gg.soft_max(x + gg.cast(gg.tensor([0, -np.inf]), "f16")), device="cpu").ok
    found = gg.diff(x * gg.tensor([1, np.nan], name="w") + x, device="cpu")
    assert [each.status for each in found.nodes] == ["not finite", "passed"]
    assert "NaN, from <tensor 'w'" in found.first.detail


def test_writes_are_followed_and_leave_the_users_data_alone(faulty):
    cache = gg.tensor(np.zeros(8))
    write = gg.clamp_inplace(gg.cpy(gg.tensor([3.0, 4.0]), gg.view_1d(cache, 2, 8)), 0, 1)
    found = gg.diff(cache * 2, device="faulty", effects=write)
    assert (found.first.node, found.nodes[-1].accumulated) == (write, (2**2 + 3**2) / 2)
    assert gg.diff(cache * 2, device="cpu", effects=write).ok
    assert not cache.numpy().any()


def test_an_index_out_of_range_is_the_inputs_fault(faulty):
    with pytest.raises(gg.GraphError, match="GET_ROWS"):
        gg.diff(gg.get_rows(gg.tensor(np.ones((2, 4))), gg.tensor([2])), device="faulty")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.py:graph -d cpu --against cpu-numba", "compared with itself"),
        ("model.py:graph --input y=x.npy", "unknown input 'y'"),
        ("model.py:graph --input x=x.npy", "needs an array of shape (40,)"),
        ("model.py:graph --input x=model.py", "cannot read model.py as .npy"),
        ("model.py:graph --input x", "NAME=FILE.npy"),
        ("model.py:graph --save model.py", "takes a .jsonl"),
        ("model.py:graph --save absent/a.jsonl", "cannot write"),
        ("model.py:graph --max-nmse nan", "max_nmse must be"),
        ("cases.jsonl", "check --against"),
    ],
)
def test_bad_usage(cli, faulty, arguments, message):
    np.save("x.npy", X[:3])
    done = cli(f"diff {arguments}")
    assert done.status == 2
    assert message in done.err


def test_the_moments_that_an_optimiser_writes_reach_later_nodes():
    weights, gradient, m, v = (gg.tensor([value] * 4) for value in (1.0, 2.0, 0.0, 0.0))
    step = gg.opt_step_adamw(weights, gradient, m, v, gg.tensor([0.1, 0.5, 0.5, 0.0, 0.0, 1.0, 1.0]))
    found = gg.diff(gg.log(m) + v, device="cpu", effects=step)
    assert found.ok, found
    assert m.numpy().tolist() == [0] * 4


def test_a_report_has_the_faults_and_the_worst_few_unless_all_are_wanted(cli, faulty, tmp_path):
    (tmp_path / "model.py").write_text(GRAPH.replace("* y + x", "* y" + " + x" * 10))
    brief, whole = (cli(f"diff model.py:graph -d faulty {flag}").out for flag in ("", "--all"))
    assert (brief.count("f32[40] "), whole.count("f32[40] ")) == (6, 13)
    assert "not shown: 7 passed; --all lists them" in brief
    assert "not shown" not in whole


def test_two_devices_that_share_a_planners_fault_do_not_hide_it(faulty, monkeypatch):
    cache = gg.tensor([[1.0], [2.0], [3.0]])
    rotated = gg.set_rows(cache, cache, gg.tensor([1, 2, 0]))
    assert gg.diff(rotated, device="faulty", against="cpu").ok
    monkeypatch.setattr("ggmlops.planning.schedule._is_overwritten_while_read", lambda *_: False)
    for against in ("cpu", "reference"):
        assert "expected 3.0" in gg.diff(rotated, device="faulty", against=against).first.detail


@pytest.mark.model
def test_a_healthy_model_has_no_wrong_node_and_a_planted_fault_is_found(tmp_path, libggml):
    convert(llama.HUB_MODEL, "q8_0", file := tmp_path / "model.gguf")
    model = llama.load(str(file))
    tokens = np.array(Vocabulary(model.metadata).encode(TEXT), np.int32)
    count = len(tokens)
    caches = [
        [gg.tensor(np.zeros((count, model[f"blk.{layer}.attn_k.weight"].ne[1]), np.float16)) for _ in "kv"]
        for layer in range(model.setting("block_count"))
    ]
    mask = gg.tensor(np.where(np.tri(count), 0, -np.inf), "f16")
    logits = model.head(
        model.states(gg.tensor(tokens), gg.tensor(np.arange(count), "i32"), mask, None, caches)
    )
    for device, against in (("cpu", "reference"), ("cpu", "ggml:CPU"), ("ggml:CPU", "cpu")):
        found = gg.diff(logits, device=device, against=against)
        assert found.ok and found.compared == len(found.nodes), str(found)

    tasks = backends()["cpu-numba"].tasks
    planted = Faulty()  # its norms forget their eps, which only the small rows of the embedding show
    planted.kernels.add("RMS_NORM", FLOATS, lambda node: tasks(gg.rms_norm(node.src[0], 0)))
    gg.register_backend(planted)
    first = gg.diff(logits, device="faulty", against="ggml:CPU").first
    assert (first.node.op.name, first.culprit) == ("RMS_NORM", "faulty")
