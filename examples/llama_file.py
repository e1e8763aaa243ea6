"""A Llama model's GGUF file: its parts, and checks that it holds nothing that the example would ignore."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ggmlops as gg
from checkpoints import BadModel

_PART = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE)

# The numbers under `llama.` that the model applies, or that its tensors' shapes are held to.
_NUMBERS = (
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "vocab_size",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "attention.layer_norm_rms_epsilon",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.attn_factor",
    # llama.cpp's converter may write these two, which change nothing without LayerNorm or YaRN.
    "attention.layer_norm_epsilon",
    "rope.scaling.original_context_length",
)
# Settings of which the model has only some values.
_CHOICES = {
    "rope.scaling.type": ("none", "linear"),
    "rope.scaling.finetuned": (False, True),
    "attention.causal": (True,),
    "tensor_data_layout": ("Meta AI original pth",),  # in files of 2023
    "expert_count": (0,),
    "expert_used_count": (0,),
}


def read(path: Path) -> gg.GgufFile:
    """The whole model, from its one file or from any one of its parts."""
    given = gg.load_gguf(path)
    if (count := given.metadata.get("split.count", 1)) <= 1:
        return given
    if not (name := _PART.fullmatch(path.name)):
        raise BadModel(f"{path} is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf")
    metadata: dict[str, Any] = {}
    tensors: dict[str, gg.Tensor] = {}
    for index in range(count):
        file = path.with_name(f"{name[1]}-{index + 1:05}-of-{count:05}{name[2]}")
        part = given if file == path else gg.load_gguf(file)
        if (part.metadata.get("split.no"), part.metadata.get("split.count")) != (index, count):
            raise BadModel(f"{file} does not hold part {index + 1} of {count}")
        if twice := tensors.keys() & part.tensors.keys():
            raise BadModel(f"{file} has {min(twice)} again, so it is a part of another split")
        metadata = part.metadata | metadata
        tensors |= part.tensors
    if len(tensors) != (expected := metadata.get("split.tensors.count", len(tensors))):
        raise BadModel(f"the parts of {path} have {len(tensors)} tensors, and should have {expected}")
    return gg.GgufFile(metadata, tensors)


def require_known_settings(metadata: Mapping[str, Any]) -> None:
    if (architecture := metadata.get("general.architecture")) != "llama":
        raise BadModel(f"the architecture is {architecture!r}, and this example has only 'llama'")
    for key, value in metadata.items():
        group, _, name = key.partition(".")
        is_known = isinstance(value, int | float) if name in _NUMBERS else value in _CHOICES.get(name, ())
        # Keys under `prism.` say that the weights are stored rotated.
        if group == "prism" or (group == "llama" and not is_known):
            raise BadModel(f"{key} is {value!r:.60}, which this example does not have")


def require_known_tensors(tensors: Mapping[str, gg.Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """`shapes` has the `ne` of every tensor that the model would use."""
    for name, tensor in tensors.items():
        if name not in shapes:
            raise BadModel(f"the file has the tensor {name}, which this example would not use")
        if tensor.ne != (*shapes[name], 1, 1, 1)[:4]:
            raise BadModel(f"{name} has ne {list(tensor.ne)}, but the settings need {list(shapes[name])}")
