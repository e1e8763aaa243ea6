"""GGUF files with the shapes of real language models, and random blocks for weights."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from ggmlops.core.types import QUANTISED, TYPES, Array
from ggmlops.quants.noise import random_blocks


class Shape(NamedTuple):
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    tokens: int
    experts: int = 0  # with any, the model is Qwen3's and not a Llama

    @property
    def head_size(self) -> int:
        return 128 if self.experts else self.width // self.heads


SHAPES = {
    "8B": Shape(4096, 14336, 32, 32, 8, 128256),
    "1B": Shape(2048, 8192, 16, 32, 8, 128256),
    "135M": Shape(576, 1536, 30, 9, 3, 49152),
    "experts": Shape(2048, 768, 12, 32, 4, 151936, 128),  # Qwen3-30B-A3B's, with a quarter of its layers
}
EXPERTS_USED = 8
MIXED = "q4_K_M"  # q4_K, with q6_K for the output, and for attn_v and ffn_down of every other layer
WEIGHT_TYPES = (MIXED, "f16", *QUANTISED)


def _matrices(shape: Shape, type: str) -> Iterator[tuple[Any, ...]]:
    """Each one's name, type and shape."""
    usual, finer = ("q4_K", "q6_K") if type == MIXED else (type, type)
    q_width, kv_width = shape.head_size * shape.heads, shape.head_size * shape.kv_heads
    suffix, many = ("_exps", [shape.experts]) if shape.experts else ("", [])
    yield "token_embd", usual, shape.tokens, shape.width
    yield "output", finer, shape.tokens, shape.width
    for layer in range(shape.layers):
        sometimes = usual if layer % 2 else finer
        yield f"blk.{layer}.attn_q", usual, q_width, shape.width
        yield f"blk.{layer}.attn_k", usual, kv_width, shape.width
        yield f"blk.{layer}.attn_v", sometimes, kv_width, shape.width
        yield f"blk.{layer}.attn_output", usual, shape.width, q_width
        yield f"blk.{layer}.ffn_gate{suffix}", usual, *many, shape.hidden, shape.width
        yield f"blk.{layer}.ffn_up{suffix}", usual, *many, shape.hidden, shape.width
        yield f"blk.{layer}.ffn_down{suffix}", sometimes, *many, shape.width, shape.hidden
        if shape.experts:
            yield f"blk.{layer}.ffn_gate_inp", "f32", shape.experts, shape.width


def _random_bytes(type: str, *shape: int) -> Array:
    random = np.random.default_rng(0)
    if type in ("f16", "f32"):
        return (2 * random.random(shape, np.float32) - 1).astype(f"float{type[1:]}").view(np.uint8)
    return random_blocks(type, (*shape[:-1], shape[-1] // TYPES[type].block), random).view(np.uint8)


def write(path: Path, shape: Shape, type: str) -> None:
    """The file appears whole or not at all. It has no vocabulary."""
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "qwen3moe" if shape.experts else "llama")
    writer.add_context_length(131072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_vocab_size(shape.tokens)
    writer.add_tokenizer_model("none")
    if shape.experts:
        writer.add_key_length(shape.head_size)
        writer.add_value_length(shape.head_size)
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(EXPERTS_USED)
        writer.add_expert_feed_forward_length(shape.hidden)
        for name in (f"blk.{layer}.attn_{part}_norm" for layer in range(shape.layers) for part in "qk"):
            writer.add_tensor(f"{name}.weight", np.ones(shape.head_size, np.float32))

    # The weights lie between -1 and 1, so it is the norms that keep the activations near 1.
    gain = np.full(shape.width, (3 / shape.width) ** 0.5, np.float32)
    norms = [f"blk.{layer}.{part}_norm" for layer in range(shape.layers) for part in ("attn", "ffn")]
    for name in ["output_norm", *norms]:
        writer.add_tensor(f"{name}.weight", gain)
    drawn = cache(_random_bytes)  # layers repeat their values, which no timing depends on
    for name, kind, *sizes in _matrices(shape, type):
        number = gguf.GGMLQuantizationType(TYPES[kind].number)
        writer.add_tensor(f"{name}.weight", drawn(kind, *sizes), raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)
