"""Options that several commands share."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from ..checking.cases import Case, parse_cases, write_cases
from ..core.descriptors import Op, registry
from ..core.files import DataFileError
from ..interop.upstream import FOLDER_VARIABLE, numbering
from .output import Format

FormatOption = Annotated[
    Format, typer.Option("--format", case_sensitive=False, help="How to print the result.")
]
DeviceOption = Annotated[str, typer.Option("--device", "-d", metavar="BACKEND[:WHICH]")]
Devices = Annotated[
    list[str] | None, typer.Option("--device", "-d", metavar="BACKEND[:WHICH]", help="Repeat it for several.")
]
RewriteOption = Annotated[
    bool, typer.Option("--rewrite", help="Where a device refuses an op, use an equivalent that it accepts.")
]
Against = Annotated[str | None, typer.Option(metavar="DEVICE", help="A second device to compare with.")]
Ops = Annotated[
    list[str] | None, typer.Option("--op", metavar="OP", help="Only this op. Repeat it for several.")
]
CasesFile = Annotated[
    Path | None,
    typer.Option(
        "--cases", metavar="FILE", help="JSON lines, what test-export-graph-ops writes, or a graph."
    ),
]
_LibGgml = Annotated[
    str | None,
    typer.Option(
        metavar="FOLDER", help=f"Where a build of ggml has its libraries. Default: ${FOLDER_VARIABLE}."
    ),
]


def with_libggml(command: Callable[..., None]) -> Callable[..., None]:
    """The command with the option --libggml, which stands for the environment variable."""

    @wraps(command)
    def run(libggml: str | None = None, **options: Any) -> None:
        if libggml:
            os.environ[FOLDER_VARIABLE] = libggml
            numbering()  # a wrong folder is an error even if nothing else would look there
        command(**options)

    signature = inspect.signature(command, eval_str=True)
    option = inspect.Parameter("libggml", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_LibGgml)
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), option])  # type: ignore[attr-defined]
    run.__annotations__ = {**command.__annotations__, "libggml": _LibGgml}
    return run


def select_cases(
    text: str | None, origin: str, names: list[str] | None, built_in: Callable[[Iterable[Op]], list[Case]]
) -> list[Case]:
    """The cases in a text, or else the registry's own, for the ops that were asked for."""
    ops = list(dict.fromkeys(registry[name] for name in names or registry))
    if text is None:
        return built_in(ops)
    wanted = {op.name for op in ops}
    return [case for case in parse_cases(text, origin) if not names or case.op.upper() in wanted]


def require_own_files(inputs: Sequence[Path | None], outputs: Sequence[Path | None]) -> None:
    """Before the work, since afterwards its time would be lost."""
    for path in filter(None, outputs):
        if sum(path.resolve() == each.resolve() for each in (*inputs, *outputs) if each) > 1:
            raise DataFileError(f"cannot write {path}: another option names the same file")
        if path.is_dir() or not path.parent.is_dir():
            raise DataFileError(f"cannot write {path}: name a file in a folder that exists")


def write_chosen(path: Path | None, cases: Iterable[Case]) -> None:
    for reason, count in write_cases(path, cases).items() if path else ():
        print(f"ggmlops: {count} left out of {path}: {reason!r:.200}", file=sys.stderr)
