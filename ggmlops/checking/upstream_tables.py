"""The CSV that ggml's test-backend-ops writes, such as llama.cpp's docs/ops/*.csv."""

import csv
import io
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..core.files import DataFileError, read_text
from .matrix import Column, Trial, columns_of
from .results import parsed, runs_in

_NEEDED = ("backend_name", "op_name", "op_params", "test_mode", "supported", "error_message")
_SEPARATORS = ",;\t|"
_FLAGS = {"0": "0", "0.0": "0", "false": "0", "1": "1", "1.0": "1", "true": "1"}  # as spreadsheets write them
_SETTING = re.compile(r"(\w+)=(\[[^\]]*\]|[^,]*)")


def read_columns(paths: Iterable[Path]) -> list[Column]:
    """From our results and ggml's tables."""
    runs, upstream = [], []
    for path in dict.fromkeys(paths):
        text = read_text(path)
        if is_json(text):
            runs += runs_in(path, parsed(path, text))
        else:
            upstream += read_table(path, text)
    return columns_of(runs) + upstream


def is_json(text: str) -> bool:
    return text.lstrip().startswith("{")


def read_table(path: Path, text: str) -> list[Column]:
    """A column for each backend. In the mode `support` only the gate was asked, so a yes is a claim."""
    found: defaultdict[str, list[Trial]] = defaultdict(list)
    for row in _rows(path, text):
        if row["test_mode"] in ("support", "test"):
            found[row.get("backend_reg_name") or row["backend_name"]].append(_trial(row))
    if not found:
        raise DataFileError(f"{path} has no row of the modes `support` or `test`")
    return [
        Column("Metal" if name == "MTL" else name, "upstream", f"from {path.name}", trials)
        for name, trials in found.items()
    ]


def _rows(path: Path, text: str) -> Iterator[dict[str, str]]:
    """The rows under the head, which may follow a title. The head shows which separator the file has."""
    head = next((line for line in text.splitlines() if _NEEDED[0] in line.lower()), "")
    separator = max(_SEPARATORS, key=head.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows = ([cell.strip() for cell in row] for row in reader)
    try:
        heads = ([cell.lower() for cell in row] for row in rows)
        names = next((each for each in heads if _NEEDED[0] in each), [])
        if lacking := [name for name in _NEEDED if name not in names]:
            raise DataFileError(
                f"{path} is neither the JSON of `ggmlops check` nor the CSV of test-backend-ops: "
                f"it has no column {lacking[0]}"
            )
        for cells in rows:
            if not any(cells) or [cell.lower() for cell in cells] == names:  # joined files repeat the head
                continue
            row = dict(zip(names, cells, strict=False))
            if None in map(row.get, _NEEDED) or not row["op_name"]:
                raise DataFileError(f"{path}:{reader.line_num}: the row is cut short, or names no op")
            if (supported := _FLAGS.get(row["supported"].lower())) is None:
                raise DataFileError(
                    f"{path}:{reader.line_num}: `supported` must be 0 or 1, got {row['supported']!r:.40}"
                )
            op = row["op_name"].upper()
            mode = row["test_mode"].lower()
            yield row | {"op_name": op, "test_mode": mode, "supported": supported}
    except csv.Error as error:
        raise DataFileError(f"{path}:{reader.line_num}: {error}") from None


def _trial(row: dict[str, str]) -> Trial:
    op, params, mode = row["op_name"], row["op_params"], row["test_mode"]
    if row["supported"] == "0":
        status = "refused"
    elif mode == "support":
        status = "claimed"
    else:
        status = "failed" if row["error_message"] else "passed"
    command = f"test-backend-ops {mode} -b {shlex.quote(row['backend_name'])} -o"
    detail = row["error_message"] if status == "failed" else ""
    traits = {key: value for key, value in _SETTING.findall(params) if not value.startswith("[")}
    return Trial(op, params, status, detail, f"{op}({params})", command, traits)
