"""A LoRA step of a Llama model, beside PyTorch eager: lora_step.py MODEL.gguf [-d cuda]

PyTorch gets random weights of the model's shapes: f32 on the CPU, and bf16 on a GPU. Both sides train the
same weights. Each has a process of its own, whose peak counts: of resident memory, or of the GPU's.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from finetune import Training
from llama import load
from llama_model import Llama
from lora import Adapted

LENGTH, RANK, STEPS = 512, 16, 5
TOKENS = np.random.default_rng(0).integers(49152, size=LENGTH + 1)
Step = Callable[[], float]  # which gives the loss


def ours(model: Llama, device: str) -> Step:
    training = Training(Adapted.of(model, RANK), Path("unused"), LENGTH, device)
    return lambda: float(training.step.run(tokens=TOKENS))


def eager(like: Llama, device: str) -> Step:
    import torch
    import transformers

    shapes = transformers.LlamaConfig(
        vocab_size=like["token_embd.weight"].ne[1],
        hidden_size=like.setting("embedding_length"),
        intermediate_size=like.setting("feed_forward_length"),
        num_hidden_layers=like.setting("block_count"),
        num_attention_heads=like.setting("attention.head_count"),
        num_key_value_heads=like.setting("attention.head_count_kv"),
        tie_word_embeddings="output.weight" not in like.tensors,
    )
    torch.set_default_device("cuda" if device == "cuda" else "cpu")
    torch.set_default_dtype(torch.bfloat16 if device == "cuda" else torch.float32)
    model: Any = transformers.LlamaForCausalLM(shapes)
    trained: list[torch.Tensor] = []
    for layer in model.requires_grad_(False).model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            sizes = (layer.in_features, RANK), (RANK, layer.out_features)
            adapter = torch.nn.Sequential(*(torch.nn.Linear(*each, bias=False) for each in sizes))
            layer.register_forward_hook(lambda _, given, result, adapter=adapter: result + adapter(*given))
            trained += adapter.parameters()
    optimiser = torch.optim.AdamW(trained, 0)
    tokens = torch.tensor(TOKENS)

    def step() -> float:
        optimiser.zero_grad()
        logits = model(tokens[None, :-1], use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, tokens[1:])
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def peak_bytes(device: str) -> int:
    if device != "cuda":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    import torch

    return torch.cuda.max_memory_allocated()


def measure(side: Callable[[Llama, str], Step], path: str, device: str) -> tuple[float, int]:
    step, ends = side(load(path), device), []
    for _ in range(STEPS + 1):
        step()
        ends.append(time.perf_counter())
    return statistics.median(np.diff(ends)), peak_bytes(device)


def main(model: str, device: Annotated[str, typer.Option("-d")] = "cpu-numba") -> None:
    for side in (ours, eager):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, nbytes = process.submit(measure, side, model, device).result()
        print(f"{side.__name__}: {1000 * seconds:,.1f} ms a step, {nbytes / 2**20:,.0f} MiB", flush=True)


if __name__ == "__main__":
    typer.run(main)
