"""Finding backends and their devices by name."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import entry_points

from ..core.errors import DeviceError, GraphError, spelt, unknown
from ..core.tensor import Tensor
from .backend import Backend, Device, DeviceInfo, Target, Verdict

DEFAULT_DEVICE = "cpu-numba"  # accepts every valid node, so every plan ends with it
LAST_RESORT = "numpy"  # except for a user's op that has no kernel

DeviceChoice = str | DeviceInfo | Sequence[str | DeviceInfo]

_added: dict[str, Backend] = {}


def register_backend(backend: Backend) -> None:
    """Add a backend for this process alone. An installed one uses the entry point `ggmlops.backends`."""
    _added[backend.name] = backend


@cache
def _installed() -> tuple[dict[str, Backend], dict[str, str]]:
    """The backends that load, and why the others do not."""
    loaded, broken = {}, {}
    for entry in sorted(entry_points(group="ggmlops.backends"), key=lambda entry: entry.name):
        try:
            backend = entry.load()
            if not isinstance(backend, Backend):
                raise TypeError(f"{entry.value} is not a ggmlops Backend")
            loaded[backend.name] = backend
        except (Exception, SystemExit) as error:  # anyone's plug-in, which must not break the rest
            broken[entry.name] = f"{entry.name} failed to load ({error!r}); reinstall or remove its package"
    return loaded, broken


def backends() -> dict[str, Backend]:
    return _installed()[0] | _added


def target(device: str | DeviceInfo) -> Target:
    """Resolve `BACKEND[:WHICH]`, in any case, without touching a driver. Only "auto" needs one."""
    if str(device).lower() == "auto":
        gpus = [info for info in devices() if info.kind == "gpu"]
        device = max(gpus, key=lambda info: backends()[info.backend].priority) if gpus else DEFAULT_DEVICE
    name, _, which = str(device).partition(":")
    known = {alias: backend for backend in backends().values() for alias in (backend.name, *backend.aliases)}
    if found := spelt(name, known):
        return Target(known[found], which or None)
    raise DeviceError(_installed()[1].get(name.lower()) or unknown("device", name, [*known, "auto"]))


def targets(choice: DeviceChoice) -> list[Target]:
    """The devices to try, by priority, with the CPU last."""
    names: Sequence[object] = list(choice) if isinstance(choice, list | tuple) else [choice]
    chosen = [target(str(name)) for name in names]
    cpu = target(DEFAULT_DEVICE)
    # Nothing that has a kernel gets past the CPU, so whatever follows it would never be used.
    before = chosen[: chosen.index(cpu)] if cpu in chosen else chosen
    after = [target(LAST_RESORT)] if LAST_RESORT in backends() else []
    return list(dict.fromkeys([*before, cpu, *after]))


def open_device(device: str | DeviceInfo | Target) -> Device:
    found = device if isinstance(device, Target) else target(device)
    return found.backend.open(found.which)


def supports_op(device: str | DeviceInfo, tensor: Tensor) -> Verdict:
    """Whether the device's gate accepts this very node, and if not, why. It needs no driver."""
    if not isinstance(tensor, Tensor):
        raise GraphError(f"supports_op: tensor must be a Tensor, got a {type(tensor).__name__}")
    return target(device).supports_op(tensor)


class Devices(list[DeviceInfo]):
    """The usable devices. `unavailable` has the cause and the cure for each backend that lacks one."""

    unavailable: dict[str, str]


def devices() -> Devices:
    """What can run on this machine."""
    found = Devices()
    found.unavailable = dict(_installed()[1])
    for backend in backends().values():
        try:
            for info in backend.discover():
                found.append(info)  # one at a time: discovery may fail after giving some
        except DeviceError as error:
            found.unavailable[backend.name] = str(error)
        except Exception as error:  # a driver can fail in any way
            found.unavailable[backend.name] = f"{backend.name} failed to list its devices: {error!r}"
    return found


@cache
def load_installed_ops() -> list[str]:
    """Import the modules of the entry point group `ggmlops.ops`. Gives why some could not be loaded."""
    problems = []
    for entry in sorted(entry_points(group="ggmlops.ops"), key=lambda entry: entry.name):
        try:
            entry.load()
        except Exception as error:  # anyone's plug-in, which must not break the rest
            problems.append(f"the ops of {entry.name} failed to load ({error!r}); reinstall or remove them")
    return problems
