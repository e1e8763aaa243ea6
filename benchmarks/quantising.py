"""Our quantisers beside the function that llama-quantize calls, on as many threads: quantising.py LIBGGML."""

import ctypes
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import ggmlops as gg
from ggmlops.core.host import thread_count
from ggmlops.core.types import FOR_WEIGHTS, TYPES, Array

ROWS, COLUMNS, CHUNK = 4096, 4096, 64


def by_ggml(library: ctypes.CDLL, weights: Array, type: str) -> None:
    blocks = np.empty(weights.size // TYPES[type].block * TYPES[type].size, np.uint8)

    def chunk(first: int) -> None:
        sizes = map(ctypes.c_int64, (first * COLUMNS, CHUNK, COLUMNS))
        library.ggml_quantize_chunk(TYPES[type].number, weights.ctypes, blocks.ctypes, *sizes, None)

    with ThreadPoolExecutor(thread_count()) as threads:
        list(threads.map(chunk, range(0, ROWS, CHUNK)))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    library = ctypes.CDLL(str(next(Path(sys.argv[1]).glob("*ggml-base.*"))))
    weights = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32) / 50
    print(f"{thread_count()} threads; millions of weights a second, the best of three")
    for type in FOR_WEIGHTS:
        ours, theirs = partial(gg.tensor, weights, type), partial(by_ggml, library, weights, type)
        first = seconds(ours)
        times = np.min([(seconds(ours), seconds(theirs)) for _ in range(3)], 0)
        rates = weights.size / times / 1e6
        print(f"{type:7} {rates[0]:6.0f}, ggml {rates[1]:6.0f}; the first call takes {first:.1f} s")


if __name__ == "__main__":
    main()
