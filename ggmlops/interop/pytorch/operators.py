"""One call of an operator: folded if it is constant, or else by a pattern, its rule, or its decomposition."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cache
from inspect import signature
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...core.descriptors import require
from ...core.errors import GraphError
from ...core.tensor import Tensor
from . import own_rules
from .patterns import PATTERNS
from .table import RULES
from .values import DTYPES, Computed, Constant, Value, kind_of

_HELD = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool)
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format")
_NEED_ONLY_A_SHAPE = {f"new_{x}" for x in ("empty", "zeros", "ones", "full")}
_NEED_ONLY_A_SHAPE |= {f"{x}_like" for x in ("empty", "zeros", "ones", "full")} | {"zero"}
_NO_VIEWS = ("aten.as_strided.default", "aten.view.dtype")  # they depend on PyTorch's own memory


def map_leaves(given: Any, function: Callable[[Any], Any]) -> Any:
    """In lists, tuples and dictionaries."""
    return torch.fx.node.map_aggregate(given, function)


def _on_values(function: Callable[[Value], Any], given: Any) -> Any:
    return map_leaves(given, lambda each: function(each) if isinstance(each, Value) else each)


def values_in(given: Any) -> list[Value]:
    found: list[Value] = []
    _on_values(found.append, given)
    return found


def _stand_in(value: Value) -> torch.Tensor:
    return torch.empty(value.shape, dtype=DTYPES[value.kind], device="meta")


def functional(op: OpOverload) -> OpOverload | None:
    """The operator that returns what this one writes into its first argument."""
    written = [each.alias_info is not None and each.alias_info.is_write for each in op._schema.arguments]
    if not any(written):
        return op
    if any(written[1:]) or op.namespace != "aten" or not op._opname.endswith("_"):
        return None
    return getattr(getattr(torch.ops.aten, op._opname[:-1], None), op._overloadname, None)


def call(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], wanted: Any = None) -> Any:
    """The result's Values. `wanted` has their shapes and types, if those are known."""
    pure = functional(op)
    require(pure, "it changes its arguments")
    assert pure
    if _is_constant(pure, args, kwargs):
        return _folded(pure, args, kwargs, wanted)
    if wanted is None:
        wanted = op(*_on_values(_stand_in, args), **_on_values(_stand_in, kwargs))
    if (shapes := tree_leaves(wanted)) and all(torch.is_tensor(x) and not x.numel() for x in shapes):
        return map_leaves(wanted, lambda x: Constant(torch.empty(x.shape, dtype=x.dtype)))
    positional, named = _in_schema_order(pure, args, kwargs)
    own = next(filter(None, map(own_rules.get, (str(pure), str(pure.overloadpacket)))), None)
    made = _by_own_rule(own, positional, named, wanted) if own else _built(pure, positional, named)
    operands = [*positional, *(each for each in named.values() if each not in (None, 1))]
    origin = "" if own else pure._opname, operands  # no pattern may go round a user's rule
    is_cast = any(isinstance(each, torch.dtype) for each in operands)
    may_be_bytes = pure.is_view and (not is_cast or positional[0].kind == "bool")  # others would wrap round
    if isinstance(made, Value):
        return _finished(made, wanted, origin, may_be_bytes)
    if isinstance(made, list | tuple):
        return [_finished(*pair, ("", ()), may_be_bytes) for pair in zip(made, wanted, strict=True)]
    return made


