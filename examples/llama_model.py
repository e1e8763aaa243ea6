"""A Llama model as graphs, and the cache that they share.

Sizes are ggml's, fastest first: a sequence is [channels, tokens].
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ggmlops as gg
from checkpoints import BadModel
from ggmlops import Tensor
from llama_file import require_known_settings, require_known_tensors

SHORT, LONG = 32, 256  # with 2 * LONG, the tokens that a prompt's plans take; a shorter piece is padded


@dataclass(frozen=True)
class Llama:
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    def __post_init__(self) -> None:
        require_known_settings(self.metadata)
        require_known_tensors(self.tensors, self.shapes())

    def setting(self, key: str, default: Any = None) -> Any:
        if (value := self.metadata.get(f"llama.{key}", default)) is None:
            raise BadModel(f"the file has no setting llama.{key}")
        return value

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise BadModel(f"the file has no tensor {name}")
        return self.tensors[name]

    @property
    def head_size(self) -> int:
        whole = self.setting("embedding_length") // self.setting("attention.head_count")
        return int(self.setting("attention.key_length", whole))

    @property
    def rotated_size(self) -> int:
        return int(self.setting("rope.dimension_count", self.head_size))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The `ne` of each tensor that the model uses if the file has it."""
        width, heads = self.setting("embedding_length"), self.setting("attention.head_count")
        if self.setting("attention.value_length", self.head_size) != self.head_size:
            raise BadModel("llama.attention.value_length is not the keys', which this example does not have")
        queries = heads * self.head_size
        keys = self.setting("attention.head_count_kv", heads) * self.head_size
        hidden = self.setting("feed_forward_length", self["blk.0.ffn_up.weight"].ne[1])
        tokens = self.setting("vocab_size", self["token_embd.weight"].ne[1])
        shapes = {
            "token_embd.weight": (width, tokens),
            "output_norm.weight": (width,),
            "rope_freqs.weight": (self.rotated_size // 2,),
        }
        linears = {"output": (width, tokens)} if "output.weight" in self.tensors else {}
        for block in (f"blk.{layer}" for layer in range(self.setting("block_count"))):
            shapes |= {f"{block}.attn_norm.weight": (width,), f"{block}.ffn_norm.weight": (width,)}
            linears |= {
                f"{block}.attn_q": (width, queries),
                f"{block}.attn_k": (width, keys),
                f"{block}.attn_v": (width, keys),
                f"{block}.attn_output": (queries, width),
                f"{block}.ffn_gate": (width, hidden),
                f"{block}.ffn_up": (width, hidden),
                f"{block}.ffn_down": (hidden, width),
            }
        for name, ne in linears.items():
            # An input's scale is for rounding it to four bits, which neither llama.cpp nor this does.
            parts = {"weight": ne, "bias": ne[1:], "scale": (1,), "input_scale": (1,)}
            shapes |= {f"{name}.{part}": shape for part, shape in parts.items()}
        return shapes

    def product(self, name: str, x: Tensor) -> Tensor:
        y = gg.mul_mat(self[f"{name}.weight"], x)
        return y * self[f"{name}.scale"] if f"{name}.scale" in self.tensors else y

    def linear(self, name: str, x: Tensor) -> Tensor:
        y = self.product(name, x)
        return y + self[f"{name}.bias"] if f"{name}.bias" in self.tensors else y

    def norm(self, name: str, x: Tensor) -> Tensor:
        return gg.rms_norm(x, self.setting("attention.layer_norm_rms_epsilon")) * self[f"{name}.weight"]

    def heads(self, x: Tensor) -> Tensor:
        return gg.reshape(x, [self.head_size, x.ne[0] // self.head_size, x.ne[1]])

    def rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        stretch = self.setting("rope.scaling.factor", self.setting("rope.scale_linear", 0))
        is_stretched = stretch and self.setting("rope.scaling.type", "linear") == "linear"
        rotated = gg.rope_ext(
            self.heads(x),
            positions,
            self.tensors.get("rope_freqs.weight"),
            self.rotated_size,
            freq_base=self.setting("rope.freq_base", 1e4),
            freq_scale=1 / stretch if is_stretched else 1,
            attn_factor=self.setting("rope.scaling.attn_factor", 1),
        )
        return gg.reshape(rotated, x)

    def attention(
        self, block: str, x: Tensor, positions: Tensor, mask: Tensor, cache: Sequence[Tensor]
    ) -> Tensor:
        q, k, v = (self.linear(f"{block}.attn_{part}", x) for part in "qkv")
        keys, values = self.rotated(k, positions), v
        if cache:
            keys, values = gg.set_rows(cache[0], keys, positions), gg.set_rows(cache[1], values, positions)
        by_head = [
            gg.permute(self.heads(each), 0, 2, 1, 3) for each in (self.rotated(q, positions), keys, values)
        ]
        mixed = gg.flash_attn_ext(by_head[0], by_head[1], by_head[2], mask, self.head_size**-0.5)
        return gg.reshape(mixed, q)

    def states(
        self,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor,
        wanted: Tensor | None,
        caches: Sequence[Sequence[Tensor]],
    ) -> Tensor:
        """After the last layer, of the `wanted` tokens or of all. Each cache gains a row for each token."""
        x = gg.get_rows(self["token_embd.weight"], tokens)
        for layer, cache in enumerate(caches):
            block = f"blk.{layer}"
            mixed = self.attention(block, self.norm(f"{block}.attn_norm", x), positions, mask, cache)
            if wanted and cache is caches[-1]:  # no later layer needs the others
                x, mixed = gg.get_rows(x, wanted), gg.get_rows(mixed, wanted)
            x = x + self.linear(f"{block}.attn_output", mixed)
            y = self.norm(f"{block}.ffn_norm", x)
            hidden = gg.swiglu_split(self.linear(f"{block}.ffn_gate", y), self.linear(f"{block}.ffn_up", y))
            x = gg.set_name(x + self.linear(f"{block}.ffn_down", hidden), block)
        return x

    def head(self, x: Tensor) -> Tensor:
        """The logits of each next token."""
        output = "output" if "output.weight" in self.tensors else "token_embd"
        return gg.set_name(self.linear(output, self.norm("output_norm", x)), "logits")


class Conversation:
    """One sequence of tokens. Its f16 cache stays on the device, and every plan works on that one cache."""

    def __init__(
        self, model: Llama, capacity: int, every_position: bool = False, **plan_options: Any
    ) -> None:
        self.capacity = capacity
        self.length = 0
        self._model = model
        self._every_position = every_position
        self._plan_options = plan_options
        self._rows = rows = math.ceil(capacity / SHORT) * SHORT
        self._caches = [
            [
                gg.tensor(np.zeros((rows, model[f"blk.{layer}.attn_{part}.weight"].ne[1]), np.float16))
                for part in "kv"
            ]
            for layer in range(model.setting("block_count"))
        ]
        # Row p of this view sees the positions up to p: it is a window that slides over zeros, then -inf.
        edge = np.repeat(np.array([0, -np.inf], np.float16), rows)
        self._masks = np.lib.stride_tricks.sliding_window_view(edge, rows)[rows - 1 :: -1]
        self._plans: dict[int, gg.Plan] = {}

    def plan(self, size: int) -> gg.Plan:
        """The plan for `size` tokens, which is made once."""
        if size not in self._plans:
            # One input holds the tokens, their positions and the last real one's place: one upload.
            numbers = gg.new_tensor("i32", [2 * size + 1], "numbers")
            tokens, positions = (gg.view_1d(numbers, size, 4 * start) for start in (0, size))
            wanted = None if self._every_position or size == 1 else gg.view_1d(numbers, 1, 8 * size)
            mask = gg.new_tensor("f16", [self._rows, size], "mask")
            logits = self._model.head(self._model.states(tokens, positions, mask, wanted, self._caches))
            self._plans[size] = gg.plan(logits, **self._plan_options)
        return self._plans[size]

    def feed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The logits (positions, vocabulary) after the last token, or with `every_position` after each."""
        if not 0 < len(tokens) <= (room := self.capacity - self.length):
            raise ValueError(f"the context has room for 1 to {room} more tokens, not {len(tokens)}")
        results = []
        while tokens:
            start = self.length
            size = self._chunk_for(len(tokens))
            real, tokens = tokens[:size], tokens[size:]
            # Padding writes rows beyond the real tokens, which are masked until they are written again.
            padded = [*real, *[0] * (size - len(real))]
            numbers = np.array([*padded, *range(start, start + size), len(real) - 1], np.int32)
            logits = self.plan(size).run(numbers=numbers, mask=self._masks[start : start + size])
            results.append(logits[: len(real)])
            self.length += len(real)
        return np.concatenate(results) if self._every_position else results[-1]

    def _chunk_for(self, waiting: int) -> int:
        room = self._rows - self.length
        if waiting >= 2 * LONG:
            return 2 * LONG
        if waiting > LONG // 2 and room >= LONG:
            return LONG
        return SHORT if waiting > 1 and room >= SHORT else 1
