"""A check in shards or in workers gives the result of one run."""

import gzip
import json
import os
import threading
from functools import partial

import pytest

from ggmlops.checking import workers
from ggmlops.checking.cases import from_record, read_cases
from ggmlops.checking.check import Outcome
from support import PAD_CASE, ROOT, python, write_cases


def pad(width, type="f32", **more):
    return PAD_CASE | {"type": type, "ne": [width + 2, 3], "src": [{"type": type, "ne": [width, 3]}]} | more


RECORDS = [*(pad(width, type) for width in range(1, 9) for type in ("f32", "i32")), pad(4, op="UNKNOWN")]
CHECK = "check --cases cases.jsonl --format json"


@pytest.fixture(autouse=True)
def _cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cases("cases.jsonl", *RECORDS)


@pytest.fixture
def shards(cli, tmp_path):
    paths = [tmp_path / f"{number}.json" for number in (1, 2, 3)]
    for path in paths:
        path.write_text(cli(f"{CHECK} --shard {path.stem}/3").out)
    return paths


def test_shards_merge_to_the_result_of_one_run(cli, shards):
    whole = cli(CHECK).json
    assert sum(len(json.loads(path.read_text())["runs"][0]["cases"]) for path in shards) == len(RECORDS)
    shards[0].write_bytes(shards[0].read_text().encode("utf-16"))  # as PowerShell saves it
    shards[1].write_bytes(gzip.compress(shards[1].read_bytes()))
    done = cli("merge --format json", *shards[::-1], shards[0])
    assert (done.status, done.json) == (0, whole)
    assert cli("merge", *shards).out == cli("check --cases cases.jsonl").out


def test_a_merge_that_lacks_a_shard_has_not_passed(cli, shards):
    done = cli("merge", *shards[:2])
    assert done.status == 1 and "of the 17 cases are in other shards" in done.out


@pytest.mark.parametrize("change", ["--seed 1", "--op PAD"])
def test_shards_of_another_run_fill_no_gap(cli, shards, change):
    shards[2].write_text(cli(f"{CHECK} --shard 3/3 {change}").out)
    done = cli("merge --format json", *shards)
    assert done.status == 1 and len(done.json["runs"]) == 2


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-20], "cut short"),
        (lambda text: "[]", "is not what"),
        (lambda text: text.replace('"index": 0', '"index": 99'), "is not what"),
        (lambda text: text.replace('"status": "passed"', '"status": "failed"'), "stale"),
    ],
)
def test_merge_names_a_bad_result(cli, shards, tmp_path, spoil, cause):
    (tmp_path / "bad.json").write_text(spoil(shards[0].read_text()))
    done = cli("merge", *shards, "bad.json")
    assert done.status == 2 and cause in done.err


@pytest.mark.parametrize("option", ["--shard 0/3", "--shard 4/3", "--shard 2", "--shard a/b", "--jobs -1"])
def test_bad_options(cli, option):
    assert cli(f"{CHECK} {option}").status == 2


def test_workers_give_the_result_of_one_run(cli):
    assert cli(f"{CHECK} --jobs 2").json == cli(CHECK).json


def test_a_batch_keeps_to_one_op_and_type():
    cases = [from_record(record) for record in RECORDS]
    batches = workers.batches(cases, range(len(cases)), 1)
    assert sorted(index for batch in batches for index in batch) == list(range(len(cases)))
    assert all(len({(RECORDS[k]["op"], RECORDS[k]["type"]) for k in batch}) == 1 for batch in batches)


class Fragile(workers.Checker):
    """Its process dies on one case and hangs on another, and it is wrong on results of 7 columns or more."""

    def check(self, case):
        if case.name == "fatal":
            os._exit(1)
        if case.name == "endless":
            threading.Event().wait()
        return Outcome(case, "failed", "wrong", 1.0) if case.node.ne[0] >= 7 else Outcome(case, "passed")


def test_a_worker_that_dies_costs_one_case(tmp_path):
    load = partial(
        read_cases, write_cases(tmp_path / "four.jsonl", pad(1), pad(2, name="fatal"), pad(3), pad(5))
    )
    outcomes = dict(Fragile(load, "cpu", None, 0, False, True).in_workers(load(), range(4), 1))
    assert [outcomes[k].status for k in range(4)] == ["passed", "crashed", "passed", "failed"]
    assert outcomes[1].detail == "the worker process died"
    assert outcomes[3].shrunk.case.node.ne == (7, 1, 1, 1)


def test_a_worker_that_hangs_costs_one_case(tmp_path):
    load = partial(read_cases, write_cases(tmp_path / "two.jsonl", pad(1, name="endless"), pad(2)))
    outcomes = dict(Fragile(load, "cpu", None, 0, False, True).in_workers(load(), range(2), 1, timeout=2))
    assert [(outcomes[k].status, outcomes[k].detail) for k in range(2)] == [
        ("crashed", "the worker process hung: no answer in 2 s, which --timeout sets"),
        ("passed", ""),
    ]


def test_by_default_a_driver_that_aborts_or_prints_spoils_no_result(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nfrom plugin_backend import Plugin, right\n"
        "backend = Plugin(lambda n, *xs: os.abort() if n == 2 else (os.write(1, b'noise'), right(n, *xs)))"
    )
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ggmlops.backends]\nplugin = mine:backend\n")
    sizes = [{"type": "f32", "ne": [n]} for n in (1, 2, 3)]
    write_cases("cases.jsonl", *({"op": "ADD", **each, "src": [each, each]} for each in sizes))
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", ".")])
    done = python("-m", "ggmlops", *CHECK.split(), "-d", "plugin", PYTHONPATH=path)
    (run,) = json.loads(done.stdout)["runs"]
    assert [case["status"] for case in run["cases"]] == ["passed", "crashed", "passed"]


@pytest.mark.parametrize("moment", ["ggmlops.checking.workers.check_case", "os.replace"])
def test_an_interrupted_run_leaves_the_old_result_whole(cli, tmp_path, monkeypatch, moment):
    assert cli(f"{CHECK} --out result.json").out == (old := (tmp_path / "result.json").read_text())

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(moment, interrupt)
    assert cli(f"{CHECK} --out result.json --seed 1").status == 130
    assert (tmp_path / "result.json").read_text() == old
    assert sorted(os.listdir()) == ["cases.jsonl", "result.json"]