def _is_constant(op: OpOverload, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded in op.tags:
        return False
    given = values_in((args, kwargs))
    given = given[1:] if op._opname in _NEED_ONLY_A_SHAPE else given[:1] if op.is_view else given
    return all(isinstance(each, Constant) for each in given)


def _folded(op: OpOverload, args: Any, kwargs: Mapping[str, Any], wanted: Any) -> Any:
    def data(value: Value) -> torch.Tensor:
        return (
            value.data if isinstance(value, Constant) else torch.empty(value.shape, dtype=DTYPES[value.kind])
        )

    on_the_cpu = map_leaves(
        (args, dict(kwargs)), lambda x: torch.device("cpu") if isinstance(x, torch.device) else x
    )
    args, kwargs = _on_values(data, on_the_cpu)
    name = next(
        (each.name for each in values_in(on_the_cpu) if isinstance(each, Constant) and each.name), None
    )
    name = None if op._opname in _NEED_ONLY_A_SHAPE else name
    made = torch.ops.aten.reshape(*args) if op is torch.ops.aten.view.default else op(*args, **kwargs)
    if torch.is_tensor(made) and torch.is_tensor(wanted):
        made = made.to(wanted.dtype)
    return map_leaves(made, lambda x: Constant(x, name) if torch.is_tensor(x) else x)


def _in_schema_order(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Every positional argument, with its default if need be, and the keywords that were given."""
    named = dict(kwargs)
    positional = list(args)
    for each in op._schema.arguments[len(args) :]:
        if not each.kwarg_only:
            positional.append(named.pop(each.name, each.default_value))
    return positional, {name: each for name, each in named.items() if name not in _PLACEMENT}


_signature = cache(signature)


def _takes(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _built(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    names = str(op), str(op.overloadpacket)
    given = values_in((args, kwargs))
    require(op._opname == "cat" or all(each.count for each in given), "one of its tensors is empty")
    for pattern in PATTERNS.get(op._opname, ()) if op.namespace == "aten" else ():
        if _takes(pattern, args, kwargs) and (found := pattern(*args, **kwargs)):
            return found
    if (found_rule := next(filter(None, map(RULES.get, names)), None)) and _takes(found_rule, args, kwargs):
        return found_rule(*args, **kwargs)
    if op.is_view and str(op) not in _NO_VIEWS:
        return args[0].viewed(lambda x: op(x, *_on_values(_stand_in, args[1:]), **kwargs))
    return _Decomposing().run(op, args, kwargs)


def _by_own_rule(function: Callable[..., Any], args: Any, kwargs: Any, wanted: Any) -> Any:
    def tensor(value: Value) -> Tensor:
        stored = value.stored_as("i32" if value.kind == "int" else "f32").packed()
        return (stored if stored.rank <= 4 else stored.reshape(-1, *stored.shape[-3:])).tensor()

    made = function(*_on_values(tensor, args), **_on_values(tensor, kwargs))
    results, shapes = tree_leaves(made), tree_leaves(wanted)
    fits = len(results) == len(shapes) and all(isinstance(each, Tensor) for each in results)
    require(fits, f"its rule must give {len(shapes)} Tensor{'s' * (len(shapes) > 1)}, got {made!r:.60}")
    computed = (Computed.of(result, like.shape) for result, like in zip(results, shapes, strict=True))
    values = [each if each.base.type == "i32" else each.floats() for each in computed]
    return values[0] if torch.is_tensor(wanted) else values


def _finished(
    value: Value, wanted: torch.Tensor, origin: tuple[str, Sequence[Any]], may_be_bytes: bool
) -> Value:
    require(
        wanted.dtype in _HELD or (may_be_bytes and wanted.dtype == torch.uint8),
        f"ggml does not compute in {wanted.dtype}",
    )
    require(
        value.shape == tuple(wanted.shape),
        f"its rule gave the shape {value.shape}, not {tuple(wanted.shape)}",
    )
    kind = kind_of(wanted.dtype)
    if not value.count:
        return Constant(torch.empty(value.shape, dtype=wanted.dtype))
    if isinstance(value, Constant):
        return value if value.kind == kind else Constant(value.data.to(wanted.dtype), value.name)
    if value.kind == kind and any(value is each for each in origin[1]):
        return value  # it only passed through, and keeps its own origin
    value = copy(value.floats() if kind == "float" else value)
    vars(value).pop("_copy", None)
    value.kind, value.origin = kind, origin
    return value


class _Decomposing(TorchDispatchMode):
    """Runs PyTorch's own decomposition of an operator on tensors with no memory, and imports each step."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}

    def run(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        is_composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        steps = decomposition_table.get(op) or (op.decompose if is_composite else None)
        require(
            (steps and torch.Tag.nondeterministic_seeded not in op.tags) or is_composite, "it has no rule"
        )
        assert steps
        args, kwargs = _on_values(lambda x: self._keep(_stand_in(x), x), (args, kwargs))
        try:
            with self:
                made = steps(*args, **kwargs)
        except (RuntimeError, AssertionError) as error:
            raise GraphError(f"it has no rule, and PyTorch cannot decompose it: {error!s:.200}") from None
        require(made is not NotImplemented, "it has no rule")
        return self._known(made)

    def __torch_dispatch__(self, op: OpOverload, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is not functional(op):
            storage = args[0].untyped_storage()
            sharing = [each for each, _ in self._values.values() if each.untyped_storage() is storage]
            require(len(sharing) <= 1, "it has no rule, and its decomposition writes into a view")
        given = self._known(args), self._known(kwargs)
        wanted = op(*args, **kwargs)
        try:
            made = call(op, *given, wanted)
        except GraphError as error:
            is_deeper = str(error).startswith("it has no rule") or op.namespace != "aten"
            raise GraphError("it has no rule" if is_deeper else f"in {op.overloadpacket}, {error}") from None
        for tensor, value in zip(tree_leaves(wanted), tree_leaves(made), strict=True):
            if isinstance(value, Value):
                self._keep(tensor, value)
        return wanted

    def _keep(self, tensor: torch.Tensor, value: Value) -> torch.Tensor:
        self._values[id(tensor)] = tensor, value
        return tensor

    def _known(self, given: Any) -> Any:
        def value(tensor: torch.Tensor) -> Value:
            require(id(tensor) in self._values or not tensor.is_meta, "it has no rule")
            return self._values[id(tensor)][1] if id(tensor) in self._values else Constant(tensor)

        return map_leaves(given, lambda each: value(each) if torch.is_tensor(each) else each)
