"""Train a LoRA adapter for a Llama model, which stays quantised. llama.cpp loads it with --lora."""

import hashlib
import json
import math
import os
import sys
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

import ggmlops as gg
import llama
from checkpoints import BadModel
from llama_model import Llama
from llama_text import Vocabulary
from lora import Adapted

HELD_OUT = 0.1  # of the text, at its end
MOST_HELD_WINDOWS = 8
MOST_TEXT_BYTES = 2**24  # the tokenizer needs some 200 times as much
WARM_UP = 10  # steps


def read_tokens(
    path: Path, vocabulary: Vocabulary, length: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The tokens to train on, and windows of the others."""
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise BadModel(f"{path} has more than 16 MiB")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeError:
        raise BadModel(f"{path} is not text in UTF-8 or UTF-16") from None
    tokens = np.array(vocabulary.encode(text), np.int32)
    if tokens.size < 2 * (length + 1):
        raise BadModel(f"{path} has {tokens.size} tokens; --length {length} needs {2 * (length + 1)} or more")
    held = min(max(int(tokens.size * HELD_OUT) // (length + 1), 1), MOST_HELD_WINDOWS) * (length + 1)
    return tokens[:-held], tokens[-held:].reshape(-1, length + 1)


def state_file(adapter: Path) -> Path:
    """A file of its own, since llama.cpp refuses an adapter with further tensors."""
    return Path(f"{adapter}.state")


def fingerprint(model: Llama) -> str:
    digest = hashlib.sha256()
    for name in sorted(model.tensors):
        digest.update(model.tensors[name].tobytes())
    return digest.hexdigest()


class Training:
    def __init__(self, model: Adapted, out: Path, length: int, device: str) -> None:
        loss = model.loss(length)
        self.model = model
        self.out = out
        self.state_file = state_file(out)
        self.base = {"training.base": fingerprint(model)}
        self.optimiser = gg.adamw(loss, list(model.adapter.values()), rate=0)
        self.state = model.adapter | self.optimiser.state
        self.step = gg.plan(loss, device, effects=self.optimiser.effects)
        self._plan_loss = cache(partial(gg.plan, loss, device))

    @property
    def steps_done(self) -> int:
        return int(self.optimiser.state["steps"].numpy())

    def resume(self) -> None:
        file = gg.load_gguf(self.state_file)
        saved, wanted = ({name: x.ne for name, x in each.items()} for each in (file.tensors, self.state))
        if saved != wanted or not self.base.items() <= file.metadata.items():
            raise BadModel(f"{self.state_file} is for another model or another --rank")
        for name, each in self.state.items():
            each.assign(file.tensors[name].tobytes())
        self.model.save(self.out)  # the last run may have ended between its two files

    def report(self, windows: NDArray[np.int32]) -> None:
        loss = float(np.mean([self._plan_loss().run(tokens=window) for window in windows]))
        if not math.isfinite(loss):
            raise BadModel("the loss is not finite; try a lower --rate")
        print(f"step {self.steps_done}: held-out loss {loss:.4f}, perplexity {np.exp(loss):.2f}", flush=True)

    def save(self) -> None:
        gg.save_gguf(self.state_file, self.state, self.base)
        self.model.save(self.out)


def main(
    model: Annotated[str, typer.Argument(help="A GGUF file, or a checkpoint as for llama.py.")],
    text_file: Path,
    out: Annotated[Path, typer.Option("--out", "-o")] = Path("adapter.gguf"),
    steps: Annotated[int, typer.Option(min=1, help="In all, with those before --resume.")] = 200,
    length: Annotated[int, typer.Option(min=2, max=32768, help="Tokens in a step.")] = 512,
    rank: Annotated[int, typer.Option(min=1, max=1024)] = 16,
    rate: Annotated[float, typer.Option(min=0, max=1, help="The highest learning rate.")] = 1e-3,
    every: Annotated[int, typer.Option(min=1, help="Steps between two savings of the adapter.")] = 25,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last saving.")] = False,
    device: str = "cpu-numba",
) -> None:
    """Train a LoRA adapter on a text. Ctrl-C keeps the last one that was saved."""
    try:
        if out.is_dir() or not os.access(out.parent, os.W_OK):
            raise BadModel(f"cannot write {out}: name a file in a folder that can be written")
        for file in (out, state_file(out)):
            if file.exists() and not resume:
                raise BadModel(f"{file} exists: name another adapter, or give --resume")
        base = llama.load(model)
        tokens, held_out = read_tokens(text_file, Vocabulary(base.metadata), length)
        training = Training(Adapted.of(base, rank), out, length, device)
        if resume:
            training.resume()
        training.report(held_out)
        for step in track(range(training.steps_done, steps), "Training", console=Console(stderr=True)):
            start = np.random.default_rng(step).integers(tokens.size - length)
            training.optimiser.rate.assign(rate * min((step + 1) / WARM_UP, 1 - step / steps))
            training.step.run(tokens=tokens[start : start + length + 1])
            if (step + 1) % every == 0 or step + 1 == steps:
                training.report(held_out)
                training.save()
    except KeyboardInterrupt:
        sys.exit("Interrupted." + " --resume goes on from the last saving." * state_file(out).exists())
    except (BadModel, OSError, gg.GgufError, gg.GraphError, gg.DeviceError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    typer.run(main)
