"""Whole graphs."""

from collections.abc import Iterable

from .tensor import Tensor


def in_order(results: Iterable[Tensor], given: Iterable[Tensor] = ()) -> list[Tensor]:
    """The nodes from `given` to the results, in the order of running: depth first, sources left to right."""
    done = dict.fromkeys(given)
    skipped = len(done)
    stack = [(result, False) for result in reversed(list(results))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((parent, False) for parent in reversed(node.parents))
    return list(done)[skipped:]
