"""The commands that ask what runs where: devices, ops and supports."""

from typing import Annotated, Any

import typer

from .. import discovery
from ..checking.cases import signature, to_record
from ..descriptors import Op, registry
from ..errors import size_text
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
        (info.name, str(info.kind), size_text(info.capabilities.memory), info.description) for info in found
    ]
    rows += [(name, "unavailable", "", reason) for name, reason in found.unavailable.items()]
    missing = [{"backend": name, "reason": reason} for name, reason in found.unavailable.items()]
    show(
        format,
        {"devices": usable, "unavailable": missing},
        Table(("device", "kind", "memory", "about"), rows),
    )


def describe(op: Op) -> dict[str, Any]:
    coverage = {name: backend.coverage(op) for name, backend in discovery.backends().items()}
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
            name: {"support": each.level, "limits": each.limits} for name, each in coverage.items() if each
        },
    }


def support_table(described: list[dict[str, Any]]) -> Table:
    names = list(dict.fromkeys(name for op in described for name in op["backends"]))
    rows = [
        [op["op"], *(": ".join(filter(None, op["backends"].get(name, {}).values())) for name in names)]
        for op in described
    ]
    return Table(("op", *names), rows)


def ops(
    names: Annotated[list[str] | None, typer.Argument(metavar="OP", show_default=False)] = None,
    format: FormatOption = Format.table,
) -> None:
    """Each op on each backend. With one op, also its parameters and their op_params words."""
    described = [describe(registry[name]) for name in names or registry]
    parts: list[Table | str] = [support_table(described)]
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
