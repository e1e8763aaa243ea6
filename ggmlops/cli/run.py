"""The run command."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..core.descriptors import require
from ..core.errors import GgufError
from ..interop.gguf_files import load_gguf
from ..interop.graph_files import VERSION_KEY, save_graphs
from ..plugin.program import run_program
from ..plugin.recorder import Recorder
from ..plugin.session import Run
from ..runtime.discovery import DEFAULT_DEVICE, open_device
from .options import DeviceOption, require_own_files
from .output import printable

_MOST_REASONS = 10


class Fallback(StrEnum):
    warn = "warn"
    allow = "allow"
    error = "error"


def run(
    program: Annotated[list[str], typer.Argument(metavar="-- PROGRAM [ARGS]...", show_default=False)],
    device: DeviceOption = DEFAULT_DEVICE,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save its distinct graphs as GGUF.")
    ] = None,
    record_data: Annotated[
        bool, typer.Option("--record-data", help="With their weights and their real inputs.")
    ] = False,
    fallback: Annotated[
        Fallback, typer.Option(case_sensitive=False, help="What a node that the device refuses means.")
    ] = Fallback.warn,
) -> None:
    """Run an unmodified ggml program with ggmlops as its GPU, ggmlops0."""
    require(record or not record_data, "--record-data needs --record FILE")
    require_own_files([], [record])
    if record and record.exists() and record.stat().st_size:  # it could be the model that the program reads
        require(_is_recording(record), f"cannot write {record}: it exists, and holds no graph")
    environment = dict(os.environ)  # before a driver adds to it
    recorder = Recorder(record_data) if record else None
    done = Run(open_device(device), fallback == Fallback.error, recorder)
    gc.set_threshold(100_000)  # plans are many small objects that stay, which the usual rate keeps searching
    status = run_program(program, done, environment)
    for line in _summary(done, fallback, status):
        print(f"ggmlops: {printable(line)}", file=sys.stderr)
    if record and recorder and recorder.graphs:
        save_graphs(record, recorder.graphs)
        limit = ", and left the later ones out, for its size" * recorder.is_cut_short
        print(f"ggmlops: saved {_counted(len(recorder.graphs), 'graph')} in {record}{limit}", file=sys.stderr)
    if status < 0:
        _end_by(-status)
    has_failed = not done.nodes or done.errors or (done.refusals and fallback == Fallback.error)
    raise typer.Exit(status or int(bool(has_failed)))


def _is_recording(path: Path) -> bool:
    try:
        return VERSION_KEY in load_gguf(path).metadata
    except GgufError:
        return False


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _summary(done: Run, fallback: Fallback, status: int) -> Iterator[str]:
    refused = done.refusals.total()
    if done.nodes:
        ran = f"{done.device.name} ran {_counted(done.nodes, 'node')} in {_counted(done.graphs, 'graph')}"
        yield f"{ran}, and refused {_counted(refused, 'distinct node') if refused else 'none'}"
    elif done.processes:
        yield "the program computed nothing on ggmlops0"
    elif status == 0:
        yield "the program never looked for a device; it must use ggml as shared libraries to find ggmlops0"
    if fallback != Fallback.allow:
        yield from (f"  {count} x {reason}" for reason, count in done.refusals.most_common(_MOST_REASONS))
        if len(done.refusals) > _MOST_REASONS:
            yield f"  and {_counted(len(done.refusals) - _MOST_REASONS, 'more reason')}"


def _end_by(number: int) -> None:
    """As the program did, so that a shell sees the same. A core dump of ours would only mislead."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.stderr.flush()
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
