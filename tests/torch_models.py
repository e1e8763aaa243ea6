"""Unmodified models of other people's, small and with random weights, and what compares them with a graph."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import torch
import transformers
from torch.utils._pytree import tree_leaves

from ggmlops.checking.reference import nmse
from ggmlops.interop.c_source import c_source
from ggmlops.interop.ggml_forms import for_ggml
from ggmlops.interop.graph_files import save_graph, stored_names
from support import ROOT, missing

WIDTHS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = WIDTHS | {"vocab_size": 99, "pad_token_id": 0, "use_cache": False}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
PATCHES = WIDTHS | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {"vocab_size": 99, "d_model": 32, "use_cache": False, "pad_token_id": 0} | {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
}
WAVES = WIDTHS | {
    "conv_dim": (16, 16),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}


def ids(*names, masked=False):
    mask = {"attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long()} if masked else {}
    return {name: torch.randint(1, 99, (2, 12)) for name in names or ["input_ids"]} | mask


def pixels(size=32):
    return {"pixel_values": torch.randn(2, 3, size, size)}


def sound():
    return {"input_values": torch.randn(2, 400)}


both_texts = partial(ids, "input_ids", "decoder_input_ids")
masked_ids = partial(ids, masked=True)
# By transformers' name for the architecture: its configuration, and its inputs.
ARCHITECTURES = {
    "llama": (DECODER, ids),
    "qwen3": (DECODER, masked_ids),
    "gemma2": (DECODER | {"sliding_window": 4}, ids),
    "phi": (TEXT, ids),
    "gpt2": (TEXT, ids),
    "gpt_neox": (TEXT, ids),
    "opt": (TEXT | {"ffn_dim": 64, "word_embed_proj_dim": 32}, masked_ids),
    "bloom": (TEXT, ids),
    "bert": (TEXT, masked_ids),
    "roberta": (TEXT, masked_ids),
    "modernbert": (TEXT | {"local_attention": 4}, masked_ids),
    "deberta-v2": (TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, masked_ids),
    "t5": (
        {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "use_cache": False},
        both_texts,
    ),
    "bart": (SEQ2SEQ, both_texts),
    "vit": (PATCHES, pixels),
    "clip_vision_model": (PATCHES, pixels),
    "siglip_vision_model": (PATCHES, pixels),
    "beit": (PATCHES | {"use_relative_position_bias": True}, pixels),
    "swin": (
        {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4},
        pixels,
    ),
    "convnextv2": ({"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}, pixels),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, pixels),
    "regnet": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "groups_width": 8}, pixels),
    "mobilenet_v2": ({"depth_multiplier": 0.25}, pixels),
    "segformer": ({"hidden_sizes": [8, 16, 20, 32], "depths": [1] * 4}, partial(pixels, 64)),
    "wav2vec2": (WAVES, sound),
    "wavlm": (WAVES, sound),
    "wav2vec2-conformer": (WAVES, sound),
    "audio-spectrogram-transformer": (
        WIDTHS | {"max_length": 36, "num_mel_bins": 26},
        lambda: {"input_values": torch.randn(2, 36, 26)},
    ),
    "whisper": (
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 20},
        lambda: {"input_features": torch.randn(2, 8, 40), **ids("decoder_input_ids")},
    ),
}


def randomised(model):
    """Zeros and ones, as most biases and norms start, would hide a fault."""
    with torch.no_grad():
        for name, each in model.state_dict().items():
            if each.is_floating_point() and each.ndim > 1 and each.numel() > 1:
                each.normal_(0, (each.numel() / len(each)) ** -0.5)
            elif each.is_floating_point():
                each.add_(torch.rand_like(each) / 4 - 0.1 * ("running_var" not in name))
    return model.eval()


def architecture(name):
    torch.manual_seed(0)
    settings, inputs = ARCHITECTURES[name]
    return randomised(
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))
    ), inputs()


def deepseek_ocr2():
    from transformers.models.deepseek_ocr2 import DeepseekOcr2VisionConfig, DeepseekOcr2VisionModel

    torch.manual_seed(0)
    sam = PATCHES | {"image_size": 80, "window_size": 4, "global_attn_indexes": [1], "output_channels": 16}
    config = DeepseekOcr2VisionConfig(
        sam_config=sam | {"downsample_channels": [24, 32]}, encoder_config=DECODER
    )
    return randomised(DeepseekOcr2VisionModel(config)), pixels(80)


def _tiling(model):
    for each in model.modules():
        if isinstance(each, torch.nn.Conv2d):
            each.padding_mode = "circular"
    return randomised(model)


def vae_decoder():
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=[16, 32], norm_num_groups=4, **blocks)
    return _tiling(vae.decoder), {"sample": torch.randn(1, 4, 8, 8)}


def unet():
    import diffusers

    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=[16, 32],
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=24,
        attention_head_dim=2,
    )
    inputs = {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([500.0, 20]),
        "encoder_hidden_states": torch.randn(2, 7, 24),
    }
    return _tiling(model), inputs


def arrays(inputs):
    return {name: each for name, each in inputs.items() if torch.is_tensor(each)}


def in_torch(model, inputs):
    with torch.no_grad():
        return [each.numpy() for each in tree_leaves(model(**inputs)) if torch.is_tensor(each)]


def worst(results, wanted):
    assert [each.size for each in results] == [each.size for each in wanted]
    return max(map(nmse, results, wanted))


def compiled(source, libraries):
    headers = sorted(ROOT.glob("build/ggml/*/vendor/llama.cpp/ggml/include")) or missing("needs `make ggml`")
    program = source.with_suffix("")
    flags = "-std=c99", "-Wall", "-Werror", f"-I{headers[0]}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"
    subprocess.run(["cc", source, "-o", program, *flags, "-lggml", "-lggml-base", "-lm"], check=True)
    return program


def in_real_ggml(graph, inputs, folder, libraries):
    """The outputs of the exported C."""
    fitted = for_ggml(graph)
    save_graph(folder / "model.gguf", fitted)
    (folder / "model.c").write_text(c_source(fitted, stored_names(fitted.nodes)))
    given = [node for node in fitted.nodes if node.is_input]
    paths = [folder / f"{k}.bin" for k in range(len(given) + len(fitted.outputs))]
    for node, path in zip(given, paths, strict=False):
        np.asarray(inputs[node.name], node.type[0] + "4").tofile(path)
    command = [compiled(folder / "model.c", libraries), folder / "model.gguf", *paths]
    subprocess.run(
        command,
        check=True,
        stderr=sys.__stderr__,
        env=os.environ | {"MODEL_THREADS": "1", "GGML_NO_BACKTRACE": "1"},
    )
    return [
        np.fromfile(path, node.type[0] + "4")
        for node, path in zip(fitted.outputs, paths[len(given) :], strict=True)
    ]
