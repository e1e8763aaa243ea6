"""The `ggmlops` command. Exit status: 0 yes or passed, 1 no or failed, 2 bad usage or input."""

import atexit
import gc
import io
import sys
from collections.abc import Iterable
from importlib import import_module, metadata
from typing import Annotated

import typer

from ..core.errors import DeviceError, GgufError, GraphError
from ..core.files import DataFileError
from ..runtime.discovery import load_installed_ops
from .options import with_libggml

# Each command with its module, which is loaded only if the command is needed.
COMMANDS = {
    "devices": "capabilities",
    "ops": "capabilities",
    "supports": "capabilities",
    "explain": "explain",
    "check": "check",
    "merge": "results",
    "matrix": "matrix",
    "bench": "bench",
    "diff": "diff",
    "convert": "convert",
    "run": "run",
}


@atexit.register
def _skip_the_last_collection() -> None:
    """Python's search for garbage at exit takes a sixth of a short command's time."""
    if not sys.modules.keys() & {"triton", "pyopencl"}:  # these would report leaks
        gc.freeze()


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ggmlops {metadata.version('ggmlops')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it and exit.")
    ] = False,
) -> None:
    """What runs where, is it right, and how fast?"""


def application(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # plain help, which shows a flag as a flag
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in names:
        command = getattr(import_module(f".{COMMANDS[name]}", __name__), name)
        if name == "run":  # the program has a ggml of its own, and all that follows its name
            app.command(short_help=command.__doc__, context_settings={"allow_interspersed_args": False})(
                command
            )
        else:
            app.command(short_help=command.__doc__)(with_libggml(command))
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows gives a pipe a code page, which lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    for problem in load_installed_ops():
        print(f"ggmlops: {problem}", file=sys.stderr)
    app = application([name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS)
    try:
        app(prog_name="ggmlops")
    except (GraphError, GgufError, DeviceError, DataFileError) as error:
        print(f"ggmlops: {error}", file=sys.stderr)
        sys.exit(2)
