"""The `ggmlops` command. Exit status: 0 yes or passed, 1 no or failed, 2 bad usage or input."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from ..errors import DeviceError, GraphError
from ..files import DataFileError
from ..own_ops import load_installed_ops
from .bench import bench
from .capabilities import devices, ops, supports
from .check import check
from .diff import diff
from .explain import explain
from .matrix import matrix
from .options import with_libggml
from .results import merge

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help, which shows a flag as a flag
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (devices, ops, supports, explain, check, merge, matrix, bench, diff):
    app.command(short_help=command.__doc__)(with_libggml(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ggmlops {metadata.version('ggmlops')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it and exit.")
    ] = False,
) -> None:
    """What runs where, is it right, and how fast?"""


def main() -> None:
    for problem in load_installed_ops():
        print(f"ggmlops: {problem}", file=sys.stderr)
    try:
        app(prog_name="ggmlops")
    except (GraphError, DeviceError, DataFileError) as error:
        print(f"ggmlops: {error}", file=sys.stderr)
        sys.exit(2)
