"""Segment Anything (Kirillov et al., 2023) as graphs.

Sizes are ggml's, fastest first: a feature map is [channels, width, height, batch], and a sequence is
[channels, tokens, batch]. Activations are f32; the model's type is that of its products and its attention.
"""

import math
from functools import reduce

import numpy as np

import ggmlops as gg
from ggmlops import Tensor
from sam_weights import Model, Weights

# Layers


def linear(w: Weights, x: Tensor) -> Tensor:
    matrix = w.matrix()
    if matrix.type == "f16":  # SAM's activations fit, and a GPU need not find each column's range
        x = gg.cast(x, "f16")
    return gg.set_name(gg.mul_mat(matrix, x) + w.exact("bias"), w.name)


def layer_norm(w: Weights, x: Tensor, eps: float = 1e-6) -> Tensor:
    return gg.set_name(gg.norm(x, eps) * w.exact() + w.exact("bias"), w.name)


def planes(x: Tensor) -> Tensor:
    """A feature map as convolutions take it: [width, height, channels, batch]. Nothing is copied."""
    return gg.permute(x, 2, 0, 1, 3)


def features(x: Tensor) -> Tensor:
    """The reverse of `planes`."""
    return gg.permute(x, 1, 2, 0, 3)


def swapped(x: Tensor) -> Tensor:
    """Axes 1 and 2 exchanged: width and height, or heads and tokens."""
    return gg.permute(x, 0, 2, 1, 3)


# The image encoder


def image_encoder(model: Model, pixels: Tensor) -> Tensor:
    """Normalised images [1024, 1024, 3, batch] to their embeddings [256, 64, 64, batch]."""
    w = model.weights["vision_encoder"]
    config = model.encoder
    projection = w["patch_embed.projection"]
    patch = config.patch_size
    x = features(gg.conv_2d_direct(projection.matrix(), pixels, patch, patch))
    x = gg.set_name(x + projection.exact("bias") + w.exact("pos_embed"), projection.name)
    for index in range(config.num_hidden_layers):
        window = None if index in config.global_attn_indexes else config.window_size
        x = encoder_layer(w["layers"][index], x, window, config.num_attention_heads, config.layer_norm_eps)
    for step, pad in ((1, 0), (2, 1)):
        x = features(gg.conv_2d_direct(w[f"neck.conv{step}"].matrix(), planes(x), 1, 1, pad, pad))
        x = layer_norm(w[f"neck.layer_norm{step}"], gg.cont(x))
    return x


def encoder_layer(w: Weights, x: Tensor, window: int | None, heads: int, eps: float) -> Tensor:
    """Attention within windows, or over the whole image, and then an MLP."""
    _, width, height, batch = x.ne
    y = layer_norm(w["layer_norm1"], x, eps)
    if window:
        y = image_attention(w["attn"], gg.win_part(y, window), heads)
        y = gg.win_unpart_ext(y, width, height, batch, window)
    else:
        y = image_attention(w["attn"], y, heads)
    x = x + linear(w["attn.proj"], y)  # after the windows are joined, so that their padding costs nothing
    hidden = gg.gelu_erf(linear(w["mlp.lin1"], layer_norm(w["layer_norm2"], x, eps)))
    return gg.set_name(x + linear(w["mlp.lin2"], hidden), w.name)


def image_attention(w: Weights, x: Tensor, heads: int) -> Tensor:
    channels, width, height, batch = x.ne
    size = channels // heads
    qkv = linear(w["qkv"], x)
    qkv = qkv if qkv.type == w.type else gg.cast(qkv, w.type)
    item, token, _, image = qkv.nb
    q, k, v = (
        gg.view_4d(qkv, size, width * height, heads, batch, token, size * item, image, part * channels * item)
        for part in range(3)
    )
    q = gg.cont(q)  # which puts heads and images on one axis for the bias
    bias = position_bias(w, gg.reshape(q, [size, width, height, heads * batch]))
    mask = gg.reshape(bias, [*bias.ne[:2], heads, batch])
    return gg.reshape(gg.set_name(gg.flash_attn_ext(q, k, v, mask, size**-0.5), w.name), x)


def position_bias(w: Weights, q: Tensor) -> Tensor:
    """What each score gains from how far its key lies from its query, across and down."""
    _, width, height, count = q.ne
    across = swapped(gg.mul_mat(gg.get_rel_pos(w.matrix("rel_pos_w"), width, width), swapped(q)))
    down = gg.mul_mat(gg.get_rel_pos(w.matrix("rel_pos_h"), height, height), q)
    tokens = width * height
    # One row of zeros stands for all: the bias, the model's largest tensor, is written once.
    zeros = gg.view_3d(gg.tensor(np.zeros(tokens), w.type, "zeros"), tokens, tokens, count, 0, 0)
    return gg.add_rel_pos(zeros, across, down)


# The prompt encoder


def fourier_features(model: Model, places: Tensor) -> Tensor:
    """The positional encoding of places [2, ...], whose x and y run from 0 to 1."""
    frequencies = gg.transpose(model.weights["shared_image_embedding"].exact("positional_embedding"))
    angles = gg.mul_mat(gg.cont(frequencies), gg.scale_bias(places, 2, -1)) * (2 * math.pi)
    return gg.concat(gg.sin(angles), gg.cos(angles), 0)


