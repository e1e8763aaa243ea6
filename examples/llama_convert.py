"""A Llama checkpoint, as transformers saves it, written as a GGUF file that llama.cpp loads too."""

import json
import os
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import ggmlops as gg
from checkpoints import BadModel, fetched, mapped_arrays
from llama_text import word_splitters


def convert(model: str, type: str, out: Path) -> None:
    """`model` is a folder or a name on the hub. `out` appears only when it is whole."""
    folder = Path(model) if Path(model).is_dir() else fetched(model)
    partial = out.with_name(f"{out.name}.part")
    writer = gguf.GGUFWriter(partial, "llama", use_temp_file=True)
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        _add_settings(writer, config, type)
        _add_vocabulary(writer, folder, config["vocab_size"])
        _add_weights(writer, folder, config, type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        os.replace(partial, out)
    except OSError as error:
        raise BadModel(f"cannot use {error.filename or out}: {error.strerror or error}") from None
    except KeyError as error:
        raise BadModel(f"cannot convert {model}: it has no {error}") from None
    except ValueError as error:
        raise BadModel(f"cannot convert {model}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)


def _add_settings(writer: gguf.GGUFWriter, config: dict[str, Any], type: str) -> None:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for name, value, plain in (
        ("model_type", config["model_type"], "llama"),
        ("hidden_act", config.get("hidden_act", "silu"), "silu"),
        ("rope_type", rope.get("rope_type") or rope.get("type", "default"), "default"),
    ):
        if value != plain:
            raise ValueError(f"its {name} is {value!r}, not {plain!r}; llama.cpp's own converter has more")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if type == "f32" else f"MOSTLY_{type.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_size(config))
    writer.add_rope_freq_base(float(rope.get("rope_theta") or config.get("rope_theta", 10000)))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """A checkpoint with no tokenizer gives a file that only --bench can run."""
    if not (folder / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        return
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    known = {repr(splitter): name for name, splitter in word_splitters().items()}
    if (splitter := known.get(repr(tokenizer.pre_tokenizer))) is None:
        raise ValueError(
            f"its pre-tokenizer is none of {', '.join(known.values())}; llama.cpp's own converter has more"
        )
    tokens = [tokenizer.id_to_token(number) for number in range(size)]
    added = tokenizer.get_added_tokens_decoder()
    types = [gguf.TokenType.NORMAL if token else gguf.TokenType.UNUSED for token in tokens]
    for number, token in added.items():
        types[number] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([token or f"[PAD{number}]" for number, token in enumerate(tokens)])
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _add_weights(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any], type: str) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise ValueError("it has no .safetensors file")
    for given, array in (item for file in files for item in mapped_arrays(file).items()):
        if given.endswith("inv_freq"):  # older checkpoints store what follows from the settings
            continue
        if (name := names.get_name(given, (".weight", ".bias"))) is None:
            raise ValueError(f"a Llama model has no tensor {given}")
        if ".attn_q." in name or ".attn_k." in name:
            array = _pairs_side_by_side(array, _head_size(config))
        stored = type if array.ndim == 2 else "f32"
        raw = np.frombuffer(gg.tensor(array, stored, name).tobytes(), np.uint8).reshape(*array.shape[:-1], -1)
        writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType[stored.upper()])


def _pairs_side_by_side(rows: NDArray[Any], head_size: int) -> NDArray[Any]:
    """transformers rotates element i of a head with i + size/2, and GGUF's Llama rotates neighbours."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
