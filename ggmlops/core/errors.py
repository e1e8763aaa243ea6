"""Everything that ggmlops raises or warns of."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class GraphError(ValueError):
    """An invalid node, array or name, raised where it is built or passed."""

    def __str__(self) -> str:
        return " ".join(map(str, self.args))  # the cause, and for a node its sources


class GgufError(ValueError):
    """A file that is missing, damaged, or not GGUF."""


class UnsupportedOpError(RuntimeError):
    """A device refuses a node, and falling back is not allowed."""


class DeviceError(RuntimeError):
    """A device is missing, out of memory or has failed."""


class UnreachableError(DeviceError):
    """A device on another machine does not answer."""


class FallbackWarning(UserWarning):
    """Some nodes of a plan run on another device than the one asked for."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is none of `known`, with the nearest one."""
    by_lower = {each.lower(): each for each in known}
    if nearest := get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.5):
        return f"unknown {kind} {name!r}; did you mean {by_lower[nearest[0]]!r}?"
    return f"unknown {kind} {name!r}; known: {', '.join(by_lower.values()) or 'none'}"


def spelt(name: object, known: Collection[str]) -> str | None:
    """The one of `known` that `name` is, in any case."""
    if not isinstance(name, str):
        return None
    return name if name in known else next((each for each in known if each.lower() == name.lower()), None)


def one_of(kind: str, name: object, known: Collection[str]) -> str:
    """`spelt`, or a GraphError with the nearest name."""
    if (found := spelt(name, known)) is None:
        raise GraphError(unknown(kind, name, known))
    return found


def size_text(nbytes: int) -> str:
    """A byte count for people to read."""
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} B"