def prompt_encoder(model: Model, points: Tensor, labels: Tensor) -> Tensor:
    """Pixels [2, count, batch] and their labels [count, batch], 1 on the object and 0 off it, as tokens."""
    w = model.weights["prompt_encoder"]
    _, count, batch, _ = points.ne
    kinds = gg.concat(w["point_embed.0"].exact(), w["point_embed.1"].exact(), 1)
    tokens = fourier_features(model, (points + 0.5) / model.encoder.image_size)
    tokens += gg.reshape(gg.get_rows(kinds, gg.reshape(labels, [count * batch])), tokens)
    no_box = gg.repeat(w["not_a_point_embed"].exact(), [tokens.ne[0], 1, batch])
    return gg.set_name(gg.concat(tokens, no_box, 1), w.name)


# The mask decoder


def mask_decoder(model: Model, embedding: Tensor, prompt: Tensor) -> tuple[Tensor, Tensor]:
    """Three masks' logits [256, 256, 3, batch], and the IoU that the model expects of each [3, batch]."""
    w = model.weights["mask_decoder"]
    channels, width, height, batch = embedding.ne
    outputs = gg.concat(w["iou_token"].exact(), w["mask_tokens"].exact(), 1)
    tokens = gg.concat(gg.repeat(outputs, [*outputs.ne[:2], batch]), prompt, 1)
    image = embedding + model.weights["prompt_encoder.no_mask_embed"].exact()
    image = gg.reshape(image, [channels, width * height, batch])
    centres = np.stack(np.meshgrid(*((np.arange(n) + 0.5) / n for n in (width, height))), axis=-1)
    grid = fourier_features(model, gg.tensor(centres.reshape(-1, 2), name="cell centres"))
    tokens, image = two_way_transformer(model, tokens, image, grid)

    def token(index: int) -> Tensor:
        return gg.view_3d(tokens, channels, 1, batch, *tokens.nb[1:3], index * tokens.nb[1])

    # Each mask token becomes a linear classifier of pixels. Mask 0 is for prompts that leave no doubt.
    masks = range(1, outputs.ne[1] - 1)
    classifiers = [mlp(w["output_hypernetworks_mlps"][mask], token(1 + mask), 3) for mask in masks]
    pixels = upscaled(w, gg.reshape(image, embedding))
    logits = gg.mul_mat(
        gg.reshape(pixels, [pixels.ne[0], pixels.ne[1] * pixels.ne[2], batch]),
        reduce(lambda a, b: gg.concat(a, b, 1), classifiers),
    )
    scores = mlp(w["iou_prediction_head"], token(0), model.decoder.iou_head_depth)
    return (
        gg.reshape(gg.set_name(logits, "logits"), [*pixels.ne[1:3], len(masks), batch]),
        gg.view_2d(scores, len(masks), batch, scores.nb[2], masks.start * scores.nb[0]),
    )


def two_way_transformer(model: Model, tokens: Tensor, image: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens and the image attend to each other. Both get their positions again at every step."""
    w = model.weights["mask_decoder.transformer"]
    prompt = tokens
    heads, eps = model.decoder.num_attention_heads, model.decoder.layer_norm_eps
    for index in range(model.decoder.num_hidden_layers):
        layer = w["layers"][index]
        placed_image = image + grid
        if index == 0:
            tokens = attention(layer["self_attn"], tokens, tokens, tokens, heads)
        else:
            placed = tokens + prompt
            tokens += attention(layer["self_attn"], placed, placed, tokens, heads)
        tokens = layer_norm(layer["layer_norm1"], tokens, eps)
        tokens += attention(layer["cross_attn_token_to_image"], tokens + prompt, placed_image, image, heads)
        tokens = layer_norm(layer["layer_norm2"], tokens, eps)
        tokens += linear(layer["mlp.lin2"], gg.relu(linear(layer["mlp.lin1"], tokens)))
        tokens = layer_norm(layer["layer_norm3"], tokens, eps)
        image += attention(layer["cross_attn_image_to_token"], placed_image, tokens + prompt, tokens, heads)
        image = layer_norm(layer["layer_norm4"], image, eps)
    tokens += attention(w["final_attn_token_to_image"], tokens + prompt, image + grid, image, heads)
    return layer_norm(w["layer_norm_final_attn"], tokens, 1e-5), image


def attention(w: Weights, queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    def by_head(name: str, x: Tensor) -> Tensor:
        x = linear(w[name], x)
        return swapped(gg.reshape(x, [x.ne[0] // heads, heads, *x.ne[1:3]]))

    q, k, v = by_head("q_proj", queries), by_head("k_proj", keys), by_head("v_proj", values)
    mixed = gg.flash_attn_ext(q, k, v, None, q.ne[0] ** -0.5)
    return linear(w["out_proj"], gg.reshape(mixed, [q.ne[0] * heads, *mixed.ne[2:]]))


def mlp(w: Weights, x: Tensor, depth: int) -> Tensor:
    for layer in (w["proj_in"], *(w["layers"][index] for index in range(depth - 2))):
        x = gg.relu(linear(layer, x))
    return linear(w["proj_out"], x)


def upscaled(w: Weights, x: Tensor) -> Tensor:
    """The feature map at four times the width and the height."""

    def doubled(layer: Weights, x: Tensor) -> Tensor:
        return features(gg.conv_transpose_2d_p0(layer.matrix(), planes(x), 2)) + layer.exact("bias")

    x = gg.gelu_erf(layer_norm(w["upscale_layer_norm"], doubled(w["upscale_conv1"], x)))
    return gg.gelu_erf(doubled(w["upscale_conv2"], x))


def full_size(logits: Tensor, side: int, fitted: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """One mask's logits at the image's own size: up to the encoder's square, without its padding, resized."""
    square = gg.interpolate(logits, side, side, 1, 1, "bilinear")
    return gg.interpolate(gg.view_2d(square, *fitted, square.nb[1]), *size, 1, 1, "bilinear")
