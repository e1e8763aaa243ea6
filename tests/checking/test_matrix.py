"""The matrix: its cells, ggml's own tables, baselines, and a saved result as a device."""

import csv
import gzip
import io
import json
import shlex
from pathlib import Path

import pytest

import ggmlops as gg
from ggmlops.checking.limits import rule_in
from ggmlops.checking.matrix import columns_of
from ggmlops.checking.results import read_runs
from plugin_backend import CASE as ADD_CASE
from plugin_backend import Plugin, fails, right, wrong
from support import PAD_CASE, need_device, write_cases

CIRCULAR_CASE = PAD_CASE | {"op_params": [1, 1, 0, 0, 0, 0, 0, 0, 1], "name": "wraps"}
TABLE = """"backend_name","op_name","op_params","test_mode","supported","error_message","backend_reg_name"
"MTL0","PAD","type=f32,ne_a=[4,3,1,1],circular=0","support","1","yes","MTL"
"MTL0","PAD","type=f32,ne_a=[5,3,1,1],circular=1","support","0","no","MTL"
"MTL0","ADD","type=f16,ne=[1,1,1,1]","support","1","yes","MTL"
"MTL0","ROLL","shift0=3","support","0","no","MTL"
"MTL0","NEG","type=f32","test","1","test failed","MTL"
"MTL0","ABS","type=f32","test","1","","MTL"
"""
GRAPH = """import ggmlops as gg
def graph():
    x = gg.new_tensor("f32", [4, 3])
    return [gg.pad_ext(x, 1, 1), gg.pad_ext_circular(x, 1, 1), gg.pad_ext(x, 1, 2), x + gg.tensor([1.0] * 4)]
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cases("cases.jsonl", PAD_CASE, CIRCULAR_CASE, ADD_CASE)
    Path("Metal.csv").write_text(TABLE)


@pytest.fixture
def checked(cli):
    def run(device, out, *options):
        if callable(device):
            gg.register_backend(Plugin(device))
        name = "plugin" if callable(device) else need_device(device)
        cli(f"check -d {name} --cases cases.jsonl --no-shrink --out {out}", *options)
        return out

    return run


def cells(done):
    head, *rows = csv.reader(io.StringIO(done.out))
    return {label: {row[0]: row[at] for row in rows if row[at]} for at, label in enumerate(head) if at}


def test_each_kind_of_cell(cli, checked):
    files = [checked("opencl", "a.json"), checked("cuda-torch", "b.json.gz"), checked(wrong, "c.json")]
    done = cli("matrix --format csv", *files, "Metal.csv")
    (opencl, cuda, plugin, metal) = cells(done).items()
    assert opencl[1] == {"ADD": "passed", "PAD": "partly: has no kernel for circular=True"}
    assert cuda[0] in ("cuda-torch (gpu)", "cuda-torch:interpreter (emulated)")
    assert plugin == ("plugin (cpu)", {"ADD": "failed: 1 of 1", "PAD": "refused"})
    assert metal == (
        "Metal (upstream)",
        {
            "ABS": "passed",
            "ADD": "claimed",
            "NEG": "failed: 1 of 1",
            "PAD": "partly: none with circular=1",
            "ROLL": "refused",
        },
    )
    assert done.status == 1 and cli("matrix a.json b.json.gz").status == 0
    assert (
        cells(cli("matrix --format csv", checked(fails, "d.json")))["plugin (cpu)"]["ADD"]
        == "crashed: 1 of 1"
    )


def test_shards_are_one_column_and_machines_are_two(cli, checked):
    shards = [checked("cpu-numba", f"{k}.json", "--shard", f"{k}/2") for k in (1, 2)]
    assert "more are in other shards" in cli("matrix", shards[0]).out
    other = json.loads(Path(shards[0]).read_text())
    other["runs"][0]["description"] = "elsewhere"
    Path("other.json").write_text(json.dumps(other))
    here, there = cli("matrix --format json", *shards, "other.json").json["columns"]
    assert here["cells"]["PAD"] == {"level": "passed", "words": "", "counts": {"passed": 2}}
    assert (here["missing"], there["label"]) == (0, "cpu-numba (cpu), elsewhere")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(cli, checked, encoding):
    result = Path(checked("cpu-numba", "a.json"))
    clean = cli("matrix a.json Metal.csv")
    for path in (result, Path("Metal.csv")):
        text = "\r\n" + path.read_text().replace("\n", "\r\n\r\n")
        path.write_bytes(gzip.compress(text.encode(encoding)) if path == result else text.encode(encoding))
    assert cli("matrix a.json Metal.csv") == clean


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("title", ["", "sep=;\n", "Metal, M2 Ultra\n\n"])
def test_a_table_as_spreadsheets_save_it(cli, separator, title):
    clean, saved = cli("matrix Metal.csv --format json"), io.StringIO()
    head, *rows = csv.reader(io.StringIO(TABLE))
    rows[0][4], rows[1][4] = "1.0", "FALSE"
    csv.writer(saved, delimiter=separator).writerows([[name.title() for name in head], *rows, [""] * 7])
    Path("Metal.csv").write_text(title + saved.getvalue())
    assert cli("matrix Metal.csv --format json") == clean


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it has no column backend_name"),
        (TABLE[:-30], "bad:7: the row is cut short"),
        (TABLE.replace('"0","no"', '"n/a","no"'), "bad:3: `supported` must be 0 or 1, got 'n/a'"),
        (TABLE.splitlines()[0], "has no row"),
        ('{"schema": 2, "runs": []}', "has schema 2"),
        ('{"schema": 1, "runs": [{}]}', "lacks a field"),
        ('{"schema": 1', "cut short"),
    ],
)
def test_a_bad_file_is_named(cli, text, words):
    Path("bad").write_text(text)
    done = cli("matrix bad")
    assert done.status == 2 and words in done.err and "bad" in done.err


def changes(cli, *arguments):
    done = cli("matrix --format json --baseline", *arguments)
    found = [(each["op"], each["change"], each["cases"]) for each in done.json["losses"]]
    assert done.status == bool(found)
    return found


@pytest.mark.parametrize("baseline", ["baseline.json", "good.json"])
def test_a_baseline_names_each_loss(cli, checked, monkeypatch, baseline):
    cli("matrix --save-baseline baseline.json", checked(right, "good.json"))
    assert changes(cli, baseline, "good.json") == []
    assert changes(cli, baseline, checked(wrong, "now.json")) == [("ADD", "began to fail", 1)]
    assert changes(cli, baseline, checked(right, "now.json", "--op", "PAD")) == [
        ("ADD", "was not checked", 1)
    ]
    assert changes(cli, baseline, "now.json", "--partial") == []
    assert changes(cli, baseline, checked("cpu-numba", "now.json")) == [("", "has no result", 1)]
    monkeypatch.setattr(Plugin, "supports_op", lambda *_: gg.Verdict(False, "not today"))
    assert changes(cli, baseline, checked(right, "now.json")) == [("ADD", "lost support", 1)]
    assert "not today" in cli("matrix now.json --baseline", baseline).out


def test_a_partial_result_updates_only_its_part_of_a_baseline(cli, checked):
    cli("matrix --save-baseline kept.json", checked(right, "good.json"))
    for part in (checked(right, "pad.json", "--op", "PAD"), checked("cpu-numba", "cpu.json")):
        cli("matrix --baseline kept.json --partial --save-baseline kept.json", part)
    assert changes(cli, "kept.json", "good.json") == [("", "has no result", 3)]
    bad = checked(wrong, "bad.json")
    assert changes(cli, "kept.json", bad, "--partial") == [("ADD", "began to fail", 1)]
    cli("matrix --baseline kept.json --partial --save-baseline kept.json", bad)
    assert changes(cli, "kept.json", bad, "--partial") == []


def test_a_known_fault_and_a_gain_are_no_loss(cli, checked):
    cli("matrix --save-baseline baseline.json", checked(wrong, "bad.json"))
    assert (
        changes(cli, "baseline.json", "bad.json")
        == changes(cli, "baseline.json", checked(right, "good.json"))
        == []
    )


def test_a_comparison_names_the_gains(cli, checked):
    (gain,) = cli(
        "matrix --format json --baseline", checked(wrong, "bad.json"), checked(right, "good.json")
    ).json["gains"]
    assert (gain["op"], gain["change"], gain["cases"]) == ("ADD", "was fixed", 1)
    assert cli("matrix --format json --baseline good.json good.json").json["gains"] == []


def test_a_table_of_ggmls_is_a_baseline(cli):
    swapped = TABLE.replace('circular=1","support","0"', 'circular=1","support","1"')
    Path("new.csv").write_text(swapped.replace('1,1]","support","1"', '1,1]","support","0"'))
    done = cli("matrix new.csv --baseline Metal.csv --format json")
    assert [(each["op"], each["change"]) for each in done.json["losses"]] == [("ADD", "lost support")]
    assert [(each["op"], each["change"]) for each in done.json["gains"]] == [
        ("PAD", "gained support, or is new")
    ]
    assert done.status == 1


def test_a_table_of_ggmls_is_a_device_that_makes_claims(cli):
    Path("graph.py").write_text(GRAPH)
    done = cli("explain graph.py:graph -d Metal.csv --format json")
    assert [node["status"] for node in done.json["nodes"]] == ["claimed", "refused", "claimed", "unseen"]
    assert done.json["nodes"][1]["reason"] == "the table claims 0 of its 1 cases with f32, circular=True"
    assert done.status == 1


def test_a_baseline_replaces_no_result(cli, checked):
    done = cli("matrix a.json --save-baseline", checked("cpu-numba", "a.json"))
    assert done.status == 2 and "runs" in json.loads(Path("a.json").read_text())


def test_a_cases_command_runs_that_very_case_again(cli, checked):
    write_cases("cases.jsonl", ADD_CASE | {"max_nmse": 1e-9, "name": "'; rm x"})
    (column,) = columns_of(read_runs(Path(checked(wrong, "a.json", "--seed", "5"))))
    (trial,) = column.trials
    program, *arguments = *shlex.split(trial.program), trial.case
    (again,) = cli("", *arguments, "--format", "json").json["runs"][0]["cases"]
    assert (program, again["status"], again["detail"]) == ("ggmlops", "failed", trial.detail)


def test_a_result_answers_only_for_the_nodes_that_it_saw(cli, checked):
    Path("graph.py").write_text(GRAPH)
    done = cli("explain graph.py:graph --format json -d", checked("opencl", "result.json"))
    assert [node["status"] for node in done.json["nodes"]] == ["passed", "refused", "unseen", "unseen"]
    assert done.status == 1 and "circular=True" in done.json["nodes"][1]["reason"]
    assert "unseen" in cli("explain graph.py:graph --format html -d result.json").out
    assert cli("explain graph.py:graph -d result.json -d cpu").status == 2


def test_a_graphs_nodes_travel_to_a_device_and_its_answers_come_back(cli, checked):
    Path("graph.py").write_text(GRAPH)
    cli("explain graph.py:graph --save-cases cases.jsonl")
    assert "data" not in Path("cases.jsonl").read_text()
    for graph in ("graph.py:graph", "cases.jsonl"):
        done = cli("explain", graph, "-d", checked("cpu-numba", "result.json"))
        assert done.status == 0 and "cpu-numba (cpu): 4 passed" in done.out


def test_a_limit_leaves_out_the_layout_that_broke_it():
    reason = "TRI on ggml:CPU: ggml's TRI needs contiguous matrices, not f32[25,6,2] nb=4,112,896"
    assert rule_in(reason) == "ggml's TRI needs contiguous matrices"
