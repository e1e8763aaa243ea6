"""Sharpen a photograph and tile it 2 × 2, on every device that works here.

The picture has zero padding on the left, where the filter leaves a bright seam between the tiles, and
circular padding on the right, where it does not.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ggmlops as gg

Pixels = NDArray[Any]  # (channels, height, width), of uint8 or uint16

# An unsharp mask. In sixteenths every sum is exact in f32, so all devices give the same pixels.
RADIUS = 2
WEIGHTS = np.full((2 * RADIUS + 1, 2 * RADIUS + 1), -1 / 16)
WEIGHTS[RADIUS, RADIUS] = 40 / 16

GUTTER = 24  # pixels between the two halves of the picture


def graph(shape: tuple[int, ...] = (1, 512, 512), white: int = 255, circular: bool = True) -> gg.Tensor:
    """The job, for an input named `image`. Try `ggmlops explain examples/seamless.py:graph -d opencl`."""
    channels, height, width = shape
    image = gg.new_tensor("f32", [width, height, channels], name="image")
    weights = gg.tensor(np.tile(WEIGHTS, (channels, 1, 1, 1)), name="weights")
    pad = gg.pad_ext_circular if circular else gg.pad_ext
    sharp = gg.conv_2d_dw_direct(weights, pad(image, RADIUS, RADIUS, RADIUS, RADIUS))
    pixels = gg.cast(gg.clamp(sharp, 0, white), "i32")
    return gg.repeat(pixels, [2 * width, 2 * height, channels])


class BadFile(Exception):
    """A picture that cannot be read or written."""


def load(path: Path | None) -> Pixels:
    from PIL import Image, ImageOps  # here, so that `graph` needs no extra

    if path is None:
        from skimage import data

        return np.asarray(data.gravel())[None]
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadFile(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if image.mode.startswith(("I", "F")):
        deep = np.asarray(image)
        if image.mode == "F" or deep.min() < 0 or deep.max() > 65535:
            raise BadFile(f"cannot read {path}: its pixels are not integers of 8 or 16 bits")
        return deep.astype(np.uint16)[None]
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    pixels = np.asarray(image.convert(mode + "A" * image.has_transparency_data))
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def save(path: Path, left: Pixels, right: Pixels) -> None:
    from PIL import Image

    gutter = np.full((*left.shape[:2], GUTTER), np.iinfo(left.dtype).max, left.dtype)
    both = np.concatenate([left, gutter, right], axis=2)
    try:
        Image.fromarray(both[0] if len(both) == 1 else both.transpose(1, 2, 0)).save(path, "PNG")
    except OSError as error:
        raise BadFile(f"cannot write {path}: {error.strerror or error}") from None


def sharpen(pixels: Pixels, device: str) -> tuple[Pixels, Pixels]:
    """The tiles with zero and with circular padding. Prints the placement and the time of the second."""
    white = np.iinfo(pixels.dtype).max
    image = pixels.astype(np.float32, order="C")
    zero, circular = (
        gg.plan(graph(pixels.shape, white, wraps), device=device, fallback="allow") for wraps in (False, True)
    )
    results = zero.run(image=image).astype(pixels.dtype), circular.run(image=image).astype(pixels.dtype)
    seconds: list[float] = []
    while len(seconds) < 9 and sum(seconds) < 1:
        start = time.perf_counter()
        circular.launch()  # the image is already on the device
        circular.wait()
        seconds.append(time.perf_counter() - start)
    print(
        f"{circular}\ntime: {statistics.median(seconds) * 1e3:.2f} ms a run, the median of {len(seconds)}\n"
    )
    return results


def usable_devices() -> dict[str, str]:
    found = gg.devices()
    for backend, reason in found.unavailable.items():
        print(f"== {backend} is not available: {reason}\n")
    return {info.name: f"{info.name}: {info.description}" for info in found if info.kind != "emulated"}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="by default, scikit-image's photograph of gravel")
    parser.add_argument("--device", "-d", help="run on this device alone")
    parser.add_argument("--out", type=Path, default=Path("seamless.png"), metavar="PNG")
    options = parser.parse_args(arguments)
    try:
        pixels = load(options.image)
        if options.image and options.out.exists() and options.out.samefile(options.image):
            raise BadFile(f"{options.out} is the image itself; choose another --out")
        devices = {options.device: options.device} if options.device else usable_devices()
        results = {}
        for device, title in devices.items():
            print(f"== {title}")
            results[device] = sharpen(pixels, device)
        first, *others = results
        save(options.out, *results[first])
    except (BadFile, gg.DeviceError) as error:
        print(f"seamless: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {options.out}: zero padding on the left, circular padding on the right.")
    if differing := [device for device in others if not np.array_equal(results[device], results[first])]:
        print(f"seamless: the pixels on {', '.join(differing)} differ from {first}'s", file=sys.stderr)
        return 1
    if others:
        print(f"All {len(results)} devices gave the same pixels.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
