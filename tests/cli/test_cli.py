"""The command line: answers, formats, exit statuses and bad input."""

import csv
import io
import re
import sys

import pytest

import ggmlops as gg
from ggmlops.interop.records import to_record
from ggmlops.runtime.kernel_table import KernelBackend, KernelTable
from support import BACKENDS, INTERPRETER, PAD_CASE, need_device, python, write_cases

CIRCULAR_CASE = PAD_CASE | {"op_params": [1, 1, 0, 0, 0, 0, 0, 0, 1], "name": "wraps"}
GRAPH = """import ggmlops as gg
def wraps():
    return gg.clamp(gg.pad_circular(gg.new_tensor("f32", [64], "x"), 64), 0, 1)
def invalid():
    return gg.repeat(gg.new_tensor("f32", [4]), [6])
def fails():
    return 1 / 0
def number():
    return 3
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "graph.py").write_text(GRAPH)
    write_cases("pads.jsonl", PAD_CASE, CIRCULAR_CASE)
    write_cases("circular.jsonl", CIRCULAR_CASE)
    write_cases("empty.jsonl")


def test_devices_lists_each_backend(cli, device):
    done = cli("devices --format json")
    (entry,) = [each for each in done.json["devices"] if each["name"] == device]
    assert done.status == 0 and entry["memory"] > 0 and entry["description"]
    assert (entry["kind"] == "emulated") == (device == INTERPRETER)


def test_devices_gives_the_cause_and_the_cure(cli):
    gg.register_backend(KernelBackend("absent", KernelTable(), "no_such_driver", "install it"))
    done = cli("devices")
    (line,) = [line for line in done.out.splitlines() if line.startswith("absent")]
    assert all(words in line for words in ("unavailable", "no_such_driver", "install it"))
    assert done.status == 0 and "cpu-numba" in done.out


def test_ops_has_every_op_with_its_limits(cli):
    ops = {each["op"]: each["backends"] for each in cli("ops --format json").json["ops"]}
    assert list(ops) == list(gg.registry)
    assert [ops["REPEAT_BACK"][name]["support"] for name in BACKENDS] == [
        "yes",
        "partly",
        "no",
        "partly",
        "partly",
    ]
    pad = ops["PAD"]["opencl"]
    assert (pad["support"], pad["limits"]) == ("partly", "not circular=True") and "#16985" in pad["why"]


def test_an_op_that_is_named_comes_with_the_reasons(cli):
    assert re.search(r"^PAD +opencl +llama.cpp #16985: .* ignore the flag$", cli("ops pad").out, re.MULTILINE)


@pytest.mark.usefixtures("libggml")
def test_ops_takes_devices_and_asks_real_ggml(cli):
    done = cli("ops pad arange reshape -d sycl -d ggml:CPU --format json")
    pad, arange, reshape = (each["backends"] for each in done.json["ops"])
    assert list(pad) == ["sycl-dpctl", "ggml:CPU"] and pad["sycl-dpctl"]["limits"] == "not circular=True"
    verdicts = [bool(gg.supports_op("ggml:CPU", node)) for node in gg.registry["ARANGE"].samples()]
    assert arange["ggml:CPU"]["limits"] == f"{sum(verdicts)} of {len(verdicts)} samples"
    assert arange["ggml:CPU"]["support"] == "partly" and arange["ggml:CPU"]["why"]
    assert reshape["ggml:CPU"]["support"] == "yes"


def test_one_op_shows_its_op_params(cli):
    assert re.search(r"^8 +circular +bool", cli("ops pad").out, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "refusing"),
    [
        ("PAD --ne 4,3 --param lp0=1", []),
        ("pad --ne 4,3 --param lp0=1 --param circular=true", ["opencl", "sycl-dpctl"]),
        ("CPY --type f32 --param type=i32", ["opencl", "sycl-dpctl"]),
        ("CPY --type i32 --src f16:64", ["opencl", "sycl-dpctl"]),
        ("REPEAT_BACK --param ne=4,4", ["opencl"]),
        ("REPEAT_BACK --type f16 --param ne=4,4", ["cuda-torch", "opencl", "sycl-dpctl"]),
        ("CLAMP --param min=-inf --param max=.5 --param in_place=true", []),
    ],
)
def test_supports(cli, arguments, refusing):
    done = cli(f"supports {arguments} --format json", *(f"-d{name}" for name in BACKENDS))
    refusals = [each for each in done.json["verdicts"] if not each["supported"]]
    assert [each["device"] for each in refusals] == refusing
    assert all(each["reason"] for each in refusals)
    assert done.status == bool(refusing)


def test_supports_asks_every_backend_and_gives_a_case(cli):
    answer = cli("supports PAD --ne 4,3 --param lp0=1 --param rp0=1 --format json").json
    assert {each["device"] for each in answer["verdicts"]} >= set(BACKENDS)
    assert answer["node"] == PAD_CASE


def test_explain_a_graph(cli):
    done = cli("explain graph.py:wraps -d opencl --format json")
    pad, clamp = done.json["nodes"][1:]
    assert (pad["device"], clamp["device"], done.status) == ("cpu-numba", "opencl", 1)
    assert "circular=True" in pad["reason"]
    assert (done.json["splits"], done.json["copied_bytes"]) == (["cpu-numba", "opencl"], 512)
    assert cli("explain graph.py:wraps -d cuda").status == 0


def test_explain_sums_the_fallbacks_with_their_costs(cli, tmp_path):
    x = gg.new_tensor("f32", [4])
    pads = [gg.pad_circular(gg.neg(x), count) for count in (4, 4, 12)]
    gg.save_graph(tmp_path / "pads.gguf", gg.Graph([gg.neg(each) for each in pads]))
    found = cli("explain -d opencl --format json", tmp_path / "pads.gguf").json
    costs = [
        (each["result"], each["nodes"], each["splits"], each["copied_bytes"]) for each in found["fallbacks"]
    ]
    assert costs == [("f32[8]", 2, 2, 2 * (16 + 32)), ("f32[16]", 1, 1, 16 + 64)]


def test_explain_a_file_of_cases(cli):
    done = cli("explain pads.jsonl -d sycl -d cuda --format json")
    assert [each["device"] for each in done.json["nodes"]] == ["sycl-dpctl", "cuda-torch"]
    assert done.status == 1
    assert cli("explain pads.jsonl -d cuda").status == 0
    assert cli("explain empty.jsonl").status == 1


def test_check_counts_what_ran_and_what_was_refused(cli, device):
    done = cli(f"check -d {device} --cases pads.jsonl --seed 7 --format json")
    (run,), refused = done.json["runs"], int(device in ("opencl", "sycl-dpctl"))
    assert (run["device"], run["seed"], done.status) == (device, 7, 0)
    assert [run[key] for key in ("passed", "failed", "crashed", "refused")] == [2 - refused, 0, 0, refused]
    assert run["cases"][1]["name"] == "wraps"


def test_check_takes_several_devices_and_a_second_opinion(cli):
    opencl = need_device("opencl")
    runs = cli(f"check -d cpu -d {opencl} --against cpu --cases pads.jsonl --format json").json["runs"]
    assert [(run["against"], run["passed"]) for run in runs] == [("cpu-numba", 2), ("cpu-numba", 1)]


def test_check_runs_an_ops_samples(cli):
    (run,) = cli("check --op scale --format json").json["runs"]
    assert run["passed"] == len(run["cases"]) == len(list(gg.registry["SCALE"].samples()))


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize("cases", ["empty.jsonl", "pads.jsonl --op CLAMP", "circular.jsonl -d opencl"])
def test_running_no_case_is_no_success(cli, command, cases):
    need_device("opencl")
    assert cli(f"{command} --cases {cases}").status == 1


def test_bench_times_a_case_beside_a_copy(cli, device):
    done = cli(f"bench -d {device} --against cpu --cases pads.jsonl --rounds 1 --format json")
    if device == INTERPRETER:
        assert done.status == 2 and "emulated" in done.err
        return
    zeros, circular = done.json["runs"][0]["cases"]
    assert (done.status, zeros["bytes"]) == (0, 4 * (12 + 18))
    assert zeros["seconds"] and zeros["others"]["copy"] and zeros["others"]["cpu-numba"]
    assert (circular["seconds"] is None) == ("circular=True" in circular["note"])
    assert (circular["seconds"] is None) == (device in ("opencl", "sycl-dpctl"))


def test_bench_leaves_torch_out_of_a_quantised_case(cli):
    node = gg.get_rows(gg.new_tensor("q8_0", [32, 4]), gg.new_tensor("i32", [2]))
    done = cli("bench --rounds 1 --format json --cases", write_cases("rows.jsonl", to_record(node)))
    (case,) = done.json["runs"][0]["cases"]
    assert done.status == 0 and case["seconds"] and not case["others"].get("torch")


COMMANDS = {
    "devices": "cpu-numba",
    "ops PAD CLAMP": "CLAMP",
    "supports PAD": "opencl",
    "explain graph.py:wraps": "CLAMP(1)",
    "explain circular.jsonl": "wraps",
    "check --cases circular.jsonl": "PAD",
    "bench --cases circular.jsonl --rounds 1": "wraps",
}


@pytest.mark.parametrize(("command", "cell"), COMMANDS.items())
def test_each_format(cli, command, cell):
    table, as_json, md, as_csv = (cli(command, "--format", each) for each in ("table", "json", "md", "csv"))
    assert [(each.status, each.err) for each in (table, as_json, md, as_csv)] == [(0, "")] * 4
    assert cell in table.out.split() and as_json.json["schema"] == 1
    assert f"| {cell} |" in md.out and "\n|---|" in md.out
    head, *rows = csv.reader(io.StringIO(as_csv.out))
    assert {len(row) for row in rows} == {len(head)} and any(cell in row for row in rows)


@pytest.mark.parametrize("command", ["ops", "ops PAD", "explain graph.py:wraps -d opencl"])
@pytest.mark.parametrize("width", [80, 50])
def test_a_table_fits_a_terminal_with_every_word_whole(cli, monkeypatch, command, width):
    piped = cli(command).out
    assert all(line == line.rstrip() for line in piped.splitlines())
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("NO_COLOR", "1")
    shown = cli(command).out
    assert set(shown.replace("─", "").split()) == set(piped.replace("─", "").split())
    assert max(len(line) for line in shown.splitlines() if "  " in line) <= width


def test_a_cases_name_stays_text(cli):
    name = "=1+1 | <b> [red]x[/red] \x1b[2J é"
    write_cases("named.jsonl", PAD_CASE | {"name": name})
    table, as_json, md, as_csv = (
        cli("explain named.jsonl --format", each) for each in ("table", "json", "md", "csv")
    )
    assert name.replace("\x1b", " ") in table.out
    assert as_json.json["nodes"][0]["name"] == name
    assert r"\| \<b>" in md.out
    assert ",'=1+1" in as_csv.out


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("ops PDA", "did you mean 'PAD'"),
        ("supports CLMAP", "did you mean 'CLAMP'"),
        ("supports PAD -d opncl", "did you mean 'opencl'"),
        ("supports PAD --type bf61", "did you mean 'bf16'"),
        ("supports PAD --param circulr=1", "did you mean 'circular'"),
        ("supports PAD --param circular", "NAME=VALUE"),
        ("supports PAD --param circular=maybe", "circular must be true or false"),
        ("supports ADD --param in_place=no", "in_place must be true or false"),
        ("supports PAD --param type=f16", "the result is f32[8,8], not f16[8,8]"),
        ("supports CLAMP --param ne=3", "the result is f32[8,8], not f32[3]"),
        ("supports PAD --param type=3", "unknown type"),
        ("supports PAD --ne 4by3", "'4by3'"),
        ("supports PAD --ne 1,2,3,4,5", "1 to 4"),
        ("supports PAD --src f32:4", "takes the sources a"),
        ("supports REPEAT", "ne is needed; give it with --param"),
        ("supports WIN_PART", "w is needed; give it with --param"),
        ("explain graph.py", "graph.py:FUNCTION"),
        ("explain graph.py:warps", "did you mean 'wraps'"),
        ("explain graph.py:invalid", "graph.py:5: REPEAT"),
        ("explain graph.py:fails", "graph.py:7: ZeroDivisionError"),
        ("explain graph.py:number", "must be a Tensor"),
        ("explain missing.py:graph", "no file missing.py"),
        ("explain missing.jsonl", "cannot read missing.jsonl"),
        ("check --op PDA", "did you mean 'PAD'"),
        ("check --op PAD -d cpu-nunba", "did you mean 'cpu-numba'"),
        ("check --op PAD --against sicl", "did you mean 'sycl'"),
        ("check --cases .", "Is a directory"),
        ("check --cases graph.py", "graph.py:1:"),
        ("bench --op PAD -d cpu:9", "cpu-numba:9"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, command, words):
    done = cli(command)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert words in done.err


@pytest.mark.parametrize("command", ["chek", "supports", "ops --format xml", "check --seed -1"])
def test_bad_usage_has_status_2(cli, command):
    done = cli(command)
    assert (done.status, done.out) == (2, "") and "Usage" in done.err


def test_help_and_version(cli):
    assert all(name in cli("-h").out for name in ("devices", "ops", "supports", "explain", "check", "bench"))
    assert re.fullmatch(r"ggmlops \d+\.\d+\S*\n", cli("--version").out)
    assert re.search(r"--version +Print", cli("-h").out)


@pytest.mark.parametrize("command", ["ops", "supports PAD", "explain graph.py:wraps -d cuda"])
def test_questions_import_no_driver(command):
    done = python("-X", "importtime", "-m", "ggmlops", *command.split())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "ggmlops.cli" in imported
    assert not imported & {"numba", "llvmlite", "torch", "triton", "pyopencl", "dpctl", "ml_dtypes"}


def test_import_loads_no_driver_and_no_command_line():
    loaded = set(python("-c", "import ggmlops, sys; print(*sys.modules)").stdout.split())
    assert "ggmlops" in loaded and not loaded & {"numba", "torch", "pyopencl", "dpctl", "typer", "rich"}
