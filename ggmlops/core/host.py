"""What differs between operating systems."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from .errors import DeviceError

YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"  # the C function


def memory_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def user_cache() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("ggmlops", appauthor=False)


def thread_count() -> int:
    """Every CPU device uses the same number, so that their times compare."""
    chosen = os.environ.get("GGMLOPS_THREADS")
    if not chosen:
        return usable_cores()
    if not chosen.isdecimal() or int(chosen) < 1:
        raise DeviceError(f"GGMLOPS_THREADS must be a positive integer, got {chosen!r}")
    return int(chosen)


def usable_cores() -> int:
    """Those that the process may run on, and no more than its container has the time for."""
    if sys.platform == "linux":
        return min(len(os.sched_getaffinity(0)), cores_by_quota(Path("/")) or sys.maxsize)
    if sys.platform == "win32":
        import psutil

        return len(psutil.Process().cpu_affinity())
    return os.cpu_count() or 1


@cache
def cores_by_quota(root: Path) -> int | None:
    """The tightest CPU quota on the process's control group or one above it, rounded up."""
    shares = []
    for group in _control_groups(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with suppress(OSError, ValueError):  # no such file, or the quota "max"
                quota, period = " ".join((group / name).read_text("ascii") for name in names).split()
                shares.append(int(quota) / int(period))
    return min((math.ceil(share) for share in shares if share > 0), default=None)


def _control_groups(root: Path) -> Iterator[Path]:
    """A container may see the host's path for its group, and find that group at the top of the mount."""
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is a fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def arm_features() -> list[str]:
    """By LLVM's names, and none on another processor. LLVM's own list lacks the last two, and macOS."""
    if platform.machine().lower() not in ("arm64", "aarch64"):
        return []
    if sys.platform == "darwin":
        found = [_sysctl(f"hw.optional.arm.FEAT_{name}") for name in ("DotProd", "I8MM")]
    elif sys.platform == "linux":
        vector = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        found = [vector(16) & 1 << 20, vector(26) & 1 << 13]  # HWCAP_ASIMDDP and HWCAP2_I8MM
    else:
        return []  # Python for x86 reports Arm too, when Windows emulates it
    return ["neon", "fp-armv8", *(name for name, has in zip(("dotprod", "i8mm"), found, strict=True) if has)]


def _sysctl(name: str) -> int:
    """0 for a name that this macOS does not know."""
    value, size = ctypes.c_int(), ctypes.c_size_t(4)
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value
