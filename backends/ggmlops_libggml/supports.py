"""The gate is ggml's own `supports_op`, for the nodes that this ggml can express.

`check` holds ggml to that gate. A plan also avoids the nodes of `cpu_fault`, which it wrongly accepts.
"""

from ggmlops.core.tensor import Tensor
from ggmlops.runtime.backend import YES, Verdict

from .library import Library, endpoint
from .nodes import node_spec
from .reasons import accepted_variant
from .versions import other_layout


def verdict(library: Library, which: str, node: Tensor) -> Verdict:
    if obstacle := node.op.beyond_ggml(node) or _lack(library, node):
        return Verdict(False, f"{node.op.name} on ggml:{which}: {obstacle}")
    if endpoint(which):
        return Verdict(True, "ggml's RPC gate says yes to everything; the server may still fail on it")

    def accepts(each: Tensor) -> bool:
        return not each.op.beyond_ggml(each) and library.ask(
            "supports", which, node_spec(each, library.numbering)
        )

    if accepts(node):
        return YES
    variant = accepted_variant(node, accepts)
    found = f" (found by varying the node: accepted {variant})" if variant else ""
    return Verdict(
        False, f"{node.op.name} on ggml:{which}: ggml's supports_op says no, and gives no reason{found}"
    )


def cpu_fault(node: Tensor) -> str | None:
    """What ggml 1.0.0's CPU does with some nodes that models need, though its gate says yes."""
    name = node.op.name
    types = [source.type for source in node.parents]
    if name in ("ADD", "SUB", "MUL", "DIV") and _has_strided_rows(node.src[0]):
        return "ggml aborts unless the rows of a are contiguous"
    if name == "CONV_TRANSPOSE_2D" and any(map(_has_strided_rows, node.parents)):
        return "ggml aborts unless the rows of its sources are contiguous"
    if name in ("CONV_2D", "CONV_TRANSPOSE_2D") and types[0] == "bf16":
        return "ggml aborts on a kernel of bf16"
    if name == "GET_REL_POS" and types[0] == "f32":
        return "ggml aborts on a table of f32"
    if name == "FLASH_ATTN_EXT" and types[0] != "f32":
        return f"ggml would read queries of {types[0]} as f32"
    return None


def _has_strided_rows(tensor: Tensor) -> bool:
    return tensor.layout.strides[0] != 1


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
