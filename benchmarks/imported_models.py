"""Real models through `from_torch`, beside PyTorch: imported_models.py [-d DEVICE] [MODEL]...

The error is always that of f32, against PyTorch on the CPU. With `-d cuda` the times are those of f16.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
import transformers
import typer
from torch.utils._pytree import tree_leaves

import ggmlops as gg
from ggmlops.checking.reference import nmse

Work = Callable[[], Any]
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


def loaded(name: str, is_random: bool = False) -> tuple[Any, dict[str, torch.Tensor]]:
    checkpoint, kind, part, given = MODELS[name]
    maker = getattr(transformers, kind)
    torch.manual_seed(0)
    if is_random:
        config = transformers.AutoConfig.from_pretrained(checkpoint)
        model = maker.from_config(config) if kind.startswith("Auto") else maker(config)
        for key, weight in model.float().named_parameters():  # transformers' own start has many zeros
            is_gain = weight.ndim == 1 and not key.endswith("bias")
            torch.nn.init.normal_(
                weight, float(is_gain), 0.1 if weight.ndim == 1 else weight[0].numel() ** -0.5
            )
    else:
        model = maker.from_pretrained(checkpoint, dtype=torch.float32)
    model.eval().config.use_cache = False
    return model.get_submodule(part), {
        key: torch.randn(x) if isinstance(x, tuple) else x for key, x in given.items()
    }


def timed(work: Work) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def race(contestants: dict[str, Work], rounds: int, runs: int) -> str:
    """Ours is the first."""
    turns: dict[str, list[float]] = {name: [] for name in contestants}
    for name, work in [*contestants.items()] * rounds:
        time.sleep(0.05)  # until the other's threads have stopped spinning
        turns[name].append(min(timed(work)[1] for _ in range(runs)))
    ms = {name: 1000 * statistics.median(each) for name, each in turns.items()}
    return ", ".join(f"{name} {each:.2f} ms ({each / ms['ours']:.2f}x)" for name, each in ms.items())


def to_the_end(work: Work) -> None:
    work()
    torch.cuda.synchronize()


def in_f16_on_the_gpu(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, Work]:
    """Inputs and results stay on the GPU. Each contestant has run, and so has compiled."""
    plan = gg.plan(gg.from_torch(model, (), inputs, type="f16"), "cuda", fallback="allow")
    plan.launch(inputs)
    model.to("cuda", torch.float16)
    given = {key: (x.half() if x.is_floating_point() else x).cuda() for key, x in inputs.items()}
    contestants: dict[str, Work] = {
        "ours": plan.launch,
        "torch.compile": partial(torch.compile(model), **given),
        "with CUDA graphs": partial(torch.compile(model, mode="reduce-overhead"), **given),
    }
    for work in [*contestants.values()] * 3:
        work()
    return {name: partial(to_the_end, work) for name, work in contestants.items()}


@torch.no_grad()
def measure(name: str, device: str, is_random: bool) -> str:
    model, inputs = loaded(name, is_random)
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))  # which loads its own modules
    _, exporting = timed(lambda: torch.export.export(model, (), inputs))
    graph, importing = timed(lambda: gg.from_torch(model, (), inputs))
    plan = gg.plan(graph, device, fallback="allow")
    error = max(map(nmse, plan.run(inputs), (np.asarray(each) for each in tree_leaves(model(**inputs)))))
    if device == "cuda":
        speed = race(in_f16_on_the_gpu(model, inputs), rounds=5, runs=10)
    else:
        contestants = {"ours": lambda: plan.run(inputs), "eager": lambda: model(**inputs)}
        speed = race(contestants, rounds=1 if name == "sam" else 5, runs=2)
    return f"{name}: NMSE {error:.1e}; {speed}; import {importing:.1f} s, export alone {exporting:.1f} s"


def main(
    models: Annotated[list[str] | None, typer.Argument()] = None,
    device: Annotated[str, typer.Option("-d")] = "cpu-numba",
    random: Annotated[
        bool, typer.Option(help="Seeded weights, so only the configurations are fetched.")
    ] = False,
) -> None:
    for name in models or MODELS:
        print(measure(name, device, random), flush=True)


if __name__ == "__main__":
    typer.run(main)
