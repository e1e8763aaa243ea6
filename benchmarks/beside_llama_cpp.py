"""Tokens a second of examples/llama.py beside llama.cpp's llama-bench, on random models of real shapes."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import random_models
from ggmlops.runtime.threads import thread_count

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from llama import load
from llama_model import Conversation, Llama

RUNS = 3


class Job(NamedTuple):
    """In llama-bench's terms: a prompt, or tokens one at a time, after `depth` tokens."""

    prompt: int = 0
    generated: int = 0
    depth: int = 0

    def __str__(self) -> str:
        job = f"{self.prompt:,} tokens at once" if self.prompt else "decoding"
        return f"{job} after {self.depth:,}" if self.depth else job


USUAL = [Job(generated=128), Job(prompt=512)]
FURTHER = [Job(generated=128, depth=8192), Job(prompt=4), Job(prompt=16), Job(prompt=32), Job(prompt=8192)]


def ours(model: Llama, job: Job, device: str) -> float:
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
            conversation.feed(piece, unpadded=True)
        return count / (time.perf_counter() - start)

    rate()  # which makes the plans
    return statistics.mean(rate() for _ in range(RUNS))


def theirs(program: Path, path: Path, jobs: list[Job], on_cpu: bool) -> dict[Job, float]:
    def listed(counts: Iterator[int]) -> str:
        return ",".join(str(count) for count in counts if count) or "0"

    rates: dict[Job, float] = {}
    libraries = [str(program.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(libraries)}
    for depth in {job.depth for job in jobs}:
        alike = [job for job in jobs if job.depth == depth]
        command = [program, "-m", path, "-o", "json", "-fa", 1, "-r", RUNS, "-t", thread_count(), "-d", depth]
        command += ["-p", listed(job.prompt for job in alike), "-n", listed(job.generated for job in alike)]
        command += ["-ngl", 0 if on_cpu else 999]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
        if done.returncode:
            sys.exit(f"llama-bench failed:\n{done.stderr}")
        rates |= {Job(row["n_prompt"], row["n_gen"], depth): row["avg_ts"] for row in json.loads(done.stdout)}
    return rates


def model_name(text: str) -> tuple[str, str]:
    shape, _, type = text.partition(":")
    if shape not in random_models.SHAPES or type not in random_models.WEIGHT_TYPES:
        raise argparse.ArgumentTypeError(
            f"needs one of {', '.join(random_models.SHAPES)}, a colon and a type"
        )
    return shape, type


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add: Callable[..., object] = parser.add_argument
    add("models", nargs="+", type=model_name, metavar="SHAPE:TYPE", help="such as 8B:q4_K_M or 135M:q8_0")
    add("--llama-bench", type=Path, default=Path("build/ggml/bin/llama-bench"), metavar="PROGRAM")
    add("--device", "-d", default="cpu-numba")
    add("--folder", type=Path, default=Path("build/models"), help="where the models are written and kept")
    add("--further", action="store_true", help="also long contexts and small batches, for the first model")
    options = parser.parse_args(arguments)
    if not options.llama_bench.is_file():
        parser.error(f"there is no {options.llama_bench}; `make llama-bench` builds one")
    options.folder.mkdir(parents=True, exist_ok=True)
    print("| Model | Tokens a second | ggmlops | llama.cpp | Ratio |\n|---|---|---|---|---|")
    for index, (shape, type) in enumerate(options.models):
        if not (path := options.folder / f"{shape}-{type}.gguf").exists():
            random_models.write(path, random_models.SHAPES[shape], type)
        jobs = USUAL + FURTHER * (options.further and index == 0)
        peer = theirs(options.llama_bench, path, jobs, options.device.startswith("cpu"))
        model = load(str(path))
        for job in jobs:
            rate = ours(model, job, options.device)
            cells = (
                f"{shape} {type}",
                str(job),
                f"{rate:,.0f}",
                f"{peer[job]:,.0f}",
                f"{rate / peer[job]:.2f}",
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
