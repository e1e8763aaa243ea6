"""Launches recorded as CUDA graphs, and the time that a graph takes."""

import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from ggmlops.runtime.backend import Replay

from .cache import checked_cache
from .compiler import compile_together

_lock = threading.RLock()  # torch allows one capture at a time


def _record(launches: Sequence[Replay], device: torch.device, pool: Any = None) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with _lock, checked_cache(), torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            for launch in launches:
                launch()
        finally:
            graph.capture_end()
    return graph


def capture(launches: Sequence[Replay], device: torch.device, pool: Any = None) -> Replay:
    """Nothing runs, though Triton compiles what it has not seen."""
    graph = _record(launches, device, pool)

    def replay(_pointed_to: object = launches) -> None:
        graph.replay()

    return replay


@cache
def _pool_owner(device: torch.device) -> torch.cuda.CUDAGraph:
    """torch keeps 48 KB for each memory pool after its graph is gone, so plans share this graph's."""
    return _record([torch.empty(1, device=device).zero_], device)


def capture_waves(waves: Sequence[Sequence[Replay]], device: torch.device) -> Replay:
    """For launches that allocate nothing. Those of one wave become parallel branches."""
    with _lock, checked_cache():
        compile_together(launch for wave in waves for launch in wave)
        pool = _pool_owner(device).pool()
        try:
            return capture([partial(_side_by_side, wave) for wave in waves], device, pool)
        except BaseException:
            _pool_owner.cache_clear()  # torch may hold that the pool is still recording
            raise


def _side_by_side(launches: Sequence[Replay]) -> None:
    main = torch.cuda.current_stream()
    others = [torch.cuda.Stream() for _ in launches[1:]]
    for stream in others:
        stream.wait_stream(main)
    try:
        for stream, launch in zip([main, *others], launches, strict=True):
            with torch.cuda.stream(stream):
                launch()
    finally:  # a capture cannot end with a loose branch, and that error would hide the first one
        for stream in others:
            main.wait_stream(stream)


def time_on_gpu(replay: Replay, device: torch.device) -> float:
    with torch.cuda.device(device):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        replay()
        stop.record()
        stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000
