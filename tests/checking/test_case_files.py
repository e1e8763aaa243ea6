"""Files of cases, as people and tools save them."""

import gzip
import json
import os
import pickle

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import from_record, read_cases
from ggmlops.core.files import DataFileError
from ggmlops.interop.records import to_record
from support import PAD_CASE, write_cases

LINE = json.dumps(PAD_CASE | {"name": "größe"}, ensure_ascii=False)
CLEAN = f"{LINE}\n{LINE}\n"
SAVED = {
    "plain.jsonl": CLEAN.encode(),
    "crlf.jsonl": CLEAN.replace("\n", "\r\n").encode(),
    "cr.jsonl": CLEAN.replace("\n", "\r").encode(),
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "utf-16.jsonl": CLEAN.encode("utf-16"),
    "unpacked-by-a-browser.jsonl.gz": CLEAN.encode(),
    "no-last-newline.jsonl": CLEAN.strip().encode(),
    "blank-lines.jsonl": f"\n  {LINE}\t\n \n{LINE}\n\n".encode(),
    "packed.jsonl.gz": gzip.compress(CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_to_save_gives_the_same_cases(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    cases = read_cases(tmp_path / name)
    assert [(case.name, to_record(case.node)) for case in cases] == [("größe", PAD_CASE)] * 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (LINE[:-1], "Expecting"),
        ("[1]", "must be a JSON object"),
        ('{"type": "f32", "ne": [1]}', '"op" must be'),
        (json.dumps(PAD_CASE | {"ne": "6,3"}), '"ne" must be a list of integers, got "6,3"'),
        (json.dumps(PAD_CASE | {"op_params": [0.5]}), '"op_params" must be a list of integers'),
        (json.dumps(PAD_CASE | {"src": [3]}), '"src" must be an object or null'),
        (json.dumps(PAD_CASE | {"src": [{"type": "f32", "ne": [1], "data": "?"}]}), "base64"),
    ],
)
def test_a_malformed_line_is_an_error_with_its_number(tmp_path, line, words):
    (tmp_path / "bad.jsonl").write_text(f"{LINE}\n\n{line}\n", encoding="utf-8")
    with pytest.raises(DataFileError, match=f"bad.jsonl:3: .*{words}"):
        read_cases(tmp_path / "bad.jsonl")


def test_a_file_cut_short_is_an_error(tmp_path):
    (tmp_path / "cut.gz").write_bytes(SAVED["packed.jsonl.gz"][:-9])
    with pytest.raises(DataFileError, match=r"cannot read .*cut\.gz: .*ended before"):
        read_cases(tmp_path / "cut.gz")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"op": "NO_SUCH_OP"}, "unknown op"),
        ({"type": "f16"}, "the result is f32[6,3], not f16[6,3]"),
        ({"ne": [7, 3]}, "not f32[7,3]"),
        ({"op_params": [1, 1, 0, 0, 0, 0, 0, 0, 0, 1]}, "op_params[9] = 1 has no meaning"),
        ({"src": []}, "a must be a Tensor"),
    ],
)
def test_a_node_that_cannot_be_built_is_skipped_with_the_cause(cli, tmp_path, change, words):
    file = write_cases(tmp_path / "cases.jsonl", PAD_CASE | change, PAD_CASE | {"ggml_cpu": True})
    first, second = cli("check --format json --cases", file).json["runs"][0]["cases"]
    assert (first["status"], second["status"]) == ("skipped", "passed")
    assert words in first["detail"]


def test_a_case_keeps_its_data():
    node = gg.clamp(gg.transpose(gg.tensor([[1.0, np.inf], [-3.0, 0.5]])), -1, 2)
    again = from_record(json.loads(json.dumps(to_record(node)))).node
    assert gg.compute(again).reshape(2, 2).tolist() == [[1, -1], [2, 0.5]]


def test_a_line_has_a_limit_that_its_data_does_not_count_against(tmp_path):
    (tmp_path / "long.jsonl").write_text(json.dumps(PAD_CASE | {"name": "x" * 2**20}))
    with pytest.raises(DataFileError, match=r"long\.jsonl:1: a line may have 1,048,576 characters"):
        read_cases(tmp_path / "long.jsonl")
    (case,) = read_cases(write_cases(tmp_path / "data.jsonl", to_record(gg.neg(gg.tensor(np.ones(2**19))))))
    assert case.node.ne[0] == 2**19


def test_a_file_has_a_limit_packed_or_not(tmp_path, monkeypatch):
    with open(tmp_path / "sparse.jsonl", "wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(DataFileError, match=r"holds more than 2\.0 GiB"):
        read_cases(tmp_path / "sparse.jsonl")
    monkeypatch.setattr("ggmlops.core.files.MOST_BYTES", 2**20)
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(bytes(2**21)))
    with pytest.raises(DataFileError, match=r"holds more than 1\.0 MiB"):
        read_cases(tmp_path / "bomb.gz")


@pytest.mark.parametrize(("nb", "words"), [([0, 0], "the limit is 64.0 GiB"), ([4, 2**22], "exceeds")])
def test_a_huge_tensor_is_never_allocated(cli, nb, words):
    case = {"op": "SUM", "type": "f32", "ne": [1], "src": [{"type": "f32", "ne": [2**20, 2**20], "nb": nb}]}
    done = cli("check --large --case", json.dumps(case))
    assert done.status == 1 and words in done.out


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("command", ["check --cases ", "explain ", "matrix ", "diff g.py:g --input x="])
def test_loading_a_file_runs_no_code(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pickled").write_bytes(pickle.dumps(Trap()))
    np.save("objects.npy", np.array([Trap()]))
    assert [cli(command + name).status for name in ("pickled", "objects.npy")] == [2, 2]
    assert not os.path.exists("sprung")
