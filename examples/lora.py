"""A Llama model with a low-rank adapter on each layer's products, and the adapter's files."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ggmlops as gg
from ggmlops import Tensor
from llama_model import Llama

_LOGITS_AT_ONCE = 128  # tokens


@dataclass(frozen=True)
class Adapted(Llama):
    """`adapter` has llama.cpp's names. Its alpha is its rank, so that the scale is 1."""

    adapter: dict[str, Tensor]

    @classmethod
    def of(cls, model: Llama, rank: int, seed: int = 0) -> "Adapted":
        """It starts as the model is, since each second factor is 0."""
        random = np.random.default_rng(seed)
        adapter = {}
        for name, weights in model.tensors.items():
            if name.startswith("blk.") and name.endswith(".weight") and weights.rank == 2:
                inputs, outputs = weights.ne[:2]
                first = random.uniform(-1, 1, (rank, inputs)) / math.sqrt(inputs)
                adapter[f"{name}.lora_a"] = gg.tensor(first, "f32", f"{name}.lora_a")
                adapter[f"{name}.lora_b"] = gg.tensor(np.zeros((outputs, rank)), "f32", f"{name}.lora_b")
        return cls(model.metadata, model.tensors, adapter)

    def product(self, name: str, x: Tensor) -> Tensor:
        y = super().product(name, x)
        if f"{name}.weight.lora_a" not in self.adapter:
            return y
        first, second = (self.adapter[f"{name}.weight.lora_{part}"] for part in "ab")
        return y + gg.mul_mat(second, gg.mul_mat(first, x))

    def loss(self, length: int) -> Tensor:
        """Of each token of the input "tokens" after the first, given those before it."""
        tokens = gg.new_tensor("i32", [length + 1], "tokens")
        positions = gg.tensor(np.arange(length, dtype=np.int32))
        mask = gg.tensor(np.triu(np.full((length, length), -np.inf, np.float16), 1))
        states = self.states(
            gg.view_1d(tokens, length), positions, mask, None, [()] * self.setting("block_count")
        )
        losses = []
        for start in range(0, length, _LOGITS_AT_ONCE):
            count = min(_LOGITS_AT_ONCE, length - start)
            logits = self.head(gg.view_2d(states, states.ne[0], count, states.nb[1], start * states.nb[1]))
            ids = gg.arange(0, logits.ne[0], 1)
            following = gg.get_rows(
                gg.reshape(ids, [1, ids.ne[0]]), gg.view_1d(tokens, count, 4 * (start + 1))
            )
            labels = 1 - gg.step(gg.abs(gg.repeat(ids, logits) - following))
            losses.append(gg.cross_entropy_loss(logits, labels) * (count / length))
        return sum(losses[1:], losses[0])

    def save(self, path: Path) -> None:
        """For llama.cpp's --lora."""
        rank = next(iter(self.adapter.values())).ne[1]
        kind = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
        gg.save_gguf(path, self.adapter, kind | {"adapter.lora.alpha": float(rank)})
