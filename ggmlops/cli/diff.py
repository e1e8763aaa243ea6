"""The diff command."""

import os
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ..checking import diff as finder
from ..checking.check import LARGE_BYTES, largest_bytes
from ..checking.diff_report import COLUMNS, NodeDiff
from ..core.descriptors import require
from ..core.errors import GraphError
from ..core.types import Array
from ..interop.upstream import FOLDER_VARIABLE
from ..runtime.discovery import DEFAULT_DEVICE, target
from .graphs import GRAPH_HELP, read_graph
from .options import DeviceOption, FormatOption, RewriteOption
from .output import Format, Table, progress, show


def diff(
    graph: Annotated[str, typer.Argument(metavar="GRAPH", help=GRAPH_HELP)],
    device: DeviceOption = DEFAULT_DEVICE,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="DEVICE",
            help="Or reference, torch or FILE.npz. Default: the CPU, or for the CPU the reference.",
        ),
    ] = None,
    input: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE.npy", help="Inputs that are left out are drawn.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the inputs that are drawn.")] = 0,
    max_nmse: Annotated[float | None, typer.Option(help="One tolerance for every inexact op.")] = None,
    rewrite: RewriteOption = False,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For the first wrong node. Default: node-N-OP.jsonl.")
    ] = None,
    all: Annotated[
        bool, typer.Option("--all", help="List every node, not only the wrong ones and the worst few.")
    ] = False,
    format: FormatOption = Format.table,
) -> None:
    """Which is the first node that goes wrong? It is saved with its inputs, for check to replay."""
    if save:  # found out before the long run
        require(
            save.name.endswith((".jsonl", ".jsonl.gz")), f"--save takes a .jsonl or .jsonl.gz, got {save}"
        )
        require(save.parent.is_dir() and not save.is_dir(), f"cannot write {save}: it is no file in a folder")
    inputs = dict(map(_input, input or ()))
    require(len(inputs) == len(input or ()), "--input names one input twice")
    found = finder.diff(
        read_graph(graph, with_data=True),
        inputs,
        device=device,
        against=against,
        rewrite=rewrite,
        max_nmse=max_nmse,
        seed=seed,
        progress=partial(progress, label=device),
    )
    first = found.first
    lines = found.findings()
    is_brief = format in (Format.table, Format.md) and not all
    if is_brief:
        lines = [*(f"{line}; --all lists them" for line in found.left_out()), *lines]
    saved = first and first.case and (save or Path(f"node-{first.index}-{first.node.op.name}.jsonl"))
    try:
        if first and saved:
            found.save(saved)
            lines.append(f"saved with its inputs; replay it with: {_replay(first, saved)}")
    finally:  # a full disk must not cost the findings
        table = Table(COLUMNS, [each.cells() for each in (found.notable if is_brief else found.nodes)])
        show(format, found.to_json() | {"saved": saved and str(saved)}, table, *lines)
    raise typer.Exit(0 if found.ok else 1)


def _input(text: str) -> tuple[str, Array]:
    name, equals, file = text.partition("=")
    require(equals, f"--input takes NAME=FILE.npy, got {text!r}")
    try:
        with Path(file).expanduser().open("rb") as opened:
            return name, np.lib.format.read_array(opened)
    except (OSError, ValueError, EOFError) as error:
        raise GraphError(f"cannot read {file} as .npy: {getattr(error, 'strerror', None) or error}") from None


def _replay(first: NodeDiff, saved: Path) -> str:
    device = first.device if first.culprit == finder.REFERENCE else first.culprit
    is_large = largest_bytes(first.node) >= LARGE_BYTES
    build = ["--libggml", os.environ[FOLDER_VARIABLE]] if target(str(device)).backend.is_real_ggml else []
    return shlex.join(
        ["ggmlops", "check", *build, "-d", str(device), "--cases", str(saved), *["--large"] * is_large]
    )
