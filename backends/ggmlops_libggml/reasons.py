"""ggml's `supports_op` gives no reason. A similar node that it accepts suggests one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

from ggmlops.core.descriptors import rebuilt
from ggmlops.core.errors import GraphError
from ggmlops.core.tensor import Tensor
from ggmlops.core.types import INTEGERS
from ggmlops.ops.leaves import new_tensor


def accepted_variant(node: Tensor, accepts: Callable[[Tensor], bool]) -> str | None:
    """The least change after which the node is accepted, in words."""
    for words, change in _changes(node):
        with suppress(GraphError):
            if accepts(change()):
                return words
    return None


def _changes(node: Tensor) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    names = {
        source: name.rstrip("?") for source, name in zip(node.src, node.op.sources, strict=False) if source
    }
    strided = [source for source in names if not source.layout.is_contiguous]
    numbers = [source for source in names if source.type not in INTEGERS]
    for source in strided:
        yield f"with a contiguous {names[source]}", partial(_with_new, node, [source])
    if len(strided) > 1:
        yield "with contiguous sources", partial(_with_new, node, strided)
    if node.in_place and node.op.has_inplace:
        yield "when not in place", partial(rebuilt, node, in_place=False)
    for param in node.op.params:
        if param.default not in (None, node.params[param.name]):
            yield f"with {param.name}={param.default}", partial(rebuilt, node, **{param.name: param.default})
    for type in ("f32", "f16"):
        others = [source for source in numbers if source.type != type]
        for source in others if len(numbers) > 1 else ():
            yield f"with {names[source]} as {type}", partial(_with_new, node, [source], type)
        if others or node.type != type:
            yield f"as {type}", partial(_with_new, node, numbers, type, type=type)


def _with_new(node: Tensor, sources: Iterable[Tensor], kind: str | None = None, /, **changes: str) -> Tensor:
    return rebuilt(node, {each: new_tensor(kind or each.type, each.ne) for each in sources}, **changes)
