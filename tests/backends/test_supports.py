"""The gates that ggml's pull requests fix: each verdict, and where the node really runs."""

import runpy
from functools import partial
from importlib import import_module

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.reference import evaluate
from ggmlops.codegen.scan import WIDEST_STATE
from ggmlops.lowering import pool
from ggmlops.lowering.table import shared_table
from ggmlops.runtime.backend import Call
from ggmlops.runtime.discovery import backends, open_device
from ggmlops.runtime.kernel_table import KernelBackend, KernelTable
from support import BACKENDS, backend_of, iota

FLOATS = ("f32", "f16", "bf16")
CPU, CUDA, OPENCL, SYCL, WEBGPU = BACKENDS
COMPUTING = [name for name, op in gg.registry.items() if not op.is_view]

# The node, the backends that accept it, and a word of the others' reason.
ROWS = {
    "pad": (gg.pad(iota(4, 3), 1, 2), BACKENDS, ""),
    "pad_circular": (gg.pad_circular(iota(4, 3), 1, 2), (CPU, CUDA, WEBGPU), "circular=True"),
    "clamp": (gg.clamp(iota(4, 3), 2, 7), BACKENDS, ""),
    "repeat_back-f32": (gg.repeat_back(iota(4, 2), [2]), (CPU, CUDA, SYCL, WEBGPU), "REPEAT_BACK"),
}
for type in ("f16", "bf16", "i8", "i16", "i32", "i64"):
    accepting = (CPU,) if type == "i64" else (CPU, WEBGPU)
    ROWS[f"repeat_back-{type}"] = (gg.repeat_back(iota(4, 2, type=type), [2]), accepting, "REPEAT_BACK")
for type in FLOATS:
    ROWS |= {
        f"{type}-to-i32": (gg.cast(iota(5, type=type), "i32"), (CPU, CUDA, WEBGPU), f"{type} to i32"),
        f"i32-to-{type}": (gg.cast(iota(5, type="i32"), type), (CPU, CUDA, WEBGPU), f"i32 to {type}"),
        f"win_part-{type}": (gg.win_part(iota(2, 3, 3, type=type), 2), (CPU, CUDA, WEBGPU), "WIN_PART"),
        f"win_unpart-{type}": (
            gg.win_unpart(iota(2, 2, 2, 4, type=type), 3, 3, 2),
            (CPU, CUDA, WEBGPU),
            "WIN_UNPART",
        ),
        f"get_rel_pos-{type}": (
            gg.get_rel_pos(iota(2, 5, type=type), 3, 3),
            (CPU, CUDA, WEBGPU),
            "GET_REL_POS",
        ),
    }


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_verdict(backend, row):
    node, accepting, word = ROWS[row]
    verdict = gg.supports_op(backend, node)
    assert bool(verdict) == (backend in accepting)
    assert verdict or word in verdict.reason
    assert import_module(f"ggmlops_{backend.replace('-', '_')}").supports_op(node) == verdict


@pytest.mark.parametrize("row", ROWS)
def test_where_it_really_runs(device, row, monkeypatch):
    node, accepting, _ = ROWS[row]
    ran = []

    def watch(opened):
        bind = opened.bind

        def watched_bind(steps):
            replay, calls = bind(steps), [step for step in steps if isinstance(step, Call)]
            return lambda: (ran.extend((opened.backend.name, call.node) for call in calls), replay())

        monkeypatch.setattr(opened, "bind", watched_bind)

    for name in {device, CPU}:
        watch(open_device(name))
    plan = gg.plan(node, device=device, fallback="allow")
    np.testing.assert_array_equal(plan.run(), evaluate([node])[0], strict=True)

    is_accepted = backend_of(device) in accepting
    home = backend_of(device) if is_accepted else CPU
    assert ran == [(home, node)]
    assert plan.device_of(node) == home
    assert plan.fallbacks == ([] if is_accepted else [(node, gg.supports_op(device, node))])


def test_a_refused_node_is_an_error_when_asked(accelerator):
    node = ROWS["repeat_back-i64"][0]
    with pytest.raises(gg.UnsupportedOpError, match="REPEAT_BACK"):
        gg.plan(node, device=accelerator, fallback="error")


def test_a_mode_that_a_kernel_does_not_list_is_refused():
    table = KernelTable()
    table.add("PAD", ["f32"], print)
    backend = KernelBackend("plain", table, "no_such_driver", "")
    assert backend.supports_op(gg.pad(iota(3), 1))
    assert "circular=True" in backend.supports_op(gg.pad_circular(iota(3), 1)).reason
    assert "type=f16" in backend.supports_op(gg.pad(iota(3, type="f16"), 1)).reason


def test_a_refusal_gives_its_reason_after_what_is_lacking():
    reason = gg.supports_op(OPENCL, ROWS["pad_circular"][0]).reason
    assert reason.startswith("PAD on opencl has no kernel for circular=True (llama.cpp #16985")


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_refusal_is_stated_with_a_reason(backend):
    """It fails for a type or a mode that a lowering has not listed."""
    table = backends()[backend].kernels
    for op in (gg.registry[name] for name in COMPUTING):
        kernel = table.kernel(op)
        assert set(op.types) <= set(kernel.types), op.name
        assert [gap.modes for gap in kernel.gaps if gap.modes and not covered(gap, table.stated(op))] == []
        assert all(each.why for each in table.stated(op))


