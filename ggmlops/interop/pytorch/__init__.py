"""PyTorch modules as graphs. Only the other modules of this package import torch."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...core.descriptors import require
from ...core.graph import Graph
from ..weight_types import weight_type

own_rules: dict[str, Callable[..., Any]] = {}


def from_torch(
    module: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    type: str | None = None,
) -> Graph:
    """The graph of an `nn.Module` for inputs shaped like `args` and `kwargs`, or of an `ExportedProgram`.

    Inputs are named after `forward`'s parameters, weights after the `state_dict`, and nodes after their
    module. The outputs are the tensors in the result, in order. `type` converts the weights of products,
    and if it is f16 or bf16, attention's keys and values too.
    """
    _require_torch()
    from .programs import imported

    return imported(module, args, kwargs, None if type is None else weight_type(type))


def load_program(path: Path) -> Graph:
    """From a file of `torch.export.save`."""
    _require_torch()
    from .programs import loaded

    return loaded(path)


def _require_torch() -> None:
    require(find_spec("torch"), "importing from PyTorch needs torch, which is not installed")


def register_torch_rule(op: object, rule: Callable[..., Any]) -> None:
    """Tell `from_torch` how to import an operator, such as `torch.ops.aten.erf`, or one overload of it.

    `rule` gets the operator's arguments, with a packed Tensor for each of PyTorch's. It returns a Tensor,
    or a list of them, with the result's elements in order.
    """
    require(callable(rule), f"register_torch_rule: rule must be a function, got {rule!r:.60}")
    name = str(op).replace("::", ".")
    require(
        "." in name, f"register_torch_rule: op must be like torch.ops.aten.erf or 'aten.erf', got {op!r:.60}"
    )
    own_rules[name] = rule
