"""Where a plan's time goes, launch by launch."""

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..codegen.fusion import formulas
from ..codegen.map import Map
from ..core.errors import size_text
from ..core.files import write_text
from ..core.tensor import Tensor
from ..core.types import TYPES
from ..runtime.backend import Copy, Device, Region
from .executable import Executable
from .report import aligned_text
from .steps import Move, Step

_GPU_REPEATS = 10  # timing a launch on a GPU costs more than a small one takes
_COPY_BYTES = 2**27  # beyond the caches
_COLUMNS = "launch", "result", "device", "count", "us each", "of time", "bytes", "of copy", "GFLOP/s", "nodes"


class LaunchTime(NamedTuple):
    name: str  # its ops, or "copy"
    result: str
    device: str
    seconds: float
    nbytes: int  # read plus written
    flops: int  # of a product or of attention; otherwise 0
    share: float  # of the bandwidth of a large copy on that device; a cache can put it over 1
    nodes: tuple[str, ...] = ()  # the names of those of its nodes that have one


@dataclass(frozen=True)
class Profile:
    """The launches in their order. As text, those that are alike are summed, and the costliest come first."""

    launches: Sequence[LaunchTime]

    @property
    def seconds(self) -> float:
        return sum(launch.seconds for launch in self.launches)

    def trace(self) -> dict[str, Any]:
        """In the Trace Event format, for Perfetto and chrome://tracing, with a track for each device."""
        tracks = list(dict.fromkeys(launch.device for launch in self.launches))
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": number, "args": {"name": name}}
            for number, name in enumerate(tracks)
        ]
        start = 0.0
        for launch in self.launches:
            place = {"pid": 0, "tid": tracks.index(launch.device), "ts": start, "dur": launch.seconds * 1e6}
            events.append({"ph": "X", "name": launch.name, **place, "args": launch._asdict()})
            start += launch.seconds * 1e6
        return {"traceEvents": events}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        write_text(Path(path), json.dumps(self.trace()))

    def __str__(self) -> str:
        alike = defaultdict(list)
        for launch in self.launches:
            alike[launch.name, launch.result, launch.device, launch.nbytes].append(launch)
        rows: list[tuple[str, ...]] = [_COLUMNS]
        for (*names, nbytes), group in sorted(alike.items(), key=lambda item: -Profile(item[1]).seconds):
            total = Profile(group).seconds
            share = statistics.harmonic_mean([each.share for each in group])
            times = str(len(group)), f"{total / len(group) * 1e6:,.1f}", f"{total / self.seconds:.1%}"
            rate = f"{group[0].flops * len(group) / total / 1e9:,.0f}" if group[0].flops else ""
            rows.append((*names, *times, size_text(nbytes), f"{share:.0%}", rate, _names(group)))
        return f"{aligned_text(rows)}\n{len(self.launches)} launches in {self.seconds * 1e3:,.3f} ms"


def _names(launches: Sequence[LaunchTime]) -> str:
    names = list(dict.fromkeys(name for launch in launches for name in launch.nodes))
    return ", ".join(names) if len(names) <= 3 else f"{names[0]}, {names[1]} and {len(names) - 2} more"


def plain_copy(device: Device, nbytes: int) -> Copy:
    """A copy between two new buffers: the measure of a device's bandwidth."""
    dst, src = device.allocate(nbytes), device.allocate(nbytes)
    device.write(src, 0, np.random.default_rng(0).integers(0, 256, nbytes, np.uint8))
    return Copy(Region(dst), Region(src), nbytes)


def _bandwidth(device: Device) -> float:
    replay = device.bind([plain_copy(device, _COPY_BYTES)] * 4)
    return 8 * _COPY_BYTES / min(device.time(replay) for _ in range(3))


def _changes_state(step: Step) -> bool:
    """Whether running it twice could differ from running it once."""
    if isinstance(step, Move):
        return False
    if (made := formulas(step.task) if step.task else None) is None:
        return any(node.in_place for node in step.nodes)
    read = [step.places.get(load.detail.operand.slot) for load in made.loads]
    return any(place and place.block in step.written for place in read)


def traffic(node: Tensor) -> int:
    """Bytes read plus bytes written, if each element that the op needs is touched once."""
    is_operand = node.op.writes == 0 and not node.op.fills  # a first source is read before it is written
    unread = None if is_operand else node.op.writes or (0 if node.op.fills else None)
    reads = [(source, index) for index, source in enumerate(node.src) if source and index != unread]
    writes = [(node, node.op.writes), *((each, None) for each in node.updated)]
    shares: dict[int | None, float] = {index: min(share, 1) for index, share in node.op.touches(node).items()}
    return sum(
        round(min(each.layout.packed_bytes, each.layout.nbytes) * shares.get(index, 1))
        for each, index in (*reads, *writes)
    )


def _traffic(step: Step) -> int:
    if isinstance(step, Move):
        return 2 * step.dst.nbytes
    if step.task is None:
        return traffic(step.nodes[0])
    # Without a loop, a store is of one element: a look-up reads only a little of its table.
    task = step.task
    most = task.elements * len(task.stores) if isinstance(task, Map) and not task.has_loops else np.inf
    return sum(int(min(operand.size, most)) * TYPES[operand.type].size for operand in set(task.operands))


def profile(executable: Executable, steps: Sequence[Step], runs: int) -> Profile:
    """Run the plan `runs` times, waiting for each launch, and keep the medians."""
    devices = [executable.device(step.written[0]) for step in steps]
    repeats = [
        _GPU_REPEATS if device.info.kind == "gpu" and not _changes_state(step) else 1
        for step, device in zip(steps, devices, strict=True)
    ]
    times = np.median(executable.time_each(repeats, runs), axis=0)
    limits = {device: _bandwidth(device) for device in set(devices)}
    launches = []
    for step, device, seconds in zip(steps, devices, map(float, times), strict=True):
        if isinstance(step, Move):
            name = "copy"
            result = size_text(step.dst.nbytes)
            flops = 0
        else:
            name = "+".join(node.op.name for node in step.nodes)
            result = str(step.nodes[-1].layout)
            flops = getattr(step.task, "flops", 0)
        nbytes = _traffic(step)
        share = nbytes / seconds / limits[device]
        named = () if isinstance(step, Move) else tuple(node.name for node in step.nodes if node.name)
        launches.append(LaunchTime(name, result, device.name, seconds, nbytes, flops, share, named))
    return Profile(launches)
