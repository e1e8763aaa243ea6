"""Small launches that may run side by side, as one kernel: a CUDA graph without branches replays faster."""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import triton.language as tl

from ggmlops.backend import Replay

from .compiler import KernelLaunch, jit_source

_FEW_PROGRAMS = 1024


def merged(wave: Sequence[Replay]) -> list[Replay]:
    groups: dict[Hashable, list[KernelLaunch]] = {}
    others = []
    for launch in wave:
        if isinstance(launch, KernelLaunch) and _can_merge(launch):
            groups.setdefault(frozenset(_compiler_options(launch).items()), []).append(launch)
        else:
            others.append(launch)
    return [*others, *(_as_one(group) if len(group) > 1 else group[0] for group in groups.values())]


def _can_merge(launch: KernelLaunch) -> bool:
    """A routed product may return early, which Triton forbids within a branch."""
    return launch.grid[0] <= _FEW_PROGRAMS and not launch.options.get("IS_ROUTED")


def _compiler_options(launch: KernelLaunch) -> dict[str, Any]:
    return {name: value for name, value in launch.options.items() if name not in launch.kernel.arg_names}


def _as_one(launches: Sequence[KernelLaunch]) -> KernelLaunch:
    """The grid's second axis says whose program it is. So no kernel may ask for the grid's size."""
    counts = [launch.grid[0] for launch in launches]
    options = _compiler_options(launches[0])
    for which, launch in enumerate(launches):
        own = launch.options.items()
        options |= {f"{name}_{which}": value for name, value in own if name in launch.kernel.arg_names}
        options[f"KERNEL_{which}"] = launch.kernel
    kernel = _kernel(tuple(_signature(launch.kernel) for launch in launches))
    args = [arg for launch in launches for arg in launch.args]
    return KernelLaunch(kernel, (max(counts), len(launches)), [*args, *counts], options)


def _signature(kernel: Any) -> tuple[tuple[str, bool, bool], ...]:
    return tuple((each.name, each.is_constexpr, each.do_not_specialize) for each in kernel.params)


@cache
def _kernel(signatures: Sequence[Sequence[tuple[str, bool, bool]]]) -> Any:
    counts = [f"programs_{which}" for which in range(len(signatures))]
    values, constants, integers, lines = [], ["OVERLAPS"], [*counts], []
    for which, signature in enumerate(signatures):
        constants.append(f"KERNEL_{which}")
        given = []
        for name, is_constant, is_unspecialised in signature:
            given.append(name if name == "OVERLAPS" else f"{name}_{which}")
            if name != "OVERLAPS":
                (constants if is_constant else values).append(given[-1])
            if is_unspecialised:
                integers.append(given[-1])
        lines.append(f"    if (tl.program_id(1) == {which}) & (tl.program_id(0) < {counts[which]}):")
        lines.append(f"        KERNEL_{which}({', '.join(given)})")
    parameters = ", ".join([*values, *counts, *(f"{name}: tl.constexpr" for name in constants)])
    return jit_source("\n".join([f"def kernel({parameters}):", *lines, ""]), {"tl": tl}, integers)
