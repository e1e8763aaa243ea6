"""How many threads a CPU device uses. All use the same number, so that their times compare."""

import os

from .errors import DeviceError


def thread_count() -> int:
    chosen = os.environ.get("GGMLOPS_THREADS")
    if not chosen:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not chosen.isdecimal() or int(chosen) < 1:
        raise DeviceError(f"GGMLOPS_THREADS must be a positive integer, got {chosen!r}")
    return int(chosen)
