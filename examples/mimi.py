"""Encode a sound file with Kyutai's Mimi, and decode it again: mimi.py speech.wav -o decoded.wav

Both halves are transformers' own modules, imported by `gg.from_torch`. It needs torch and transformers.
"""

import io
import math
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import soundfile
import torch
import typer
from numpy.typing import NDArray
from scipy.signal import resample_poly

import ggmlops as gg
from checkpoints import BadModel, fetched

MODEL = "kyutai/mimi"
RATE = 24_000
MOST_SECONDS = 120


def load(folder: Path) -> Any:
    """Its convolutions work their padding out in tensors, which torch.export cannot follow. Numbers do."""
    from transformers import MimiModel

    model = MimiModel.from_pretrained(folder).eval()
    for layer in model.modules():
        if hasattr(layer, "_get_extra_padding_for_conv1d"):
            total = int(layer.padding_total)
            del layer.padding_total
            layer.padding_total, layer.padding_left, layer.padding_right = (
                total,
                total - total // 2,
                total // 2,
            )
            layer._get_extra_padding_for_conv1d = partial(_to_whole_steps, int(layer.stride))
        elif hasattr(layer, "embed_sum"):
            assert layer.embed is not None  # worked out on first use, which must not be while it is traced
    return model


def _to_whole_steps(stride: int, signal: torch.Tensor) -> int:
    return -signal.shape[-1] % stride


class Encoder(torch.nn.Module):
    def __init__(self, model: Any, codebooks: int) -> None:
        super().__init__()
        self.model = model
        self.codebooks = codebooks

    def forward(self, sound: torch.Tensor) -> Any:
        return self.model.encode(sound, num_quantizers=self.codebooks).audio_codes


class Decoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, codes: torch.Tensor) -> Any:
        return self.model.decode(codes).audio_values


def through(module: torch.nn.Module, given: NDArray[Any], device: str) -> NDArray[Any]:
    graph = gg.from_torch(module, (torch.from_numpy(given),))
    (name,) = graph.inputs
    return np.asarray(gg.compute(graph, {name: given}, device=device, fallback="allow")[0])


def read_sound(path: Path) -> NDArray[np.float32]:
    """One channel at Mimi's rate."""
    with path.open("rb") as opened, soundfile.SoundFile(opened) as file:
        if not 0 < file.frames <= MOST_SECONDS * file.samplerate:
            raise ValueError(
                f"it lasts {file.frames / file.samplerate:.0f} s; give up to {MOST_SECONDS} s of sound"
            )
        samples, rate = file.read(dtype="float32", always_2d=True).mean(1), file.samplerate
    common = math.gcd(RATE, rate)
    return np.asarray(resample_poly(samples, RATE // common, rate // common), np.float32)


def main(
    sound: Path,
    out: Annotated[Path, typer.Option("--out", "-o", help="A WAV file.")] = Path("decoded.wav"),
    codebooks: Annotated[int, typer.Option(min=1, max=32, help="Each costs 137.5 bits a second.")] = 8,
    device: str = "cpu-numba",
    model: Annotated[Path | None, typer.Option(help=f"A folder with the model. Default: {MODEL}.")] = None,
) -> None:
    try:
        if out.resolve() == sound.resolve():
            raise ValueError("--out names the same file")
        samples = read_sound(sound)
    except (OSError, ValueError, soundfile.LibsndfileError) as error:
        sys.exit(f"cannot use {sound}: {getattr(error, 'error_string', None) or error}")
    try:
        mimi = load(model or fetched(MODEL))
        codes = through(Encoder(mimi, codebooks), samples[None, None], device)
        decoded = through(Decoder(mimi), codes, device)[0, 0, : samples.size]
        soundfile.write(wave := io.BytesIO(), decoded.clip(-1, 1), RATE, format="WAV")
        out.write_bytes(wave.getvalue())
    except (BadModel, OSError, gg.GraphError, gg.DeviceError) as error:
        sys.exit(str(error))
    print(f"{samples.size / RATE:.1f} s became {codes.shape[2]} frames of {codebooks} codes; wrote {out}")


if __name__ == "__main__":
    typer.run(main)
