"""Segment Anything: the mask of the object at a point of a photograph."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import ggmlops as gg
import sam_images as images
from checkpoints import BadModel
from sam_images import BadImage, Point
from sam_model import full_size, image_encoder, mask_decoder, prompt_encoder
from sam_weights import Model, download, load


class Segment(NamedTuple):
    mask: NDArray[np.bool_]  # (height, width)
    score: float  # the IoU that the model expects of it


def encoder_graph(model: Model, batch: int = 1) -> gg.Tensor:
    side = model.encoder.image_size
    return image_encoder(model, gg.new_tensor("f32", [side, side, 3, batch], name="pixels"))


def decoder_graph(model: Model, embedding: gg.Tensor, points: int = 1) -> list[gg.Tensor]:
    batch = embedding.ne[3]
    places = gg.new_tensor("f32", [2, points, batch], name="points")
    labels = gg.new_tensor("i32", [points, batch], name="labels")
    return list(mask_decoder(model, embedding, prompt_encoder(model, places, labels)))


def graph() -> list[gg.Tensor]:
    """The whole model. Try `ggmlops explain examples/sam.py:graph --device opencl --format html`."""
    model = load(download())
    return decoder_graph(model, encoder_graph(model))


def embed(model: Model, image: Image.Image, **plan_options: Any) -> gg.Tensor:
    """The slow part. It does not depend on the points, so one embedding serves any number of prompts."""
    pixels = images.normalised(image, model.encoder.image_size)
    embedding = gg.compute(encoder_graph(model), {"pixels": pixels[None]}, **plan_options)
    return gg.tensor(embedding, name="embedding")


def segment(
    model: Model, image: Image.Image, embedding: gg.Tensor, points: Sequence[Point], **plan_options: Any
) -> Segment:
    """The best-scored of the model's three masks, at the image's size."""
    side = model.encoder.image_size
    fitted = images.fitted_size(image, side)
    prompt = {
        "points": np.array([[point[:2] for point in points]]) * fitted / image.size,
        "labels": [[point.on_object for point in points]],
    }
    (logits,), (scores,) = gg.compute(decoder_graph(model, embedding, len(points)), prompt, **plan_options)
    best = gg.tensor(logits[scores.argmax()], name="best mask")
    mask = gg.compute(full_size(best, side, fitted, image.size), **plan_options) > 0
    return Segment(mask, float(scores.max()))


def point(text: str) -> tuple[float, float]:
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"needs two numbers, such as 120,45; got {text!r}") from None
    return x, y


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    some_points = dict[str, Any](type=point, action="append", metavar="X,Y")
    add("image", nargs="?", type=Path, metavar="IMAGE")
    add("--point", **some_points, default=[], help="a pixel on the object; repeat it for several")
    add("--exclude", **some_points, default=[], help="a pixel that is not on the object")
    add("--out", type=Path, default=Path("mask.png"), metavar="PNG", help="the mask (default: %(default)s)")
    add("--overlay", type=Path, metavar="PNG", help="also draw the mask and the points over the image")
    add("--device", "-d", default="cpu-numba")
    add(
        "--type",
        type=str.lower,
        choices=("f32", "f16", "bf16"),
        default="f32",
        help="of matrices and attention",
    )
    add("--rewrite", action="store_true", help="replace ops that the device refuses, and so avoid fallback")
    add("--bench", action="store_true", help="time the image encoder beside transformers; IMAGE is optional")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--model", type=Path, metavar="FOLDER", help="by default the hub's facebook/sam-vit-base")
    source("--random-weights", action="store_true", help="for --bench with no network")
    options = parser.parse_args(arguments)
    if not options.bench and options.random_weights:
        parser.error("--random-weights is for --bench")
    if not options.bench and not (options.image and options.point):
        parser.error("give an IMAGE and a --point, or --bench")
    return options


def run(options: argparse.Namespace) -> None:
    plan_options = {"device": options.device, "rewrite": options.rewrite}
    image = images.read(options.image) if options.image else None
    if options.bench:
        from sam_bench import bench

        folder = None if options.random_weights else options.model or download()
        return bench(folder, image, options.type, plan_options)
    assert image
    points = [Point(*xy) for xy in options.point] + [Point(x, y, on_object=False) for x, y in options.exclude]
    images.require_inside(points, image)
    images.require_writable([path for path in (options.out, options.overlay) if path], options.image)
    model = load(options.model or download(), options.type)
    mask, score = segment(model, image, embed(model, image, **plan_options), points, **plan_options)
    if not np.isfinite(score):
        raise BadModel(f"the score is {score}; `ggmlops diff` finds the first node that is not finite")
    images.write(images.mask_picture(mask), options.out)
    if options.overlay:
        images.write(images.overlay(image, mask, points), options.overlay)
    return print(f"Wrote {options.out}: {mask.mean():.1%} of the image, with a score of {score:.3f}.")


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        run(options)
    except (BadImage, BadModel, gg.DeviceError) as error:
        print(f"sam: {error}", file=sys.stderr)
        return 2
    except gg.GraphError as error:
        print(f"sam: the checkpoint's weights do not fit its configuration: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_, **__: f"sam: {message}\n"
    sys.exit(main())
