"""From a module to an exported program, and through its calls to a graph."""

import hashlib
import re
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from ... import ops
from ...core.descriptors import require
from ...core.errors import GraphError
from ...core.graph import Graph, with_leaves
from ...core.tensor import Tensor
from ...ops.leaves import new_tensor, set_name
from ..weight_types import converted, wanted_types
from .intermediates import ImportedGraph
from .narrowing import with_activations_in
from .operators import call, map_leaves, values_in
from .values import Computed, Constant, Value, kind_of
from .writes import without_shared_writes

_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_MOST_REPORTED = 40
# For each module, the tensors that graphs still have from it.
_shared: weakref.WeakKeyDictionary[Any, weakref.WeakValueDictionary[object, Tensor]] = (
    weakref.WeakKeyDictionary()
)


def imported(
    module: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, type: str | None
) -> Graph:
    if isinstance(module, ExportedProgram):
        program = module
        args, kwargs = (args or (), kwargs) if args or kwargs else module.example_inputs or (None, None)
    else:
        program = _exported(module, args, kwargs)
    traced = tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    is_dense = all(each.layout == torch.strided for each in traced if torch.is_tensor(each))
    require(is_dense, "from_torch: ggml has no sparse tensors")
    with _quietly():
        program = without_shared_writes(program, is_fresh=program is not module)
    walk = _Walk()
    given = list(_arguments(program, args, kwargs))
    with torch.no_grad():
        results = walk.through(program.graph_module, given)
    specs = program.graph_signature.output_specs
    for spec in specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            walk.refusals[f"the module changes {spec.target}; if it is training, call its eval()"].append("")
    walk.raise_refusals()
    ends = [each for spec, each in zip(specs, results, strict=True) if spec.kind == OutputKind.USER_OUTPUT]
    inputs = [each.base for each in given if isinstance(each, Computed)]
    borrowing = Graph([_output(each) for each in values_in(ends)])
    require(borrowing.outputs, "from_torch: the module returns no tensor")
    # As effects, the inputs keep their order, and a plan takes the unused ones too.
    graph, copies = with_leaves(Graph(borrowing.outputs, inputs), _own_leaves(module, borrowing, type))
    if type in ("f16", "bf16"):
        graph, narrowed = with_activations_in(graph, type)
        copies = {node: narrowed[copy] for node, copy in copies.items() if copy in narrowed}
    results_by_call = {node: (copies[x.base], x) for node, x in walk.results.items() if x.base in copies}
    return ImportedGraph(graph, program, given, results_by_call)


def loaded(path: Path) -> Graph:
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:  # a damaged archive can fail in any way
        raise GraphError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or _first_line(error)}"
        ) from None
    return imported(program, None, None, None)


def _quietly() -> AbstractContextManager[object]:
    """PyTorch warns about its own code."""
    return warnings.catch_warnings(action="ignore", category=FutureWarning)


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _exported(module: Any, args: Any, kwargs: Any) -> ExportedProgram:
    got = type(module).__name__
    require(
        isinstance(module, torch.nn.Module),
        f"from_torch: needs an nn.Module or an ExportedProgram, got a {got}",
    )
    require(
        isinstance(args, tuple | list) or (args is None and kwargs),
        "from_torch: args must be a tuple, such as (x,)",
    )
    try:
        with torch.no_grad(), _quietly():
            # One example that is given twice would become one input.
            examples = tree_map_only(torch.Tensor, torch.clone, (tuple(args or ()), dict(kwargs or {})))
            return torch.export.export(module, *examples)
    except Exception as error:  # the user's own code runs
        raise GraphError(f"from_torch: torch.export cannot trace {got}: {_first_line(error)}") from error


