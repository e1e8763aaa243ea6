"""Real models through `from_torch`, beside PyTorch: imported_models.py [-d DEVICE] [MODEL]..."""

import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
import transformers
import typer
from torch.utils._pytree import tree_leaves

import ggmlops as gg
from ggmlops.checking.reference import nmse

TEXT = {"input_ids": torch.arange(100, 228)[None]}
# The checkpoint, its class, the part to import, and the inputs.
MODELS: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "whisper-encoder": ("openai/whisper-tiny", "WhisperModel", "encoder", {"input_features": (1, 80, 3000)}),
    "whisper-decoder": (
        "openai/whisper-tiny",
        "WhisperModel",
        "decoder",
        TEXT | {"encoder_hidden_states": (1, 1500, 384)},
    ),
    "dinov2": ("facebook/dinov2-small", "AutoModel", "", {"pixel_values": (1, 3, 224, 224)}),
    "resnet": (
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        "",
        {"pixel_values": (1, 3, 224, 224)},
    ),
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "AutoModel",
        "",
        TEXT | {"attention_mask": torch.arange(128)[None] < 120},
    ),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "", TEXT),
    "sam": ("facebook/sam-vit-base", "SamModel", "vision_encoder", {"pixel_values": (1, 3, 1024, 1024)}),
}


def loaded(name: str) -> tuple[Any, dict[str, torch.Tensor]]:
    checkpoint, kind, part, given = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(checkpoint, dtype=torch.float32).eval()
    model.config.use_cache = False
    torch.manual_seed(0)
    return model.get_submodule(part), {
        key: torch.randn(x) if isinstance(x, tuple) else x for key, x in given.items()
    }


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


@torch.no_grad()
def measure(name: str, device: str) -> str:
    model, inputs = loaded(name)
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))  # which loads its own modules
    _, exporting = timed(lambda: torch.export.export(model, (), inputs))
    graph, importing = timed(lambda: gg.from_torch(model, (), inputs))
    plan = gg.plan(graph, device, fallback="allow")
    error = max(map(nmse, plan.run(inputs), (np.asarray(each) for each in tree_leaves(model(**inputs)))))
    turns = []
    for _ in range(1 if name == "sam" else 5):
        for work in (lambda: plan.run(inputs), lambda: model(**inputs)):
            time.sleep(0.05)  # until the other's threads have stopped spinning
            turns.append(min(timed(work)[1] for _ in range(2)))
    ours, eager = (statistics.median(turns[first::2]) for first in (0, 1))
    speed = f"{1000 * ours:.1f} ms, eager {1000 * eager:.1f} ms ({eager / ours:.2f}x)"
    return f"{name}: NMSE {error:.1e}; {speed}; import {importing:.1f} s, export alone {exporting:.1f} s"


def main(
    models: Annotated[list[str] | None, typer.Argument()] = None,
    device: Annotated[str, typer.Option("-d")] = "cpu-numba",
) -> None:
    for name in models or MODELS:
        print(measure(name, device), flush=True)


if __name__ == "__main__":
    typer.run(main)
