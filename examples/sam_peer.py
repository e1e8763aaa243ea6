"""The same model in transformers, for the benchmark and the tests to compare with."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

transformers.logging.disable_progress_bar()


def load(folder: Path, type: str = "f32") -> Any:
    return transformers.SamModel.from_pretrained(folder, dtype=DTYPES[type], attn_implementation="sdpa")


def save_random_model(folder: Path, **config: Any) -> None:
    """ViT-B, or another configuration. transformers' own start is mostly zeros, which would hide faults."""
    torch.manual_seed(0)
    model: Any = transformers.SamModel(transformers.SamConfig(**config))
    for name, weight in model.named_parameters():
        is_gain = "norm" in name and name.endswith("weight")
        spread = 0.1 if weight.ndim == 1 or name.endswith("pos_embed") else weight[0].numel() ** -0.5
        torch.nn.init.normal_(weight, float(is_gain), 1 if "positional" in name else spread)
    model.save_pretrained(folder)


def gpu_memory() -> int:
    """The most that this process has held through torch, which cuda-torch allocates with too."""
    return torch.cuda.max_memory_allocated()


class Encoder:
    def __init__(self, folder: Path, type: str, pixels: NDArray[np.float32], on_gpu: bool) -> None:
        self._on_gpu = on_gpu and torch.cuda.is_available()
        device = "cuda" if self._on_gpu else "cpu"
        self.name = f"transformers {transformers.__version__}, SDPA, {device}"
        self._encoder = load(folder, type).vision_encoder.to(device)
        if self._on_gpu:  # where it is several times faster so
            self._encoder = torch.compile(self._encoder)
            self.name += ", torch.compile"
        self._pixels = torch.from_numpy(pixels).to(device, DTYPES[type])

    def run(self) -> None:
        with torch.inference_mode():
            self._embedding = self._encoder(self._pixels).last_hidden_state
        if self._on_gpu:
            torch.cuda.synchronize()

    def embedding(self) -> NDArray[np.float32]:
        return np.asarray(self._embedding.permute(0, 2, 3, 1).float().cpu())

    def device_memory(self) -> int | None:
        return gpu_memory() if self._on_gpu else None

    def notes(self) -> list[str]:
        return []
