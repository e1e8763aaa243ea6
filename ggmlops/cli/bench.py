"""The bench command."""

import statistics
from typing import Annotated, Any

import typer

from ..checking.bench import Timing, bench_case, replay_overhead
from ..checking.cases import benchmarks
from ..core.errors import DeviceError
from ..runtime.backend import Device
from ..runtime.discovery import DEFAULT_DEVICE, open_device
from .graphs import cases_text
from .options import Against, CasesFile, DeviceOption, FormatOption, Ops, select_cases
from .output import Format, Table, progress, show


def bench(
    device: DeviceOption = DEFAULT_DEVICE,
    op: Ops = None,
    cases: CasesFile = None,
    against: Against = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contestant takes.")] = 9,
    format: FormatOption = Format.table,
) -> None:
    """How fast, beside a plain copy and the peers in the same run?"""
    chosen = select_cases(cases_text(cases) if cases else None, str(cases), op, benchmarks)
    opened = open_device(device)
    other = open_device(against) if against else None
    if opened.info.kind == "emulated":
        raise DeviceError(f"{opened.name} is emulated, so its times would mean nothing")
    timings = [bench_case(case, opened, other, rounds) for case in progress(chosen, opened.name)]
    overhead = None if op or cases else replay_overhead(opened)
    data: dict[str, Any] = {"device": opened.name, "description": opened.info.description}
    data["against"] = other and {"device": other.name, "description": other.info.description}
    data |= {"cases": [timing.to_json() for timing in timings], "replay_seconds_per_node": overhead}
    show(format, {"runs": [data]}, _table(timings), *_totals(opened, other, timings, overhead))
    has_crashed = any(timing.note.startswith("crashed") for timing in timings)
    raise typer.Exit(0 if any(timing.seconds for timing in timings) and not has_crashed else 1)


def _peers(timings: list[Timing]) -> list[str]:
    return list(dict.fromkeys(name for timing in timings for name in timing.others if name != "copy"))


def _table(timings: list[Timing]) -> Table:
    peers = _peers(timings)
    rows = []
    for timing in timings:
        cells = [""] * (3 + len(peers))
        if seconds := timing.seconds:
            cells = [f"{seconds * 1e6:,.1f}", f"{timing.nbytes / seconds / 1e9:,.1f}"]
            cells += [f"{timing.others['copy'] / seconds:.0%}"]
            cells += [
                f"{timing.others[name] / seconds:.2f}x" if name in timing.others else "" for name in peers
            ]
        rows.append([timing.case.op, timing.case.name, *cells, timing.note])
    return Table(("op", "case", "us", "GB/s", "of copy", *(f"vs {name}" for name in peers), "note"), rows)


def _totals(
    device: Device, against: Device | None, timings: list[Timing], overhead: float | None
) -> list[str]:
    lines = [f"{each.name}: {each.info.description}" for each in (device, against) if each]
    for name in _peers(timings):
        ratios = [
            each.others[name] / each.seconds for each in timings if each.seconds and name in each.others
        ]
        lines.append(f"speed against {name}, geometric mean: {statistics.geometric_mean(ratios):.2f}x")
    if overhead:
        lines.append(f"replay of 1,000 tiny nodes: {overhead * 1e6:.2f} us a node")
    return lines
