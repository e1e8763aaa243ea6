"""A third party's backend: it plugs in as ours do, and `check` catches its faults."""

import pytest

import ggmlops as gg
from plugin_backend import CASE, Plugin, fails, right, wrong
from support import ROOT, python, write_cases


def overruns(n, out, a, b):
    right(n, out, a, b)
    out[n] = 0


def reads_too_far(n, out, a, b):
    out[:n] = a[:n] + b[:n] + 0 * b[n]


def writes_nothing(n, out, a, b):
    pass


def misses_the_tail(n, out, a, b):
    right(n - n % 16, out, a, b)


def accumulates(n, out, a, b):
    out[:n] += a[:n] + b[:n]


def spoils_a_source(n, out, a, b):
    b[:n] += a[:n]
    out[:n] = b[:n]


def has_a_bug(n, out, a, b):
    raise KeyError("f32")


@pytest.mark.parametrize(
    ("kernel", "status", "words"),
    [
        (right, "passed", ""),
        (wrong, "failed", "at [17,0,0,0]"),
        (overruns, "failed", "wrote outside the result, first at byte 160"),
        (reads_too_far, "failed", "got nan"),
        (writes_nothing, "failed", "got nan"),
        (misses_the_tail, "failed", "at [32,0,0,0] got nan"),
        (accumulates, "failed", "got nan"),
        (spoils_a_source, "failed", "wrote into the source b"),
        (fails, "crashed", "the launch failed"),
        (has_a_bug, "crashed", "KeyError"),
    ],
)
def test_check_catches_each_fault(cli, tmp_path, kernel, status, words):
    gg.register_backend(Plugin(kernel))
    file = write_cases(tmp_path / "add.jsonl", CASE, CASE)
    done = cli("check -d plugin --format json --cases", file)
    (run,) = done.json["runs"]
    assert (run[status], done.status) == (2, status != "passed")
    assert words in run["cases"][0]["detail"]
    assert words in cli("check -d plugin --cases", file).out


def test_a_plan_uses_it_and_falls_back_from_it():
    gg.register_backend(Plugin(right))
    x = gg.tensor([1.0, 2.0])
    total = x + x
    plan = gg.plan(total * x, device="plugin", fallback="allow")
    assert (plan.run().tolist(), plan.device_of(total)) == ([2, 8], "plugin")
    assert [each.verdict.reason for each in plan.fallbacks] == ["plugin only adds"]


def test_entry_points_are_found_and_a_broken_one_breaks_nothing_else(tmp_path):
    (tmp_path / "mine.py").write_text("from plugin_backend import Plugin, right\nbackend = Plugin(right)\n")
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[ggmlops.backends]\nplugin = mine:backend\nbroken = gone:backend\n"
    )
    program = f"import sys; sys.path.append({str(ROOT / 'tests')!r}); from ggmlops.cli import main; main()"
    assert python("-c", program, "supports", "ADD", "-d", "plugin", "-d", "cpu", cwd=tmp_path).returncode == 0
    done = python("-c", program, "supports", "ADD", "-d", "broken", cwd=tmp_path)
    assert done.returncode == 2 and "No module named 'gone'" in done.stderr
