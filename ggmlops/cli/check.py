"""The check command."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..checking import workers
from ..checking.cases import samples
from ..checking.check import CheckRun, Outcome
from ..checking.gradients import gradient_samples
from ..checking.ops_format import omissions
from ..checking.results import selection_of
from ..core.descriptors import require
from ..core.files import write_text
from ..interop.records import to_record
from ..interop.upstream import numbering
from ..runtime.discovery import DEFAULT_DEVICE, open_device
from .graphs import cases_text, file_of
from .options import (
    Against,
    CasesFile,
    Devices,
    FormatOption,
    Ops,
    require_own_files,
    select_cases,
    write_chosen,
)
from .output import Format, as_json, progress
from .results import show_runs


def check(
    device: Devices = None,
    op: Ops = None,
    cases: CasesFile = None,
    case: Annotated[str | None, typer.Option(metavar="LINE", help="One line of such a file.")] = None,
    against: Against = None,
    seed: Annotated[int, typer.Option(min=0, help="For the inputs.")] = 0,
    large: Annotated[
        bool, typer.Option("--large", help="Also run cases that are skipped for their size.")
    ] = False,
    uniform: Annotated[
        bool,
        typer.Option("--uniform", help="Only uniform values, as in ggml's own tests. It is much quicker."),
    ] = False,
    grad: Annotated[
        bool, typer.Option("--grad", help="Check each op's gradient, against finite differences.")
    ] = False,
    shrink: Annotated[bool, typer.Option(help="Find a small case for each fault.")] = True,
    save_cases: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the cases: ggml's lines if FILE ends in .txt.")
    ] = None,
    save_faults: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Likewise, the smallest case of each fault.")
    ] = None,
    shard: Annotated[
        str,
        typer.Option(metavar="I/N", help="Run the I-th of N parts of the cases; `merge` joins the results."),
    ] = "1/1",
    jobs: Annotated[
        int,
        typer.Option(
            "--jobs",
            "-j",
            min=0,
            metavar="N",
            envvar="GGMLOPS_JOBS",
            help="Worker processes. 0 runs the cases in this process.",
        ),
    ] = 1,
    timeout: Annotated[
        float,
        typer.Option(
            min=0.1, max=10**6, metavar="SECONDS", help="A case that takes longer counts as a hang."
        ),
    ] = workers.TIMEOUT,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the result as JSON, once it is whole.")
    ] = None,
    format: FormatOption = Format.table,
) -> None:
    """Is the device right, and does its gate tell the truth? Fallback is off."""
    number, count = _parsed(shard)
    require(not (cases and case is not None), "give --cases or --case, but not both")
    require(not (grad and (against or out)), "--grad takes neither --against nor --out")
    require_own_files([cases and file_of(str(cases))], [save_cases, save_faults, out])
    load = partial(
        select_cases,
        cases_text(cases) if cases else case,
        str(cases or "--case"),
        op,
        gradient_samples if grad else samples,
    )
    chosen = load()
    other = open_device(against) if against else None
    devices = [open_device(name) for name in device or [DEFAULT_DEVICE]]
    indices = workers.shard(chosen, number, count)
    selection = selection_of(chosen)
    runs = []
    saved = []
    write_chosen(save_cases, [chosen[index] for index in indices])
    for opened in devices:
        checker = workers.Checker(
            load, opened.name, other.name if other else None, seed, large, shrink and not grad, grad, uniform
        )
        finished = (
            checker.in_workers(chosen, indices, jobs, timeout) if jobs else checker.here(chosen, indices)
        )
        outcomes = dict(pair for _, pair in zip(progress(indices, opened.name), finished, strict=True))
        runs.append(CheckRun(opened, other, seed, [outcomes[index] for index in indices]))
        data = runs[-1].to_json()
        numbered = [{"index": index, **each} for index, each in zip(indices, data.pop("cases"), strict=True)]
        saved.append(data | selection | {"cases": numbered})
    if out:
        write_text(out, as_json({"runs": saved}) + "\n")
    show_runs(format, saved, *(line for run in runs for line in _reports(run)))
    faults = [each.shrunk or each for run in runs for each in run.outcomes if each.is_fault]
    write_chosen(save_faults, {id(each): each.case for each in faults}.values())
    raise typer.Exit(0 if all(run.ok for run in runs) else 1)


def _parsed(shard: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise typer.BadParameter(f"must be I/N, with I from 1 to N; got {shard!r}", param_hint="--shard")
    return int(found[1]), int(found[2])


def _reports(run: CheckRun) -> Iterator[str]:
    """Each small case once, in the lines that a bug report needs."""
    found: dict[int, list[Outcome]] = {}
    for outcome in run.outcomes:
        if outcome.shrunk:
            found.setdefault(id(outcome.shrunk), []).append(outcome.shrunk)
    for small, *more in found.values():
        node = small.case.node
        assert node is not None
        shared = f" (shrunk from {len(more) + 1} cases)" if more else ""
        yield f"{small.case.op} {small.case.name} {small.status}{shared}: {small.detail}"
        yield f"  case: {json.dumps(to_record(node))}"
        if run.device.backend.is_real_ggml and (line := small.ggml_line):
            lacks = f" (without {' and '.join(omissions(node))})" if omissions(node) else ""
            yield f"  test-backend-ops --test-file, for ggml {numbering().version}{lacks}: {line}"
