"""The commands that ask what runs where: devices, ops and supports."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ..checking.cases import signature
from ..core.descriptors import Op, registry
from ..core.errors import size_text
from ..interop.records import to_record
from ..runtime import discovery
from ..runtime.backend import Capabilities, Coverage, Target
from .nodes import node_from_options
from .options import Devices, FormatOption
from .output import Format, Table, show


def devices(format: FormatOption = Format.table) -> None:
    """What can run here, and what is missing for the rest?"""
    found = discovery.devices()
    usable = [
        {
            "name": info.name,
            "backend": info.backend,
            "kind": info.kind,
            "memory": info.capabilities.memory,
            "description": info.description,
        }
        for info in found
    ]
    rows = [
        (info.name, str(info.kind), _memory(info.capabilities.memory), info.description) for info in found
    ]
    rows += [(name, "unavailable", "", reason) for name, reason in found.unavailable.items()]
    missing = [{"backend": name, "reason": reason} for name, reason in found.unavailable.items()]
    show(
        format,
        {"devices": usable, "unavailable": missing},
        Table(("device", "kind", "memory", "about"), rows),
    )


def _memory(nbytes: int) -> str:
    return size_text(nbytes) if nbytes < Capabilities.memory else "unknown"


def describe(op: Op, devices: Sequence[Target] = ()) -> dict[str, Any]:
    """On these devices, or else on every backend that can answer without one."""
    coverage = {each.name: each.backend.coverage(op) or _sampled(each, op) for each in devices} or {
        name: backend.coverage(op) for name, backend in discovery.backends().items()
    }
    params = [
        {"name": param.name, "word": param.word, "type": param.kind, "choices": list(param.choices)}
        for param in op.params
    ]
    return {
        "op": op.name,
        "summary": op.summary,
        "sources": list(op.sources),
        "params": params,
        "backends": {
            name: {"support": each.level, "limits": each.limits, "why": each.why}
            for name, each in coverage.items()
            if each
        },
    }


def _sampled(device: Target, op: Op) -> Coverage | None:
    """A gate that is no table, such as real ggml's, is asked about each of the op's samples."""
    if op.is_view:
        return Coverage("yes")
    verdicts = [device.supports_op(node) for node in op.samples()]
    if not (refused := [each.reason for each in verdicts if not each]):
        return Coverage("yes") if verdicts else None
    why = statistics.mode(refused).removeprefix(f"{op.name} on ").split(": ", 1)[-1]
    if len(refused) == len(verdicts):
        return Coverage("no", "", why)
    return Coverage("partly", f"{len(verdicts) - len(refused)} of {len(verdicts)} samples", why)


def support_table(described: list[dict[str, Any]]) -> Table:
    def cell(answer: dict[str, str] | None) -> str:
        return ": ".join(filter(None, (answer["support"], answer["limits"]))) if answer else ""

    names = list(dict.fromkeys(name for op in described for name in op["backends"]))
    rows = [[op["op"], *(cell(op["backends"].get(name)) for name in names)] for op in described]
    return Table(("op", *names), rows)


def reasons_table(described: list[dict[str, Any]]) -> Table:
    """Each reason once, with the ops and the devices that it holds for."""
    refusing: dict[tuple[str, str], list[str]] = {}
    for op in described:
        for name, answer in op["backends"].items():
            if answer["why"]:
                refusing.setdefault((op["op"], answer["why"]), []).append(name)
    refused: dict[tuple[str, str], list[str]] = {}
    for (op_name, why), names in refusing.items():
        refused.setdefault((", ".join(names), why), []).append(op_name)
    return Table(("op", "refused on", "why"), [(", ".join(ops), *key) for key, ops in refused.items()])


def ops(
    names: Annotated[list[str] | None, typer.Argument(metavar="OP", show_default=False)] = None,
    device: Devices = None,
    format: FormatOption = Format.table,
) -> None:
    """Each op on each backend. Ops that you name come with the reasons, and one op with its op_params."""
    targets = [discovery.target(name) for name in device or ()]
    described = [describe(registry[name], targets) for name in names or registry]
    parts: list[Table | str] = [support_table(described)]
    if names:
        parts.append(reasons_table(described))
    if len(described) == 1:
        (op,) = described
        rows = [
            (each["word"], each["name"], ", ".join(each["choices"]) or each["type"]) for each in op["params"]
        ]
        title = f"{op['op']}({', '.join(op['sources'])}): {op['summary']}"
        parts = [title, *parts, Table(("op_params word", "parameter", "type"), rows)]
    show(format, {"ops": described}, *parts)


def supports(
    op: Annotated[str, typer.Argument(metavar="OP")],
    type: Annotated[str, typer.Option(help="The first source's type.")] = "f32",
    ne: Annotated[
        str, typer.Option(metavar="A,B,C,D", help="The first source's sizes, fastest first.")
    ] = "8,8",
    param: Annotated[
        list[str] | None,
        typer.Option(
            metavar="K=V", help="A parameter; or the result's type=T or ne=A,B where the op takes one."
        ),
    ] = None,
    src: Annotated[
        list[str] | None,
        typer.Option(metavar="TYPE:A,B,C,D", help="A further source. By default it is like the first."),
    ] = None,
    device: Devices = None,
    format: FormatOption = Format.table,
) -> None:
    """Does this very node run there, and why not? With no --device, every backend's gate is asked."""
    node = node_from_options(registry[op], f"{type}:{ne}", src or [], param or [])
    everyone = [name for name, backend in discovery.backends().items() if backend.coverage(node.op)]
    verdicts = {target.name: target.supports_op(node) for target in map(discovery.target, device or everyone)}
    answers = [
        {"device": name, "supported": bool(each), "reason": each.reason} for name, each in verdicts.items()
    ]
    rows = [(name, "yes" if each else "no", each.reason) for name, each in verdicts.items()]
    data = {"node": to_record(node), "verdicts": answers}
    show(format, data, f"{node.op.name} {signature(node)}", Table(("device", "supported", "reason"), rows))
    raise typer.Exit(0 if all(verdicts.values()) else 1)
