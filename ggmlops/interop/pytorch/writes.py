"""In-place operators whose writes other tensors would see. The rules take every operator as functional."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from .elementwise import DROPOUTS
from .operators import functional

_DROPOUTS = {getattr(torch.ops.aten, name).default for name in DROPOUTS.split()}


def without_shared_writes(program: ExportedProgram, is_fresh: bool) -> ExportedProgram:
    """That is slow, so it is done only where needed. A saved program no longer shows what shares memory."""
    if not any(_has_shared_write(part.graph, is_fresh) for part in _parts(program)):
        return program
    if not is_fresh and any(_is_idle_dropout(node) for part in _parts(program) for node in part.graph.nodes):
        program = deepcopy(program)  # it is the user's
    for part in _parts(program):
        for node in filter(_is_idle_dropout, part.graph.nodes):
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
        part.recompile()
    functionalised: ExportedProgram = program.run_decompositions({})
    return functionalised


def _parts(program: ExportedProgram) -> Iterator[fx.GraphModule]:
    return (each for each in program.graph_module.modules() if isinstance(each, fx.GraphModule))


def _is_idle_dropout(node: fx.Node) -> bool:
    """It returns its very source, though it is traced as a copy."""
    return node.target in _DROPOUTS and not all(node.args[1:])


def _has_shared_write(graph: fx.Graph, knows_aliases: bool) -> bool:
    """Whether a write could be seen other than through the operator's own result."""
    originals: dict[int, int] = {}

    def storages_of(node: Any) -> list[int]:
        traced = tree_leaves(node.meta.get("val")) if isinstance(node, fx.Node) else ()
        found = (x.untyped_storage()._cdata for x in traced if torch.is_tensor(x))
        return [originals.get(each, each) for each in found]

    places = {node: k for k, node in enumerate(graph.nodes)}
    last_reads: dict[int, float] = {}
    for node, place in places.items():
        if _is_idle_dropout(node):
            originals.update(zip(storages_of(node), storages_of(node.args[0]), strict=False))
        storages = storages_of(node)
        if isinstance(op := node.target, torch._ops.OpOverload) and op is not functional(op):
            is_only_a_mark = op is torch.ops.aten.detach_.default
            storages += storages_of(next(iter(node.args), None))
            is_read_later = any(last_reads.get(x, 0) > place for x in storages)
            if not is_only_a_mark and (is_read_later or not functional(op) or not knows_aliases):
                return True
        readers = [places[each] for each in node.users]
        last = float("inf") if node.op == "placeholder" else max(readers, default=0)
        last_reads |= {each: max(last, last_reads.get(each, 0)) for each in storages}
    return False
