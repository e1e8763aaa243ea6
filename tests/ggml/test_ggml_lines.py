"""The files of ggml's test-export-graph-ops and test-backend-ops. None of this needs ggml."""

import gzip
from types import SimpleNamespace

import pytest

import ggmlops as gg
from ggmlops.checking import ops_format
from ggmlops.checking.cases import from_line, read_cases, samples, write_cases
from ggmlops.core.files import DataFileError
from ggmlops.interop.upstream import RELEASED, Numbering

PAD = "61 0 6 3 1 1 16 1 1 0 0 0 0 0 0 1 0 0 0 0 0 0 0 1 0 4 3 1 1 4 16 48 48"
SLEEP = "99 0 4 1 1 1 1 5 1 0 4 1 1 1 4 16 16 16 -"


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.replace("1 1", "1\t 1").rstrip().encode()),
    ],
)
def test_lines_are_read_however_they_were_saved(tmp_path, save):
    (tmp_path / "ops.txt").write_bytes(save(f"{PAD}  k 7 (view)\n{PAD} -\n{PAD}\n"))
    named, *unnamed = read_cases(tmp_path / "ops.txt")
    assert (named.op, named.name, named.node.ne) == ("PAD", "k 7 (view)", (6, 3, 1, 1))
    assert [case.name for case in unnamed] == ["f32[4,3], lp0=1, rp0=1, circular=True -> f32[6,3]"] * 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (PAD[:-3], "expected source 0's four strides, got the end of the line"),
        (PAD.replace(" 6 ", " six "), "expected the result's four sizes, got 'six'"),
        (PAD.replace(" 16 1 1", " 99 1 1"), "0 to 16 op_params, got 99"),
        ("61 0 6 3 1 1 0 -1", "0 to 10 sources, got -1"),
        ("PAD 0 6 3", "not JSON"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, line, words):
    (tmp_path / "ops.txt").write_text(f"{PAD} -\n\n{line}\n")
    with pytest.raises(DataFileError, match=rf"ops\.txt:3: .*{words}"):
        read_cases(tmp_path / "ops.txt")


def test_a_line_that_does_not_fit_says_whose_numbers_were_used():
    for line, words in (
        (PAD.replace("61", "2", 1), "does not fit ADD"),
        (PAD.replace("61", "500", 1), "no op has the number 500"),
        (PAD.replace("61 0", "61 77", 1), "unknown type '#77'"),
    ):
        problem = from_line(line).problem
        assert words in problem
        assert "ggml 1.0.0's; --libggml" in problem


@pytest.mark.parametrize("after", ["ADD", "DIAG", "TOP_K_MASK"])
def test_a_file_in_another_versions_numbers_is_refused(cli, tmp_path, after):
    """That version has one more op, so every later one has the next number."""
    names = list(RELEASED.names[""])
    names.insert(names.index(after) + 1, "ANOTHER")
    other, x = Numbering("0.9", {**RELEASED.names, "": names}), gg.new_tensor("f32", [4, 4])
    nodes = x + x, x * x, gg.rms_norm(x, 1e-5), gg.mul_mat(x, x), gg.soft_max(x), gg.swiglu(x), gg.gelu(x)
    for numbering, status in ((RELEASED, 0), (other, 2)):
        (file := tmp_path / "ops.txt").write_text("\n".join(ops_format.to_line(n, numbering) for n in nodes))
        done = cli("explain", file)
        assert done.status == status
    assert not done.out and "probably from another version of ggml" in done.err and "--libggml" in done.err


def test_a_line_with_a_mode_that_ggmlops_lacks_does_not_refuse_the_file(tmp_path):
    (tmp_path / "ops.txt").write_text(f"{PAD.replace('0 0 1 0 0', '0 0 1 7 0', 1)} -\n{SLEEP}\n")
    pad, sleep = read_cases(tmp_path / "ops.txt")
    assert "op_params[9] = 7" in pad.problem and sleep.op == "SLEEP"


def test_another_versions_numbers_are_translated_both_ways():
    older = Numbering("0.9", {"": ["NONE", "UNARY", "PAD"], "UNARY": ["GELU", "ABS"]})
    node = from_line(line := f"2{PAD[2:]} -", older).node
    assert (node.op.name, ops_format.to_line(node, older)) == ("PAD", line)
    assert older.decode(1, [0, 9]) == ("GELU", [RELEASED.names["UNARY"].index("GELU"), 9])
    gelu = SimpleNamespace(op=SimpleNamespace(name="GELU", group="UNARY"), op_params=(8, 9))
    assert older.encode(gelu) == (1, (0, 9))


@pytest.mark.parametrize("op", gg.registry)
def test_samples_survive_as_lines(tmp_path, op):
    cases = samples([gg.registry[op]])
    left_out = write_cases(tmp_path / "ops.txt", cases)
    written = [case.node for case in cases if not ops_format.obstacle(case.node, RELEASED)]
    assert left_out.total() == len(cases) - len(written)
    for node, case in zip(written, read_cases(tmp_path / "ops.txt"), strict=True):
        assert case.node, case.problem
        assert (case.node.op, case.node.op_params, case.node.ne) == (node.op, node.op_params, node.ne)
        assert [each.layout for each in case.node.src] == [each.layout for each in node.src]


def test_the_commands_name_an_unknown_op_and_answer_the_rest(cli, tmp_path):
    (file := tmp_path / "ops.txt").write_text(f"{SLEEP}\n{PAD} my pad\n")
    sleep, pad = cli("explain -d opencl --format json", file).json["nodes"]
    assert (sleep["op"], sleep["reason"]) == ("SLEEP", "ggmlops has no op SLEEP (number 99 in ggml 1.0.0)")
    assert pad["device"] == "cpu-numba"

    done = cli("check --cases", file, "--save-cases", tmp_path / "out.txt")
    assert (done.status, (tmp_path / "out.txt").read_text()) == (0, f"{PAD} my pad\n")
    assert "1 left out" in done.err


def test_check_overwrites_no_input_and_tries_its_outputs_first(cli, tmp_path):
    (file := tmp_path / "ops.txt").write_text(SLEEP)
    for output in (file, tmp_path / "absent/ops.txt"):
        done = cli("check --cases", file, "--save-faults", output)
        assert (done.status, done.out, file.read_text()) == (2, "", SLEEP)
        assert f"cannot write {output}" in done.err
