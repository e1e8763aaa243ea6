"""A LoRA step of SmolLM2 on the CPU, beside PyTorch eager: lora_step.py MODEL.gguf

Both sides train the same weights. Each has a process of its own, whose peak of resident memory counts.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, RANK, STEPS = 512, 16, 5
TOKENS = np.random.default_rng(0).integers(49152, size=LENGTH + 1)
Step = Callable[[], object]


def ours(path: str) -> Step:
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    import llama
    from finetune import Training
    from lora import Adapted

    training = Training(Adapted.of(llama.load(path), RANK), Path("unused"), LENGTH, "cpu-numba")
    return lambda: training.step.run(tokens=TOKENS)


def eager(_: str) -> Step:
    import torch
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    trained: list[torch.Tensor] = []
    for layer in model.requires_grad_(False).model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            sizes = (layer.in_features, RANK), (RANK, layer.out_features)
            adapter = torch.nn.Sequential(*(torch.nn.Linear(*each, bias=False) for each in sizes))
            layer.register_forward_hook(lambda _, given, result, adapter=adapter: result + adapter(*given))
            trained += adapter.parameters()
    optimiser = torch.optim.AdamW(trained, 0)
    tokens = torch.tensor(TOKENS)

    def step() -> None:
        optimiser.zero_grad()
        logits = model(tokens[None, :-1], use_cache=False).logits[0]
        torch.nn.functional.cross_entropy(logits, tokens[1:]).backward()
        optimiser.step()

    return step


def measure(side: Callable[[str], Step], path: str) -> tuple[float, float]:
    step, ends = side(path), []
    for _ in range(STEPS + 1):
        step()
        ends.append(time.perf_counter())
    return statistics.median(np.diff(ends)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    for side in (ours, eager):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, mebibytes = process.submit(measure, side, sys.argv[1]).result()
        print(f"{side.__name__}: {seconds:.2f} s a step, {mebibytes:,.0f} MiB", flush=True)
