"""Tokens a second beside llama.cpp, on random models of real shapes.

llama.cpp's own programs time both its backend and ggmlops0. examples/llama.py does the same jobs alone.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import random_models
from ggmlops.core.host import thread_count
from ggmlops.plugin.program import run_program
from ggmlops.plugin.session import Run
from ggmlops.runtime.discovery import open_device

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from llama import load
from llama_model import Conversation, Llama

RUNS = 3


class Job(NamedTuple):
    """In llama-bench's terms: a prompt, or tokens one at a time, after `depth` tokens."""

    prompt: int = 0
    generated: int = 0
    depth: int = 0
    sequences: int = 1

    def __str__(self) -> str:
        if self.sequences > 1:
            return f"decoding {self.sequences} sequences"
        job = f"a prompt of {self.prompt:,}" if self.prompt else "decoding"
        return f"{job} after {self.depth:,}" if self.depth else job


USUAL = [Job(generated=128), Job(prompt=512)]
FURTHER = [
    Job(generated=128, depth=8192),
    Job(prompt=8192),
    *(Job(0, 64, 128, count) for count in (4, 16, 32)),
]


def by_the_example(model: Llama, job: Job, device: str) -> float:
    count = job.prompt + job.generated
    conversation = Conversation(model, max(job.depth + count, 512), device=device, fallback="error")
    tokens = (
        np.random.default_rng(0).integers(model["token_embd.weight"].ne[1], size=job.depth + count).tolist()
    )
    if job.depth:
        conversation.feed(tokens[: job.depth])
    pieces = [tokens] if job.prompt else [[token] for token in tokens[job.depth :]]

    def rate() -> float:
        conversation.length = job.depth
        start = time.perf_counter()
        for piece in pieces:
            conversation.feed(piece)
        return count / (time.perf_counter() - start)

    rate()  # which makes the plans
    return statistics.median(rate() for _ in range(RUNS))


class Programs(NamedTuple):
    """llama.cpp's, on one model: with its own backend, or with a device of ours."""

    folder: Path
    model: Path
    device: str | None

    def rates(self, jobs: Sequence[Job]) -> dict[Job, float]:
        rates = self._batched([job for job in jobs if job.sequences > 1])
        single = [job for job in jobs if job.sequences == 1]
        for depth in {job.depth for job in single}:
            alike = [job for job in single if job.depth == depth]
            sizes = "-p", _listed(job.prompt for job in alike), "-n", _listed(job.generated for job in alike)
            for row in self._rows("llama-bench", "-o", "jsonl", "-r", RUNS, "-d", depth, *sizes):
                rates[Job(row["n_prompt"], row["n_gen"], depth)] = statistics.median(row["samples_ts"])
        return rates

    def _batched(self, jobs: Sequence[Job]) -> dict[Job, float]:
        if not jobs:
            return {}
        counts = _listed(job.sequences for job in jobs for _ in range(RUNS))
        sizes = "-c", 2**14, "-npp", jobs[0].depth, "-ntg", jobs[0].generated, "-npl", counts
        rows = self._rows("llama-batched-bench", "--output-format", "jsonl", *sizes)
        return {
            job: statistics.median(x["speed_tg"] for x in rows if x["pl"] == job.sequences) for job in jobs
        }

    def _rows(self, name: str, *options: object) -> list[dict[str, Any]]:
        shared = "-m", self.model, "-fa", "on", "-t", thread_count(), "-ngl", 999
        command = [str(each) for each in (self.folder / name, *shared, *options)]
        libraries = [str(self.folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(libraries)}
        with tempfile.TemporaryFile() as log:
            if self.device:
                run = Run(open_device(self.device), refuses_fallback=True)
                has_failed = run_program(command, run, environment, log) or not run.nodes
            else:
                has_failed = subprocess.run(command, stdout=log, stderr=log, env=environment).returncode
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
        if has_failed:
            sys.exit("\n".join([f"{name} failed:", *lines[-10:]]))
        return [json.loads(line) for line in lines if line.startswith("{")]


def _listed(counts: Iterable[int]) -> str:
    return ",".join(str(count) for count in counts if count) or "0"


def model_name(text: str) -> tuple[str, str]:
    shape, _, type = text.partition(":")
    if shape not in random_models.SHAPES or type not in random_models.WEIGHT_TYPES:
        raise argparse.ArgumentTypeError(
            f"needs one of {', '.join(random_models.SHAPES)}, a colon and a type"
        )
    return shape, type


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=model_name, metavar="SHAPE:TYPE", help="such as 8B:q4_K_M or 135M:q8_0")
    add(
        "--programs",
        type=Path,
        default=Path("build/ggml/bin"),
        help="a build of llama.cpp for the same processor",
    )
    add("--device", "-d", default="cpu-numba")
    add("--folder", type=Path, default=Path("build/models"), help="where the models are written and kept")
    add(
        "--further", action="store_true", help="also long contexts and several sequences, for the first model"
    )
    options = parser.parse_args(arguments)
    if not (options.programs / "llama-bench").is_file():
        parser.error(f"there is no {options.programs / 'llama-bench'}; `make programs` builds one")
    options.folder.mkdir(parents=True, exist_ok=True)
    print("| Model | Tokens a second | llama.cpp | On ggmlops0 | examples/llama.py |\n|---|---|---|---|---|")
    for index, (shape, type) in enumerate(options.models):
        if not (path := options.folder / f"{shape}-{type}.gguf").exists():
            random_models.write(path, random_models.SHAPES[shape], type)
        jobs = USUAL + FURTHER * (options.further and index == 0)
        peer, through = (
            Programs(options.programs, path, each).rates(jobs) for each in (None, options.device)
        )
        model = None if random_models.SHAPES[shape].experts else load(str(path))
        for job in jobs:
            alone = by_the_example(model, job, options.device) if model and job.sequences == 1 else None
            cells = [
                f"{rate:,.0f} ({rate / peer[job]:.2f}\N{MULTIPLICATION SIGN})" if rate else ""
                for rate in (through[job], alone)
            ]
            print(f"| {shape} {type} | {job} | {peer[job]:,.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
