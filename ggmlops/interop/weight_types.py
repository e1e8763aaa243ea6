"""Which tensors of a graph take a narrower type, and which type each row's length allows."""

from collections import defaultdict

from ..core.descriptors import require
from ..core.errors import GraphError
from ..core.graph import Graph, with_leaves
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED, TYPES, require_encoded, type_info
from ..ops.leaves import tensor

_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
_CONVOLUTIONS = ("CONV_2D", "CONV_3D", "CONV_TRANSPOSE_1D", "CONV_TRANSPOSE_2D")
# For rows that are no multiple of a long block: a type in blocks of 32 that is at least as precise.
_WIDER = {"q4_K": "q5_0", "q5_K": "q5_1", "q6_K": "q8_0", "iq4_xs": "iq4_nl"}


def weight_type(name: object) -> str:
    type = type_info(name).name
    require(type in FLOATS + QUANTISED, f"weights cannot be {type}; name a float or a quantised type")
    require_encoded(type)
    return type


def wanted_types(graph: Graph, type: str) -> dict[Tensor, str]:
    """For each named tensor with data that only products read, as their weights, and perhaps GET_ROWS."""
    readers = defaultdict(set)
    for node in graph.nodes:
        for slot, source in enumerate(node.src):
            if source and source.store and source.name and source.type in FLOATS + QUANTISED:
                readers[source].add(node.op.name if slot == 0 else "")
    types = {}
    for weights, ops in readers.items():
        if weights in graph.outputs or weights in graph.effects or ops == {"GET_ROWS"}:
            continue
        if ops <= {*_PRODUCTS, "GET_ROWS"}:
            choices = type, _WIDER.get(type, "q4_0"), "f16"
            types[weights] = next(each for each in choices if weights.ne[0] % TYPES[each].block == 0)
        elif ops <= set(_CONVOLUTIONS):
            types[weights] = type if type in FLOATS else "f16"  # ggml has no quantised kernels
    return types


def converted(weights: Tensor, type: str) -> Tensor:
    """A tensor with data of its own."""
    assert weights.store
    values = weights.layout.values(weights.store.read()).reshape(weights.shape)
    try:
        if type == "f16" and values.size and (largest := max(-values.min(), values.max())) > 65504:
            require(largest == float("inf"), f"f16 cannot hold the value {largest:g}")
        return tensor(values, type, weights.name)
    except GraphError as error:
        raise GraphError(f"{weights.name}: {str(error).removeprefix('tensor: ')}") from None


def with_weights_as(graph: Graph, types: dict[Tensor, str]) -> Graph:
    return with_leaves(graph, {x: converted(x, type) for x, type in types.items() if x.type != type})[0]
