"""Pictures into the model, and masks out of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, which the model was trained on


class BadImage(Exception):
    """A picture that cannot be read or written, or a point that is not in it."""


class Point(NamedTuple):
    x: float
    y: float
    on_object: bool = True


def read(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, and white where it is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:  # Pillow has all four
        raise BadImage(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would cut these off at 255
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise BadImage(f"cannot read {path}: its values are not all between 0 and {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    backdrop = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(backdrop, image.convert("RGBA")).convert("RGB")


def require_inside(points: Sequence[Point], image: Image.Image) -> None:
    for x, y, _ in points:
        if not (0 <= x < image.width and 0 <= y < image.height):
            raise BadImage(f"the point {x:g},{y:g} is outside the {image.width} x {image.height} image")


def fitted_size(image: Image.Image, side: int) -> tuple[int, int]:
    """The size at which the longer edge is `side`."""
    width, height = (max(int(n * (side / max(image.size)) + 0.5), 1) for n in image.size)
    return width, height


def normalised(image: Image.Image, side: int) -> NDArray[np.float32]:
    """The encoder's input (3, side, side): fitted, normalised, and padded on the right and below."""
    fitted = image.resize(fitted_size(image, side), Image.Resampling.BILINEAR)
    pixels = np.zeros((3, side, side), np.float32)
    values = (np.asarray(fitted) / 255 - MEAN) / DEVIATION
    pixels[:, : fitted.height, : fitted.width] = values.transpose(2, 0, 1)
    return pixels


def mask_picture(mask: NDArray[np.bool_]) -> Image.Image:
    return Image.fromarray(mask).convert("L")


def overlay(image: Image.Image, mask: NDArray[np.bool_], points: Sequence[Point]) -> Image.Image:
    """The mask in blue, points on the object in green, and points off it in red."""
    tinted = Image.blend(image, Image.new("RGB", image.size, "dodgerblue"), 0.55)
    picture = Image.composite(tinted, image, mask_picture(mask))
    pen = ImageDraw.Draw(picture)
    radius = max(max(image.size) // 100, 2)
    for x, y, on_object in points:
        box = (x - radius, y - radius, x + radius, y + radius)
        pen.ellipse(box, "limegreen" if on_object else "red", "white", max(radius // 3, 1))
    return picture


def require_writable(outputs: Sequence[Path], source: Path) -> None:
    """Found out before the model runs, and before anything is overwritten."""
    for index, path in enumerate(outputs):
        if path.is_dir() or not path.parent.is_dir():
            raise BadImage(
                f"cannot write {path}: {'it is a' if path.is_dir() else 'there is no such'} folder"
            )
        if path.exists() and path.samefile(source):
            raise BadImage(f"cannot write {path}: it is the image itself")
        if any(path.resolve() == other.resolve() for other in outputs[:index]):
            raise BadImage(f"cannot write both the mask and the overlay to {path}")


def write(picture: Image.Image, path: Path) -> None:
    try:
        picture.save(path, "PNG")
    except OSError as error:
        raise BadImage(f"cannot write {path}: {error.strerror or error}") from None
