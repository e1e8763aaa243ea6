"""A Segment Anything checkpoint, as transformers saves it: its configuration and its weights."""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

import ggmlops as gg
from checkpoints import BadModel, fetched, mapped_arrays

HUB_MODEL = "facebook/sam-vit-base"
FILES = ("config.json", "model.safetensors")


@dataclass(frozen=True)
class EncoderConfig:
    image_size: int = 1024
    patch_size: int = 16
    window_size: int = 14
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    global_attn_indexes: list[int] = field(default_factory=lambda: [2, 5, 8, 11])
    layer_norm_eps: float = 1e-6


@dataclass(frozen=True)
class DecoderConfig:
    num_hidden_layers: int = 2
    num_attention_heads: int = 8
    iou_head_depth: int = 3
    layer_norm_eps: float = 1e-6


@dataclass(frozen=True)
class Weights:
    """The weights under one prefix: `weights["layers"][0]["mlp"]`. Matrices are converted to `type`."""

    arrays: dict[str, NDArray[Any]]
    type: str
    name: str = ""
    _tensors: dict[str, gg.Tensor] = field(default_factory=dict)  # so that each is uploaded once

    def __getitem__(self, part: str | int) -> Self:
        return replace(self, name=f"{self.name}.{part}".lstrip("."))

    def exact(self, part: str = "weight") -> gg.Tensor:
        """As f32: biases, norms and embeddings are small, and rounding them would save nothing."""
        return self._tensor(self[part].name, "f32")

    def matrix(self, part: str = "weight") -> gg.Tensor:
        return self._tensor(self[part].name, self.type)

    def _tensor(self, name: str, type: str) -> gg.Tensor:
        if name not in self.arrays:
            raise BadModel(f"the checkpoint has no tensor {name}")
        if name not in self._tensors:
            self._tensors[name] = gg.tensor(self.arrays[name], type, name)
        return self._tensors[name]


@dataclass(frozen=True)
class Model:
    encoder: EncoderConfig
    decoder: DecoderConfig
    weights: Weights


def download() -> Path:
    return fetched(HUB_MODEL, FILES)


def load(folder: Path, type: str = "f32") -> Model:
    if not folder.is_dir():
        raise BadModel(f"{folder} is not a folder; --model takes one with {' and '.join(FILES)}")
    path = folder / FILES[0]
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
        if config.get("model_type") != "sam":
            raise ValueError(f"its model_type is {config.get('model_type')!r}, not 'sam'")
        encoder = _section(config, "vision_config", EncoderConfig, hidden_act="gelu", use_rel_pos=True)
        decoder = _section(config, "mask_decoder_config", DecoderConfig, hidden_act="relu")
        path = folder / FILES[1]
        return Model(encoder, decoder, Weights(mapped_arrays(path), type))
    except OSError as error:
        raise BadModel(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadModel(f"cannot use {path}: {error}") from None


def _section(config: dict[str, Any], name: str, kind: Any, **assumed: object) -> Any:
    given = config.get(name) or {}
    default = kind()
    for key, value in assumed.items():
        if given.get(key, value) != value:
            raise ValueError(f"{name}.{key} is {given[key]!r}, and this example has only {value!r}")
    values = {each.name: given[each.name] for each in fields(kind) if each.name in given}
    for key, value in values.items():
        wanted = type(getattr(default, key))
        if not isinstance(value, wanted) or (wanted is not list and value <= 0):
            raise ValueError(f"{name}.{key} cannot be {value!r}")
    return kind(**values)
