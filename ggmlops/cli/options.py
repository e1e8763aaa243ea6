"""Options that several commands share."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from ..checking.cases import Case, read_cases
from ..descriptors import Op, registry
from .output import Format

FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
Devices = Annotated[
    list[str] | None, typer.Option("--device", "-d", metavar="BACKEND[:WHICH]", help="Repeat it for several.")
]
Against = Annotated[str | None, typer.Option(metavar="DEVICE", help="A second device to compare with.")]
Ops = Annotated[
    list[str] | None, typer.Option("--op", metavar="OP", help="Only this op. Repeat it for several.")
]
CasesFile = Annotated[
    Path | None, typer.Option("--cases", metavar="FILE", help="JSON lines, optionally .gz.")
]


def select_cases(
    file: Path | None, names: list[str] | None, built_in: Callable[[Iterable[Op]], list[Case]]
) -> list[Case]:
    """The cases of a file, or else the registry's own, for the ops that were asked for."""
    ops = list(dict.fromkeys(registry[name] for name in names or registry))
    if file is None:
        return built_in(ops)
    wanted = {op.name for op in ops}
    return [case for case in read_cases(file) if not names or case.op.upper() in wanted]
