"""The gate is ggml's own `supports_op`, for the nodes that this ggml can express."""

from ggmlops.backend import YES, Verdict
from ggmlops.graph import Tensor

from .library import Library, endpoint
from .nodes import node_spec
from .versions import other_layout


def verdict(library: Library, which: str, node: Tensor) -> Verdict:
    if obstacle := node.op.beyond_ggml(node) or _lack(library, node):
        return Verdict(False, f"{node.op.name} on ggml:{which}: {obstacle}")
    if endpoint(which):
        return Verdict(True, "ggml's RPC gate says yes to everything; the server may still fail on it")
    if library.ask("supports", which, node_spec(node, library.numbering)):
        return YES
    return Verdict(False, f"{node.op.name} on ggml:{which}: ggml's supports_op says no, and gives no reason")


def _lack(library: Library, node: Tensor) -> str | None:
    this = f"ggml {library.numbering.version}"
    if not library.numbering.has(node.op):
        return f"{this} has no such op"
    for tensor in (node, *node.parents):
        if not library.has_type(tensor.type):
            return f"{this} has no type {tensor.type}"
    if sign := other_layout(library, node):
        return f"{this} lays this op out differently: {sign}"
    return None