def covered(gap, stated):
    return any(each.in_words() in ("", gap.in_words()) for each in stated)


def test_a_new_mode_is_refused_until_the_lowering_lists_it(monkeypatch):
    (op,) = [param for param in gg.registry["POOL_1D"].params if param.name == "op"]
    monkeypatch.setitem(op.choices, "min", 2)
    monkeypatch.setattr(shared_table, "_kernels", dict(shared_table._kernels))
    # The entries are made again, now that the op has the mode.
    runpy.run_path(pool.__file__, {"__package__": pool.__package__}, pool.__name__)
    assert shared_table.objection(gg.pool_1d(iota(4), "min", 2, 2)) == "has no kernel for op=min"
    assert shared_table.objection(gg.pool_1d(iota(4), "avg", 2, 2)) is None


def test_a_lowering_that_replaces_another_lists_its_own_modes():
    table = KernelTable(shared_table)
    table.relower("PAD", lambda node: [])
    assert table.objection(ROWS["pad_circular"][0]) == "has no kernel for circular=True"
    assert table.objection(gg.pad(iota(3, type="i16"), 1)) is None


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda table: table.add("PDA", ["f32"], print), "did you mean 'PAD'"),
        (lambda table: table.add("PAD", ["f23"], print), "unknown type 'f23'"),
        (lambda table: table.add("PAD", ["f32"], print, cirular=(False, True)), "did you mean 'circular'"),
        (lambda table: table.add("ROPE", ["f32"], print, mode=["noex"]), "did you mean 'neox'"),
        (lambda table: table.relower("ROPE", print, mod=["neox"]), "did you mean 'mode'"),
        (lambda table: table.refuse("PDA", why="a test"), "did you mean 'PAD'"),
        (lambda table: table.refuse("PAD", cirular=True, why="a test"), "did you mean 'circular'"),
        (lambda table: table.refuse("PAD CLAMP", circular=True, why="a test"), "CLAMP: unknown mode"),
        (lambda table: table.refuse("ROPE", mode="noex", why="a test"), "did you mean 'neox'"),
        (lambda table: table.refuse("PAD", types_other_than=["f23"], why="a test"), "unknown type"),
        (lambda table: table.refuse("PAD", why=""), "needs a reason"),
    ],
)
def test_a_misspelt_entry_is_refused_when_the_table_is_built(build, words):
    with pytest.raises(gg.GraphError, match=words):
        build(KernelTable(shared_table))


def beyond_the_limits(op):
    """Nodes that are too large to be samples, or of a rare type."""
    wide, f32 = WIDEST_STATE + 1, partial(gg.new_tensor, "f32")
    row, square = f32([wide, 1, 1]), f32([wide * wide, 1])
    one, ids = f32([1, 1, 1]), gg.new_tensor("i32", [1])
    longs, first = gg.new_tensor("i64", [1, 1]), gg.new_tensor("i64", [1])
    builders = {
        "DIAG": lambda: gg.diag(longs),
        "ROLL": lambda: gg.roll(longs, 0),
        "TRI": lambda: gg.tri(longs, "upper"),
        "GET_ROWS_BACK": lambda: gg.get_rows_back(longs, ids, longs),
        "SET_ROWS": lambda: gg.set_rows(longs, longs, first),
        "FLASH_ATTN_EXT": lambda: gg.flash_attn_ext(row, row, row, None, 1),
        "SOLVE_TRI": lambda: gg.solve_tri(f32([wide, wide]), f32([1, wide]), True, True, False),
        "RWKV_WKV6": lambda: gg.rwkv_wkv6(row, row, row, f32([wide, 1]), row, square),
        "RWKV_WKV7": lambda: gg.rwkv_wkv7(row, row, row, row, row, row, square),
        "GATED_LINEAR_ATTN": lambda: gg.gated_linear_attn(row, row, row, row, square, 1),
        "GATED_DELTA_NET": lambda: gg.gated_delta_net(row, row, row, one, one, f32([wide, wide, 1, 1])),
        "SSM_SCAN": lambda: gg.ssm_scan(row, one, one, one, row, row, ids),
    }
    return [builders[op]()] if op in builders else []


@pytest.mark.parametrize("op", COMPUTING)
def test_the_table_of_ops_agrees_with_the_gate(op):
    """A "partly" needs a node that is accepted and one that is refused, for the reason that it shows."""
    samples = [  # the others meet a device's own limits
        node
        for node in gg.registry[op].samples()
        if all(x.root.layout.nbytes < 2**30 for x in (node, *node.parents))
    ]
    nodes = [*samples, *beyond_the_limits(op)]
    for backend in BACKENDS:
        verdicts = [gg.supports_op(backend, node) for node in nodes]
        level, limits, why = backends()[backend].coverage(gg.registry[op])
        assert set(map(bool, verdicts)) == {"yes": {True}, "no": {False}, "partly": {True, False}}[level]
        assert level == "yes" or backend != CPU
        assert (bool(limits), bool(why)) == (level == "partly", level != "yes")
        for reason in (verdict.reason for verdict in verdicts if not verdict):
            assert reason.startswith(f"{op} on {backend} ")
            assert any(limit.removeprefix("not ") in reason for limit in limits.split("; "))
            assert any(reason.endswith(f"({each})") for each in why.split("; "))
