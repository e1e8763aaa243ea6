"""Nodes, as the command line names them."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..core.descriptors import Op, require
from ..core.errors import GraphError, spelt
from ..core.layout import Layout
from ..core.tensor import Tensor
from ..ops.leaves import new_tensor

_OF_THE_RESULT = ("type", "ne", "nb", "in_place")


def _sizes(text: str) -> list[int]:
    try:
        return [
            int(size) for size in re.split(r"\s*[,xX\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip("[]() "))
        ]
    except ValueError:
        raise GraphError(f"ne must be integers, such as 64,32 or 64x32; got {text!r}") from None


def _source(text: str) -> Tensor:
    type, _, ne = text.partition(":")
    return new_tensor(type, _sizes(ne))


def _value(text: str) -> Any:
    """A number or a truth value if it reads as one, else the text."""
    try:
        return json.loads(text.lower().replace("inf", "Infinity"))
    except ValueError:
        try:
            return float(text)
        except ValueError:
            return text


def node_from_options(op: Op, first: str, further: Sequence[str], params: Sequence[str]) -> Tensor:
    """Sources are `TYPE:NE`, and parameters `NAME=VALUE`."""
    needed = sum(not name.endswith("?") for name in op.sources)
    src = [_source(text) for text in [first, *further, *[first] * (needed - 1 - len(further))]]
    options: dict[str, Any] = {}
    for text in params:
        name, equals, value = text.partition("=")
        require(equals, f"--param takes NAME=VALUE, got {text!r}")
        name = spelt(name.strip(), [*(param.name for param in op.params), *_OF_THE_RESULT]) or name
        options[name] = _sizes(value) if name in ("ne", "nb") else _value(value)
    require(options.get("in_place", False) in (False, True), "--param in_place must be true or false")
    try:
        node = op(*src[: None if op.sources else 0], **options)
    except GraphError as error:
        if " is needed" in str(error):
            raise GraphError(
                str(error).replace(" is needed", " is needed; give it with --param", 1)
            ) from None
        raise
    # An op that works these out for itself would ignore them, and the answer would be about another node.
    asked = Layout.of(options.get("type", node.type), options.get("ne", node.ne))
    require(
        (asked.type, asked.ne) == (node.type, node.ne),
        f"{op.name}: the result is {node.layout}, not {asked}; --type and --ne describe the first source",
    )
    return node
