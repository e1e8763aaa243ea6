"""Continue a text with a Llama model from a GGUF file."""

import argparse
import json
import statistics
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ggmlops as gg
import llama_file
from checkpoints import BadModel
from llama_model import Conversation, Llama

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
BENCH_PROMPT = 512
BENCH_TOKENS = 128
BENCH_RUNS = 5


def load(model: str, type: str = "q8_0") -> Llama:
    """A GGUF file; or a checkpoint's folder or hub name, which is first written as one in this folder."""
    path = Path(model)
    type = type.lower()
    if not (path.is_file() or path.suffix.lower() == ".gguf"):
        path = Path(f"{path.resolve().name}-{type}.gguf")
        if not path.exists():
            from llama_convert import convert

            print(f"Writing {path}", file=sys.stderr)
            convert(model, type, path)
    file = llama_file.read(path)
    return Llama(file.metadata, file.tensors)


def generate(conversation: Conversation, prompt: Sequence[int], count: int) -> Iterator[int]:
    """The likeliest token, again and again."""
    tokens = prompt
    for _ in range(count):
        logits = conversation.feed(tokens)[-1]
        tokens = [int(logits.argmax())]
        if not np.isfinite(logits[tokens[0]]):
            raise BadModel("the logits are not finite; `ggmlops diff` finds the first node that is not")
        yield tokens[0]


def write(model: Llama, text: str, count: int, capacity: int | None, **plan_options: Any) -> None:
    from tokenizers.decoders import DecodeStream

    from llama_text import Vocabulary

    vocabulary = Vocabulary(model.metadata)
    if not (prompt := vocabulary.encode(text)):
        raise BadModel("the prompt is empty, and this model has no token to start from")
    needed = len(prompt) + count
    if needed > (limit := capacity or model.setting("context_length")):
        raise BadModel(f"a prompt of {len(prompt)} tokens and {count} more do not fit a context of {limit}")
    stream = DecodeStream(prompt, skip_special_tokens=False)  # it holds back half a character
    print(text, end="", flush=True)
    for token in generate(Conversation(model, capacity or needed, **plan_options), prompt, count):
        if token in vocabulary.ends:
            break
        print(stream.step(vocabulary.tokenizer, token) or "", end="", flush=True)
    print()


def bench(model: Llama, capacity: int | None, **plan_options: Any) -> dict[str, float]:
    """Tokens a second as llama-bench has them: random tokens from an empty cache, the mean of five runs."""
    conversation = Conversation(model, max(capacity or 0, BENCH_PROMPT), **plan_options)
    tokens = np.random.default_rng(0).integers(model["token_embd.weight"].ne[1], size=BENCH_PROMPT).tolist()

    def rate(pieces: Sequence[Sequence[int]]) -> float:
        conversation.length = 0
        start = time.perf_counter()
        for piece in pieces:
            conversation.feed(piece)
        return conversation.length / (time.perf_counter() - start)

    def mean_rate(pieces: Sequence[Sequence[int]]) -> float:
        rate(pieces[:1])  # which makes the plan
        return round(statistics.mean(rate(pieces) for _ in range(BENCH_RUNS)), 1)

    return {
        "prompt_tps": mean_rate([tokens]),
        "decode_tps": mean_rate([[each] for each in tokens[:BENCH_TOKENS]]),
    }


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a positive integer, got {text!r}")
    return int(text)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=HUB_MODEL, metavar="MODEL", help="a GGUF file, a folder or a hub name")
    add("--prompt", metavar="TEXT")
    add("-n", type=positive, default=64, metavar="TOKENS", help="at most so many (default: %(default)s)")
    add("--device", "-d", default="cpu-numba")
    add("--type", type=str.lower, choices=TYPES, default="q8_0", help="of the file written for a checkpoint")
    add("--context", type=positive, metavar="TOKENS", help="the cache's capacity; by default what is needed")
    add("--bench", action="store_true", help="measure as `llama-bench -p 512 -n 128` does")
    options = parser.parse_args(arguments)
    if options.prompt is None and not options.bench:
        parser.error("give a --prompt, or --bench")
    try:
        model = load(options.model, options.type)
        if options.bench:
            print(json.dumps(bench(model, options.context, device=options.device)))
        else:
            write(model, options.prompt, options.n, options.context, device=options.device)
    except (BadModel, gg.GgufError, gg.GraphError, gg.DeviceError) as error:
        print(f"llama: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_, **__: f"llama: {message}\n"
    sys.exit(main())
