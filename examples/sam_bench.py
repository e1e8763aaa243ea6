"""The image encoder's speed and memory, beside transformers'.

Each contestant has a process of its own, so that its peak memory is its own. They take turns, so that both
meet the same noise.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import ggmlops as gg
from checkpoints import BadModel
from sam_images import normalised
from sam_model import image_encoder
from sam_weights import load

ROUNDS = 5
TURN_SECONDS = 0.3  # a fast contestant runs again and again for this long
MIB = 2**20


class Encoder:
    def __init__(self, folder: Path, type: str, pixels: NDArray[np.float32], options: dict[str, Any]) -> None:
        self._output = image_encoder(load(folder, type), gg.new_tensor("f32", pixels.shape[::-1], "pixels"))
        self._plan = gg.plan(self._output, **options)
        self._plan.launch(pixels=pixels)  # from here on the image is on the device, as transformers' is
        self._device = next(iter(self._plan.memory))
        self.name = f"ggmlops, {self._device}"

    def run(self) -> None:
        self._plan.launch()
        self._plan.wait()

    def embedding(self) -> NDArray[np.float32]:
        return np.asarray(self._plan.run())

    def device_memory(self) -> int | None:
        if self._device.startswith("cuda-torch"):
            from sam_peer import gpu_memory

            return gpu_memory() or None
        memory = self._plan.memory[self._device]
        return None if self._device == "cpu-numba" else memory.arena + memory.data

    def notes(self) -> list[str]:
        return [f"nodes that fall back: {len(self._plan.fallbacks)}"] + [
            f"arena on {device}: {memory.arena / MIB:,.0f} MiB, {memory.arena / memory.alive:.3f} times "
            f"the largest set of tensors alive at once ({memory.alive / MIB:,.0f} MiB)"
            for device, memory in self._plan.memory.items()
            if memory.alive
        ]


class Report(NamedTuple):
    name: str
    host_memory: int
    device_memory: int | None
    embedding: NDArray[np.float32]
    notes: list[str]


# What a contestant's process is asked to do.

_contestant: Any = None


def _start(make: Callable[[], Any]) -> None:
    global _contestant
    _contestant = make()
    _contestant.run()


def _turn() -> float:
    seconds: list[float] = []
    while sum(seconds) < TURN_SECONDS:
        start = time.perf_counter()
        _contestant.run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _peak_memory() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _report() -> Report:
    peak = _peak_memory()
    return Report(
        _contestant.name, peak, _contestant.device_memory(), _contestant.embedding(), _contestant.notes()
    )


def _peer(name: str, *args: Any) -> Any:
    import sam_peer  # never in the other processes: torch's import alone would show in their memory

    return getattr(sam_peer, name)(*args)


def _is_gpu(device: str) -> bool:
    name = next(iter(gg.plan(gg.tensor([0.0]), device).memory))
    return any(info.name == name and info.kind == "gpu" for info in gg.devices())


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def bench(folder: Path | None, image: Image.Image | None, type: str, options: dict[str, Any]) -> None:
    """With no folder the weights are random, and with no image the pixels are."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise BadModel("--bench compares with transformers: pip install torch transformers")
    with tempfile.TemporaryDirectory() as temporary, _process() as ours, _process() as theirs:
        with _process() as preparer:
            on_gpu = preparer.submit(_is_gpu, options["device"]).result()
            if folder is None:
                preparer.submit(_peer, "save_random_model", folder := Path(temporary)).result()
        side = load(folder).encoder.image_size
        noise = np.random.default_rng(0).standard_normal((3, side, side), np.float32)
        pixels = (normalised(image, side) if image else noise)[None]
        print("Loading and warming up.", file=sys.stderr)
        ours.submit(_start, partial(Encoder, folder, type, pixels, options)).result()
        theirs.submit(_start, partial(_peer, "Encoder", folder, type, pixels, on_gpu)).result()
        turns = []
        for number in range(1, ROUNDS + 1):
            print(f"Turn {number} of {ROUNDS}.", file=sys.stderr)
            turns.append([each.submit(_turn).result() for each in (ours, theirs)])
        reports = [each.submit(_report).result() for each in (ours, theirs)]
    print(f"The image encoder at {side} x {side} in {type}, the median of {ROUNDS} turns each:")
    _show(reports, np.median(turns, axis=0))


def _show(reports: list[Report], seconds: NDArray[np.float64]) -> None:
    print(f"{'':36}{'time':>14}{'peak on the host':>20}{'on the device':>16}")
    for report, median in zip(reports, seconds, strict=True):
        device = f"{report.device_memory / MIB:,.0f} MiB" if report.device_memory else "-"
        print(f"{report.name:36}{median * 1e3:>11,.2f} ms{report.host_memory / MIB:>16,.0f} MiB{device:>16}")
    ours, theirs = (report.embedding.astype(np.float64) for report in reports)
    print(f"speed: {seconds[1] / seconds[0]:.2f} times transformers'")
    print(f"NMSE between the embeddings: {np.square(ours - theirs).sum() / np.square(theirs).sum():.2g}")
    print(*reports[0].notes, sep="\n")
