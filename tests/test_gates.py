"""The gates that ggml's pull requests fix: each verdict, and where the node really runs."""

from importlib import import_module

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.backend import Call
from ggmlops.checking.reference import evaluate
from ggmlops.discovery import open_device
from ggmlops.gates import KernelBackend, KernelTable
from support import BACKENDS, backend_of, iota

FLOATS = ("f32", "f16", "bf16")
CPU, CUDA, OPENCL, SYCL = BACKENDS

# The node, the backends that accept it, and a word of the others' reason.
ROWS = {
    "pad": (gg.pad(iota(4, 3), 1, 2), BACKENDS, ""),
    "pad_circular": (gg.pad_circular(iota(4, 3), 1, 2), (CPU, CUDA), "circular=True"),
    "clamp": (gg.clamp(iota(4, 3), 2, 7), BACKENDS, ""),
    "repeat_back-f32": (gg.repeat_back(iota(4, 2), [2]), (CPU, CUDA, SYCL), "REPEAT_BACK"),
}
for type in ("f16", "bf16", "i8", "i16", "i32", "i64"):
    ROWS[f"repeat_back-{type}"] = (gg.repeat_back(iota(4, 2, type=type), [2]), (CPU,), "REPEAT_BACK")
for type in FLOATS:
    ROWS |= {
        f"{type}-to-i32": (gg.cast(iota(5, type=type), "i32"), (CPU, CUDA), f"{type} to i32"),
        f"i32-to-{type}": (gg.cast(iota(5, type="i32"), type), (CPU, CUDA), f"i32 to {type}"),
        f"win_part-{type}": (gg.win_part(iota(2, 3, 3, type=type), 2), (CPU, CUDA), "WIN_PART"),
        f"win_unpart-{type}": (
            gg.win_unpart(iota(2, 2, 2, 4, type=type), 3, 3, 2),
            (CPU, CUDA),
            "WIN_UNPART",
        ),
        f"get_rel_pos-{type}": (gg.get_rel_pos(iota(2, 5, type=type), 3, 3), (CPU, CUDA), "GET_REL_POS"),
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
    node = ROWS["repeat_back-f16"][0]
    with pytest.raises(gg.UnsupportedOpError, match="REPEAT_BACK"):
        gg.plan(node, device=accelerator, fallback="error")


def test_a_mode_that_a_kernel_does_not_list_is_refused():
    table = KernelTable()
    table.add("PAD", ["f32"])
    backend = KernelBackend("plain", table, "no_such_driver", "")
    assert backend.supports_op(gg.pad(iota(3), 1))
    assert "circular=True" in backend.supports_op(gg.pad_circular(iota(3), 1)).reason
    assert "type=f16" in backend.supports_op(gg.pad(iota(3, type="f16"), 1)).reason
