"""Cases: single nodes, from the registry's samples or from a file of JSON lines or of ggml's lines."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.descriptors import Op, registry
from ..core.errors import GraphError
from ..core.files import DataFileError, read_text, write_text
from ..core.tensor import Tensor
from ..interop.records import Record, build, check_form, to_record
from ..interop.upstream import RELEASED, Numbering, numbering
from . import ops_format

LONGEST_LINE = 2**20
_DATA = re.compile(r'"data"\s*:\s*"[^"]*"')


@dataclass(frozen=True)
class Case:
    """A node, or why ggmlops cannot build it."""

    op: str
    name: str
    node: Tensor | None
    problem: str = ""
    max_nmse: float | None = None

    @classmethod
    def of(cls, node: Tensor, name: str = "") -> "Case":
        return cls(node.op.name, name or node.name or signature(node), node)

    @property
    def record(self) -> Record | None:
        """All that is needed to run it again."""
        limit = {} if self.max_nmse is None else {"max_nmse": self.max_nmse}
        return to_record(self.node) | limit if self.node else None


def signature(node: Tensor) -> str:
    """The sources and the parameters that are not at their defaults."""
    words = [str(source.layout) for source in node.parents]
    for param in node.op.params:
        if (value := node.params[param.name]) != param.default:
            words.append(f"{param.name}={value:g}" if param.kind == "float" else f"{param.name}={value}")
    return f"{', '.join(words)} -> {'in place' if node.in_place else node.layout}"


def samples(ops: Iterable[Op]) -> list[Case]:
    return [Case.of(node) for op in ops for node in op.samples()]


def benchmarks(ops: Iterable[Op]) -> list[Case]:
    return [Case.of(node) for op in ops for node in op.benchmarks()]


def read_cases(path: Path) -> list[Case]:
    return parse_cases(read_text(path), str(path))


def parse_cases(text: str, origin: str) -> list[Case]:
    """Lines of either format. A malformed line is an error; an unknown node is not."""
    cases = []
    numbered = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        try:
            if len(line) > LONGEST_LINE and len(_DATA.sub("", line)) > LONGEST_LINE:
                raise ValueError(f'a line may have {LONGEST_LINE:,} characters, apart from its "data"')
            if ops_format.is_line(line):
                cases.append(from_line(line, numbering(), f"line {number}"))
                numbered[number] = line, cases[-1].node is not None
            elif line.strip():
                cases.append(from_record(json.loads(line), f"line {number}"))
        except json.JSONDecodeError as error:
            raise DataFileError(f"{origin}:{number}: not JSON: {error.msg} at column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise DataFileError(f"{origin}:{number}: {error}") from None
    if numbered and (sign := ops_format.other_version(numbered, numbering(), _fits)):
        raise DataFileError(f"{origin}:{sign}")
    return cases


def _fits(record: Record) -> bool:
    return from_record(record, knows_strides=False).node is not None


def write_cases(path: Path, cases: Iterable[Case]) -> Counter[str]:
    """Write ggml's lines if the name ends in .txt, else JSON lines. Counts why cases were left out."""
    lines = []
    left_out = Counter[str]()
    numbers = numbering() if path.name.lower().removesuffix(".gz").endswith(".txt") else None
    for case in cases:
        if case.node is None:
            left_out[case.problem] += 1
        elif numbers is None:
            lines.append(json.dumps({"name": case.name, **(case.record or {})}))
        elif reason := ops_format.obstacle(case.node, numbers):
            left_out[reason] += 1
        else:
            name = None if case.name == signature(case.node) else case.name
            lines.append(ops_format.to_line(case.node, numbers, name))
    write_text(path, "".join(f"{line}\n" for line in lines))
    return left_out


def from_line(line: str, numbers: Numbering = RELEASED, origin: str = "") -> Case:
    """A line carries no version, so one that makes no sense may be in another version's numbers."""
    record = ops_format.to_record(line, numbers)
    case = from_record(record, origin, knows_strides=False)
    op = record["op"]
    if case.node:
        return case
    hint = f"numbers were read as ggml {numbers.version}'s; --libggml names the library that wrote the file"
    if op.startswith("#"):
        return replace(case, problem=f"no op has the number {op[1:]} ({hint})")
    if op not in registry:
        number = f"number {line.split()[0]} in ggml {numbers.version}"
        return replace(case, problem=f"ggmlops has no op {op} ({number})")
    return replace(case, problem=f"the line does not fit {case.problem} ({hint})")


def from_record(record: Any, origin: str = "", knows_strides: bool = True) -> Case:
    check_form(record)
    name, max_nmse = record.get("name"), record.get("max_nmse")
    try:
        node = build(record, knows_strides)
    except GraphError as error:
        # The cause without the sources, since reports count the cases that share one.
        return Case(record["op"], name or origin, None, error.args[0])
    return replace(Case.of(node, name or ""), max_nmse=max_nmse)
