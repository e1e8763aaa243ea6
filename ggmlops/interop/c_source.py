"""A graph as a C program for real ggml. All that is alike in every program is in program.c."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from ..core.graph import Graph
from ..core.tensor import Tensor
from .builder_calls import SETTERS, builder_call

_ENUMS = {
    "op": "GGML_OP_POOL_",
    "order": "GGML_SORT_ORDER_",
    "triangle": "GGML_TRI_TYPE_",
    "prec_acc": "GGML_PREC_",
    "prec_src": "GGML_PREC_",
    "hint": "GGML_HINT_SRC0_IS_",
}
_LONGEST_NAME = 63  # bytes


def c_string(text: str) -> str:
    """Octal for all but plain letters and signs, so that no quote, trigraph or comment can form."""
    data = text.encode(errors="replace")
    return '"' + re.sub(rb"[^\w .:#+-]", lambda found: b"\\%03o" % found[0][0], data).decode() + '"'


def _number(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return str(value)
    return f"{np.float32(value)!s}f" if math.isfinite(value) else f"{'-' * (value < 0)}INFINITY"


def _type_and_sizes(node: Tensor) -> str:
    return ", ".join([f"GGML_TYPE_{node.type.upper()}", *map(str, node.ne)])


class _Writer:
    """A node that computes is a statement. A leaf or a view with one reader stands in that reader's."""

    def __init__(self, graph: Graph, weights: Mapping[Tensor, str]) -> None:
        self.lines: list[str] = []
        self.inputs = [node for node in graph.nodes if node.is_input]
        self._weights = weights
        self._words: dict[Tensor, str] = {}
        self._variables = Counter[str]()
        self._readers = Counter(source for node in graph.nodes for source in node.parents)
        self._readers.update(2 * [*graph.effects, *graph.outputs])
        for node in graph.nodes:
            self._add(node)
        self.lines.append("")
        self.lines += [
            f"ggml_build_forward_expand(m->graph, {self._words[x]});" for x in graph.effects if x.parents
        ]
        self.lines += [f"output(m, {k}, {self._words[node]});" for k, node in enumerate(graph.outputs)]

    def _add(self, node: Tensor) -> None:
        settings: Mapping[str, Any] = {}
        if node.is_input:
            text = f"input(m, {self.inputs.index(node)}, {self._name(node)}, {_type_and_sizes(node)})"
        elif node.store:
            text = f"weight(m, {c_string(self._weights[node])}, {_type_and_sizes(node)})"
        else:
            name, arguments, settings = builder_call(node)
            words = [self._argument(node, key, value) for key, value in arguments.items()]
            text = f"ggml_{name}({', '.join(['ctx', *words])})"
        if not (node.computes or node.is_input) and self._readers[node] == 1:
            self._words[node] = text
            return
        variable = self._words[node] = self._variable(node)
        self.lines.append(f"tensor {variable} = {text};")
        for key, value in settings.items():
            if key in SETTERS:
                setter, *further = SETTERS[key]
                words = [variable, self._argument(node, key, value), *map(str, further)]
                self.lines.append(f"{setter.format(op=node.op.name.lower())}({', '.join(words)});")
        if node.computes and node.name:
            self.lines.append(f"ggml_set_name({variable}, {self._name(node)});")

    @staticmethod
    def _name(node: Tensor) -> str:
        return c_string((node.name or "").encode(errors="replace")[-_LONGEST_NAME:].decode(errors="ignore"))

    def _variable(self, node: Tensor) -> str:
        """The last word of its name, with a number: no keyword or macro ends so."""
        words = re.findall(r"[a-z][a-z_]*[a-z]|[a-z]", (node.name or "").lower()) or [node.op.name.lower()]
        stem = words[-1][-24:].removeprefix("ggml").lstrip("_") or "x"
        self._variables[stem] += 1
        return f"{stem}_{self._variables[stem]}"

    def _argument(self, node: Tensor, key: str, value: Any) -> str:
        if isinstance(value, Tensor):
            return self._words.get(value) or f"ggml_new_tensor_4d(ctx, {_type_and_sizes(value)})"
        if isinstance(value, list):
            return f"({'int64_t' if key == 'ne' else 'int'}[]){{{', '.join(map(str, value))}}}"
        if not isinstance(value, str):
            return "NULL" if value is None else _number(value)
        if node.op.name == "UPSCALE":  # its mode carries its flags
            flags = [
                f"GGML_SCALE_FLAG_{name.upper()}" for name, is_set in node.params.items() if is_set is True
            ]
            return " | ".join([f"GGML_SCALE_MODE_{value.upper()}", *flags])
        prefix = (
            "GGML_ROPE_TYPE_" if key == "mode" else _ENUMS.get("triangle" if node.op.name == "TRI" else key)
        )
        return f"{prefix or 'GGML_TYPE_'}{value.upper()}"


def c_source(graph: Graph, weights: Mapping[Tensor, str]) -> str:
    """For a graph from `for_ggml`, whose tensors with data have these names in its file."""
    writer = _Writer(graph, weights)

    def listed(nodes: list[Tensor]) -> str:
        return (
            "\n".join(f"//   {k}: {c_string(x.name or '')}, {x.layout}" for k, x in enumerate(nodes))
            or "//   none"
        )

    return Template(files(__package__).joinpath("program.c").read_text("utf-8")).substitute(
        inputs=listed(writer.inputs),
        outputs=listed(graph.outputs),
        input_count=len(writer.inputs),
        output_count=len(graph.outputs),
        node_count=2 * len(graph.nodes) + 16,
        graph="\n".join(f"    {line}".rstrip() for line in writer.lines),
    )
