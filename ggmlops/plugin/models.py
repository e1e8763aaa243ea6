"""The graphs of a llama.cpp model, from a prompt and a step of the user's own build."""

import os
import tempfile
from pathlib import Path

from ..core.errors import DeviceError
from ..core.graph import Graph
from ..interop.upstream import FOLDER_VARIABLE
from ..runtime.discovery import DEFAULT_DEVICE, open_device
from .program import run_program
from .recorder import Recorder
from .session import Run

_PROMPT = "It rained all night, and by morning the river had covered the road to"
_TEXT = (
    "llama-completion",
    "-p",
    _PROMPT,
    "-n",
    "2",
    "-c",
    "256",
    "--temp",
    "0",
    "-no-cnv",
    "--ignore-eos",
    "-fit",
    "off",
)
_RANDOM_TOKENS = ("llama-bench", "-p", "16", "-n", "1", "-r", "1")
_LAST_LINES = 5


def record_model(model: Path, has_vocabulary: bool, with_data: bool) -> list[Graph]:
    """Without data nothing is loaded or computed."""
    name, *arguments = _TEXT if has_vocabulary else _RANDOM_TOKENS
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        raise DeviceError(
            f"{model} is a model, whose graphs come from llama.cpp: name a build with --libggml"
        )
    if not (program := Path(folder, name).expanduser()).is_file():
        raise DeviceError(f"the graphs of {model} come from {program}, which that build of llama.cpp lacks")
    recorder = Recorder(with_data)
    run = Run(open_device(DEFAULT_DEVICE), recorder=recorder, is_dry=not with_data)
    command = [str(program), "-m", os.path.abspath(model), "--no-warmup", "-ngl", "9999", *arguments]
    with tempfile.TemporaryFile() as log:
        if run_program(command, run, os.environ, log) or run.errors or not recorder.graphs:
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()[-_LAST_LINES:]
            raise DeviceError("\n".join([f"{name} could not run {model}:", *lines]))
    if run.refusals:  # those nodes ran on ggml's CPU, and so are in no graph
        raise DeviceError(f"{model} has a node that ggmlops cannot record: {next(iter(run.refusals))}")
    return recorder.graphs
