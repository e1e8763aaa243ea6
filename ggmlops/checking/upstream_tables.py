"""The CSV that ggml's test-backend-ops writes, such as llama.cpp's docs/ops/*.csv."""

import csv
import io
import re
import shlex
from collections import defaultdict
from pathlib import Path

from ..files import DataFileError
from .matrix import Column, Trial

_NEEDED = ("backend_name", "op_name", "op_params", "test_mode", "supported", "error_message")
_SETTING = re.compile(r"(\w+)=(\[[^\]]*\]|[^,]*)")


def read_table(path: Path, text: str) -> list[Column]:
    """A column for each backend. In the mode `support` only the gate was asked, so a yes is a claim."""
    rows = csv.DictReader(io.StringIO(text.lstrip(), newline=""))
    found: defaultdict[str, list[Trial]] = defaultdict(list)
    try:
        if lacking := [name for name in _NEEDED if name not in (rows.fieldnames or ())]:
            raise DataFileError(
                f"{path} is neither the JSON of `ggmlops check` nor the CSV of test-backend-ops: "
                f"it has no column {lacking[0]}"
            )
        for row in rows:
            if not any(str(cell or "").strip() for cell in row.values()):
                continue
            if None in map(row.get, _NEEDED) or row["supported"] not in ("0", "1"):
                raise DataFileError(
                    f"{path}:{rows.line_num}: the row is cut short, or `supported` is not 0 or 1"
                )
            if row["test_mode"] in ("support", "test"):
                found[row.get("backend_reg_name") or row["backend_name"]].append(_trial(row))
    except csv.Error as error:
        raise DataFileError(f"{path}:{rows.line_num + 1}: {error}") from None
    if not found:
        raise DataFileError(f"{path} has no row of the modes `support` or `test`")
    return [
        Column("Metal" if name == "MTL" else name, "upstream", f"from {path.name}", trials)
        for name, trials in found.items()
    ]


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
