"""What PyTorch itself computes for the nodes of an imported graph."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from ...core.graph import Graph
from ...core.tensor import Tensor
from ...core.types import Array
from .values import Computed, Constant, memory_order


class ImportedGraph(Graph):
    """`results` has the calls that give all of a node's elements, each with the node and its layout."""

    def __init__(
        self,
        graph: Graph,
        program: ExportedProgram,
        arguments: Sequence[Any],
        results: Mapping[fx.Node, tuple[Tensor, Computed]],
    ) -> None:
        super().__init__(graph.outputs, graph.effects)
        self._program = program
        self._arguments = arguments
        outermost = [(call, found) for call, found in results.items() if call.graph is program.graph]
        firsts = {node: (call, memory_order(value)) for call, (node, value) in reversed(outermost)}
        self._calls = {call: (node, order) for node, (call, order) in firsts.items() if node.computes}
        self.compared = {node for node, _ in self._calls.values()}
        narrow = (torch.float16, torch.bfloat16)
        self.rounded = {node for call, (node, _) in self._calls.items() if call.meta["val"].dtype in narrow}
        self.booleans = {x.base for x in arguments if isinstance(x, Computed) and x.kind == "bool"}

    def in_torch(self, inputs: Mapping[Tensor, Array]) -> Iterator[tuple[Tensor, Array]]:
        """Each of `compared` with its elements. They come one by one, since together they may not fit."""
        given = []
        for argument, node in zip(self._arguments, self._program.graph.nodes, strict=False):
            if isinstance(argument, Computed):
                array = torch.from_numpy(inputs[argument.base].copy())
                argument = array.reshape(argument.shape).to(node.meta["val"].dtype)
            given.append(argument.data if isinstance(argument, Constant) else argument)
        program = self._program.graph_module
        interpreter = fx.Interpreter(program)
        interpreter.env = dict(zip(program.graph.nodes, given, strict=False))
        for call in list(program.graph.nodes)[len(given) :]:
            with torch.no_grad():
                result = interpreter.env[call] = interpreter.run_node(call)
            for used in interpreter.user_to_last_uses.get(call, ()):
                del interpreter.env[used]
            if call in self._calls:
                node, order = self._calls[call]
                yield (
                    node,
                    result.permute(order).to("cpu", torch.float32, copy=True).reshape(node.ne[::-1]).numpy(),
                )