def _arguments(program: ExportedProgram, args: Any, kwargs: Any) -> Iterator[Any]:
    placeholders = [node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"]
    by_name = dict(kwargs or {})
    names = program.call_spec.in_spec.child(1).context
    examples = iter(tree_leaves((tuple(args or ()), {name: by_name.get(name) for name in names})))
    state = {**program.state_dict, **program.constants}
    spellings = _spellings(program)
    ranges = "".join(f", {key} from {x.lower} to {x.upper}" for key, x in program.range_constraints.items())
    symbols: dict[Any, int] = {}

    def allows(exported: Any, size: int) -> bool:
        if isinstance(exported, int):
            return size == exported
        limits = program.range_constraints.get(symbol := exported.node.expr)
        is_within = not limits or (size <= limits.upper and limits.lower <= max(size, 2))  # as PyTorch has it
        return is_within and symbols.setdefault(symbol, size) == size

    for spec, traced in zip(program.graph_signature.input_specs, placeholders, strict=True):
        if spec.kind != InputKind.USER_INPUT:
            data: Any = state.get(spec.target or "")
            require(torch.is_tensor(data) and not data.is_meta, f"from_torch: {spec.target} has no data")
            yield Constant(data.detach().cpu(), spec.target if spec.kind == InputKind.PARAMETER else None)
            continue
        example = next(examples, None)
        if not torch.is_tensor(traced):
            yield traced if example is None else example
            continue
        shape = tuple(example.shape if torch.is_tensor(example) else traced.shape)
        name = spellings.get(spec.arg.name, spec.arg.name)
        is_sized = len(shape) == traced.ndim and all(isinstance(n, int) for n in shape)
        require(
            is_sized and all(map(allows, traced.shape, shape)),
            f"from_torch: {name} was exported with the shape {tuple(traced.shape)}{ranges}, got {shape}",
        )
        is_held = traced.dtype != torch.float64 and not traced.dtype.is_complex
        require(is_held, f"from_torch: {name} is {traced.dtype}, which ggml does not compute in")
        yield (
            _input(shape, traced.dtype, name)
            if all(shape)
            else Constant(torch.empty(shape, dtype=traced.dtype))
        )


def _spellings(program: ExportedProgram) -> dict[str, str]:
    """`forward`'s own names, by the lower-case ones of the export."""
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or []
    lowered = [name.lower() for name in names]
    return {lower: name for lower, name in zip(lowered, names, strict=True) if lowered.count(lower) == 1}


def _in_four(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape) if len(shape) <= 4 else (torch.Size(shape[:-3]).numel(), *shape[-3:])


def _input(shape: Sequence[int], dtype: torch.dtype, name: str | None) -> Computed:
    leaf = new_tensor("i32" if kind_of(dtype) == "int" else "f32", _in_four(shape)[::-1] or [1], name)
    return Computed.of(replace(leaf, rank=min(len(shape), 4)), shape, kind_of(dtype))


def _output(value: Value) -> Tensor:
    shape = _in_four(value.shape)
    result = value.stored_as("f32" if value.kind == "float" else "i32").reshape(*shape).tensor()
    return (
        result
        if result.rank == len(shape)
        else set_name(replace(ops.view_tensor(result), rank=len(shape)), result.name)
    )


def _own_leaves(module: Any, graph: Graph, type: str | None) -> dict[Tensor, Tensor]:
    """A copy of each constant, unless this graph or another of the module's has an equal one."""
    keys: dict[Tensor, tuple[object, ...]] = {}
    firsts: dict[tuple[object, ...], Tensor] = {}
    for node in graph.nodes:
        if node.store:
            digest = hashlib.sha1(node.store.read().data, usedforsecurity=False).digest()
            is_large = node.layout.nbytes > 2**20  # tied weights have two names
            keys[node] = (
                digest,
                node.layout,
                node.store.read().ctypes.data if is_large and node.name else node.name,
            )
            firsts.setdefault(keys[node], node)
    distinct, _ = with_leaves(graph, {node: firsts[key] for node, key in keys.items()})
    types = wanted_types(distinct, type) if type else {}
    shared = _shared.setdefault(module, weakref.WeakValueDictionary())
    owned = {}
    for key, node in firsts.items():
        wanted = types.get(node, node.type)
        owned[key] = shared.get(full := (*key[:2], node.name, wanted)) or converted(node, wanted)
        shared[full] = owned[key]
    return {node: owned[key] for node, key in keys.items()}


class _Walk:
    def __init__(self) -> None:
        self.refusals: defaultdict[str, list[str]] = defaultdict(list)  # each with its modules
        self.results: dict[fx.Node, Computed] = {}
        self._named: set[Tensor] = set()

    def through(self, program: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        nodes = list(program.graph.nodes)
        needed = {nodes[-1]}
        for node in reversed(nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        values: dict[fx.Node, Any] = dict(zip(nodes, arguments, strict=False))
        for node in filter(needed.__contains__, nodes[len(arguments) : -1]):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = (
                program.get_submodule(node.target)
                if node.op == "get_attr"
                else self._call(node, args, kwargs)
            )
        return fx.map_arg(nodes[-1].args[0], values.__getitem__)

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        traced = node.meta.get("val")
        try:
            if isinstance(node.target, torch._ops.OpOverload):
                is_sized = all(
                    isinstance(n, int) for x in tree_leaves(traced) if torch.is_tensor(x) for n in x.shape
                )
                made = call(node.target, args, kwargs, traced if is_sized else None)
            elif (name := getattr(node.target, "__name__", "")) in _WRAPPERS:
                at = next(k for k, each in enumerate(args) if isinstance(each, fx.GraphModule))
                made = self.through(args[at], args[at + 1 :])
            else:
                require(name == "getitem" or not values_in(args), "it has no rule")
                assert callable(node.target)
                made = node.target(*args, **kwargs)
        except (GraphError, RuntimeError, NotImplementedError) as error:
            self.refusals[
                f"{getattr(node.target, 'overloadpacket', node.target)}: {_first_line(error)}{_line(node)}"
            ].append(_path(node))
            return self._stand_ins(traced)
        for each in values_in(made):
            self._name(each, _path(node))
        if isinstance(made, Computed) and made.is_whole:
            self.results[node] = made
        return made

    def _stand_ins(self, traced: Any) -> Any:
        """The walk goes on, to find the other refusals."""
        if not all(
            torch.is_tensor(x) and all(isinstance(n, int) for n in x.shape) for x in tree_leaves(traced)
        ):
            self.raise_refusals()
        return map_leaves(traced, lambda x: _input(x.shape, x.dtype, None))

    def _name(self, value: Value, path: str) -> None:
        waiting = [value.base] if isinstance(value, Computed) else []
        while waiting:
            if (node := waiting.pop()).parents and node not in self._named:
                self._named.add(set_name(node, path if path and node.computes else None))
                waiting += node.parents

    def raise_refusals(self) -> None:
        lines = []
        for words, paths in self.refusals.items():
            more = f" and {len(paths) - 1} more" * (len(paths) > 1)
            lines.append(f"  {words}" + f", in {paths[0]}{more}" * bool(paths[0]))
        if lines:
            rest = [f"  and {len(lines) - _MOST_REPORTED} more"] * (len(lines) > _MOST_REPORTED)
            cure = "ggmlops.extend.register_torch_rule adds a rule."
            raise GraphError("\n".join(["from_torch cannot import:", *lines[:_MOST_REPORTED], *rest, cure]))


def _path(node: fx.Node) -> str:
    return str([("", ""), *node.meta.get("nn_module_stack", {}).values()][-1][0])


def _line(node: fx.Node) -> str:
    """The innermost one that is neither PyTorch's nor ours."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    libraries = {Path(torch.__file__).parent, Path(__file__).parent}
    own = [frame for frame in frames if libraries.isdisjoint(Path(frame[0]).parents)] or frames
    return f", at {own[-1][0]}:{own[-1][1]}" if own else ""
