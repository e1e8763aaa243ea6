"""The call of one of ggml's builders that makes a node.

Ours have ggml's names and arguments. So each is tried on what the node knows, until one makes it again.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from .. import ops
from ..core.errors import GraphError
from ..core.tensor import Tensor
from ..ops.leaves import new_tensor
from ..ops.rope import SECTIONS

# A keyword-only argument: ggml's setter, with {op} for the op's name, and its arguments after the value.
SETTERS: dict[str, tuple[Any, ...]] = {
    "sinks": ("ggml_{op}_add_sinks",),
    "prec_acc": ("ggml_prec_set_acc",),
    "prec_src": ("ggml_prec_set_src", 1),
    "offset": ("ggml_rope_set_offset",),
    "truncate": ("ggml_rope_set_truncate",),
    "hint": ("ggml_mul_mat_set_hint",),
    "n_kv_max": ("ggml_flash_attn_ext_set_n_kv_max",),
}


class BuilderCall(NamedTuple):
    """A tensor among the arguments that is no source only lends its shape."""

    name: str
    arguments: dict[str, Any]
    settings: dict[str, Any]  # the keyword-only arguments that are not at their defaults


@cache
def _parameters(builder: Callable[..., Tensor]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(builder).parameters


@cache
def _builders(op: str) -> list[Callable[..., Tensor]]:
    """Those named after the op first, and of them the simplest."""
    # ggml's view_tensor makes a leaf, so the graph would lose what computes it.
    every = [each for name, each in vars(ops).items() if inspect.isfunction(each) and name != "view_tensor"]
    return sorted(
        every, key=lambda x: (not f"{x.__name__}_".upper().startswith(f"{op}_"), len(_parameters(x)))
    )


def _known(node: Tensor) -> dict[str, Any]:
    """By the names that builders give them."""
    ne, params = node.ne, node.params
    known: dict[str, Any] = {f"ne{axis}": n for axis, n in enumerate(ne)} | {
        f"nb{k}": n for k, n in enumerate(node.nb)
    }
    known |= {
        "type": params.get("triangle", node.type),
        "dst_type": node.type,
        "ne": list(ne),
        "inplace": node.in_place,
    }
    known |= {
        "k": ne[0],
        "w0": ne[1],
        "h0": ne[2],
        "kh": ne[1],
        "qh": ne[2],
        "truncate": not params.get("no_trunc"),
    }
    return known | {"sections": [params.get(name, 0) for name in SECTIONS], **params}


def _is_same(made: Tensor, node: Tensor) -> bool:
    def traits(x: Tensor) -> tuple[object, ...]:
        return x.op, x.op_params, x.view_src, x._sources

    return traits(made) == traits(node) and made.layout.same_places(node.layout)


def builder_call(node: Tensor) -> BuilderCall:
    known = _known(node)
    given = dict(zip((name.rstrip("?") for name in node.op.sources), node._sources, strict=False))
    for builder in _builders(node.op.name):
        parameters = _parameters(builder)
        unnamed = iter(each for name, each in given.items() if name not in parameters)
        arguments = {}
        for key, each in parameters.items():
            if "Tensor" not in str(each.annotation):
                arguments[key] = known.get(key, each.default)
            elif "Sequence" in str(each.annotation):
                arguments[key] = new_tensor(node.type, node.ne)
            else:
                arguments[key] = given[key] if key in given else next(unnamed, None)
        with suppress(GraphError):
            if inspect.Parameter.empty not in arguments.values() and _is_same(builder(**arguments), node):
                keywords = {key for key, each in parameters.items() if each.kind == each.KEYWORD_ONLY}
                return BuilderCall(
                    builder.__name__,
                    {key: value for key, value in arguments.items() if key not in keywords},
                    {
                        key: arguments[key]
                        for key in sorted(keywords)
                        if arguments[key] != parameters[key].default
                    },
                )
    raise GraphError(f"ggml 1.0.0 cannot run {node!r}: none of its builders makes that node")
