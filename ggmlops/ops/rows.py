"""Rows by index: GET_ROWS, SET_ROWS and GET_ROWS_BACK."""

from collections.abc import Iterator, Sequence

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require, require_type
from ..core.tensor import Tensor
from ..core.types import FLOATS, PLAIN, QUANTISED, WRITTEN, Array
from ..quants import encode
from .common.gradients import gradient_of, shaped, zeros
from .common.samples import ORDINARY, layouts, sources, unlisted, windowed
from .leaves import new_tensor
from .repeat import tiles
from .view import part

__all__ = ["get_rows", "get_rows_back", "set_rows"]


def _infer_get_rows(draft: Draft) -> Result:
    a, b = draft.src
    require_type("b", b.type, ["i32"])
    require(b.ne[1:] == (*a.ne[2:], 1), f"a {a.layout} needs b of ne [N,{a.ne[2]},{a.ne[3]}], got {b.layout}")
    rank = min(max(a.rank if a.rank > 2 else 1, b.rank + 1), 4)
    return Result("i32" if a.type == "i32" else "f32", (a.ne[0], *b.ne[:3])[:rank])


def _outside(node: Tensor, index: int) -> str:
    return f"the index {index} is outside the {node.src[0].ne[1]} rows of a"


def _reference_get_rows(node: Tensor, a: Array, b: Array) -> Array:
    for index in (b.min(), b.max()):
        require(0 <= index < node.src[0].ne[1], f"GET_ROWS: {_outside(node, index)}")
    return np.take_along_axis(a, b[0, ..., None], axis=2)


def _get_rows_samples() -> Iterator[Tensor]:
    yield from (get_rows(a, new_tensor("i32", [3, *a.ne[2:]])) for a in sources(PLAIN))
    yield from (get_rows(new_tensor("f32", ORDINARY), b) for b in layouts("i32", (7, 4, 3, 1)))
    yield from (get_rows(new_tensor("f16", [3, 5]), new_tensor("i32", [n])) for n in (0, 1, 65536))
    yield from (
        get_rows(windowed(t, [256, 5, 2]), new_tensor("i32", [3, 2])) for t in ("q8_0", "q4_K", "f8_e4m3")
    )


GET_ROWS = registry.add(
    Op(
        "GET_ROWS",
        "The rows of a that b lists, as f32; i32 stays i32.",
        ("a", "b"),
        _infer_get_rows,
        _reference_get_rows,
        _get_rows_samples,
        types=PLAIN + QUANTISED,
        tolerance=0,
        draw=lambda node, random: {1: random.integers(max(node.src[0].ne[1], 1), size=node.src[1].ne[::-1])},
        benchmarks=lambda: [
            get_rows(new_tensor(t, [4096, 8192]), new_tensor("i32", [2048]))
            for t in ("f32", "f16", "q8_0", "q4_K")
        ],
        unread=lambda node, a, b: {0: unlisted(a.shape[2], b[0])[..., None]},
        touches=lambda node: {0: node.ne[1] / max(node.src[0].ne[1], 1)},
        fault=_outside,
    )
)


def get_rows(a: Tensor, b: Tensor) -> Tensor:
    """`a[:, b[n,i,j], i, j]` for a table `a` `[C,R,I,J]` and i32 indices `b` `[N,I,J]`: `[C,N,I,J]`.

    The result is f32, unless `a` is i32. An index outside the table reads nothing, and the plan raises a
    GraphError when it is waited for or its results are read.
    """
    return GET_ROWS(a, b)


def _infer_set_rows(draft: Draft) -> Result:
    b, c, a = draft.src
    require_type("b", b.type, FLOATS if a.type in FLOATS + WRITTEN else [a.type])
    require_type("c", c.type, ["i32", "i64"])
    fits = all(a.ne[axis] == b.ne[axis] for axis in (0, 2, 3))
    require(fits, f"a {a.layout} and b {b.layout} may differ only in ne[1]")
    fits = c.ne[0] == b.ne[1] and tiles(c.ne[1:], (*b.ne[2:], 1))
    require(
        fits,
        f"b {b.layout} needs c of ne [{b.ne[1]},I,J], where I and J divide its outer axes, got {c.layout}",
    )
    return Result.like(a)


def _outside_target(node: Tensor, index: int) -> str:
    return f"the index {index} is outside the {node.ne[1]} rows of a"


def _reference_set_rows(node: Tensor, b: Array, c: Array, a: Array) -> Array:
    for index in (c.min(initial=0), c.max(initial=0)):
        require(0 <= index < node.ne[1], f"SET_ROWS: {_outside_target(node, index)}")
    result = a.copy()
    rows = np.tile(c[0], (b.shape[0] // c.shape[1], b.shape[1] // c.shape[2], 1))
    np.put_along_axis(result, rows[..., None], encode(b, node.type), axis=2)
    return result


def _draw_distinct(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    count, *batch = node.src[1].ne
    return {
        1: random.random((*batch[::-1], max(node.ne[1], count))).argsort()[..., :count] % max(node.ne[1], 1)
    }


def _set_rows_samples() -> Iterator[Tensor]:
    def into(a: Tensor, type: str, count: int = 2, index: str = "i64") -> Tensor:
        return set_rows(a, new_tensor(type, [a.ne[0], count, *a.ne[2:]]), new_tensor(index, [count]))

    yield from (into(a, a.type, min(a.ne[1], 2)) for a in sources(("f32", "i32")))
    a = new_tensor("f16", [10, 9, 4, 3])
    yield from (set_rows(a, b, windowed("i32", [5, 2, 3])) for b in layouts("f32"))
    yield from (into(new_tensor("bf16", [2, 65536]), "f16", count, "i32") for count in (0, 65536))
    yield from (into(windowed(type, [64, 5, 2]), "f32") for type in ("q8_0", "q5_1", "f8_e4m3"))


def _set_rows_beyond_ggml(node: Tensor) -> str | None:
    rows, _, target = node.src
    if rows.type not in FLOATS:
        return f"ggml's SET_ROWS takes no rows of {rows.type}"
    if any(each.layout.blocks[0] > 1 and each.layout.strides[0] != 1 for each in (rows, target)):
        return "ggml's SET_ROWS needs contiguous rows"
    return None


SET_ROWS = registry.add(
    Op(
        "SET_ROWS",
        "Convert the rows of b into the rows of a that c lists.",
        ("b", "c", "a"),
        _infer_set_rows,
        _reference_set_rows,
        _set_rows_samples,
        types=PLAIN + WRITTEN,
        tolerance=0,
        draw=_draw_distinct,
        beyond_ggml=_set_rows_beyond_ggml,
        benchmarks=lambda: [
            set_rows(new_tensor(t, [1024, 8192]), new_tensor("f32", [1024, 4096]), new_tensor("i64", [4096]))
            for t in ("f16", "q8_0")
        ],
        touches=lambda node: {2: node.src[0].ne[1] / max(node.ne[1], 1)},
        writes=2,
        fault=_outside_target,
    )
)


def set_rows(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Write row n of `b` `[C,N,I,J]` into row `c[n,i,j]` of `a` `[C,R,I,J]`. The result is a view of `a`.

    Floats are converted or quantised to the type of `a`. The indices, i32 or i64, are tiled over I and J.
    If two name the same row, its value is arbitrary. An index outside `a` writes nothing, and the plan
    raises a GraphError when it is waited for or its results are read.
    """
    return SET_ROWS(b, c, a)


def _infer_rows_back(draft: Draft) -> Result:
    a, b = draft.src
    ne = draft.wanted_ne()
    require_type("b", b.type, ["i32"])
    require(a.ne[2:] == (1, 1), f"a must be a matrix, got {a.layout}")
    fits = b.ne[1:] == (1, 1, 1) and b.ne[0] <= a.ne[1]
    require(fits, f"b must be a vector of at most {a.ne[1]} indices, one for each row of a, got {b.layout}")
    width, rows, *rest = (*ne, 1)
    require(
        width == a.ne[0] and set(rest) <= {1}, f"c must be a matrix with rows of {a.ne[0]}, got ne={list(ne)}"
    )
    require(rows or not b.ne[0], "c has no rows for b to name")
    return Result("f32", [width, rows])


def _outside_result(node: Tensor, index: int) -> str:
    return f"the index {index} is outside the {node.ne[1]} rows of c"


def _reference_rows_back(node: Tensor, a: Array, b: Array) -> Array:
    for index in (b.min(initial=0), b.max(initial=0)):
        require(0 <= index < node.ne[1], f"GET_ROWS_BACK: {_outside_result(node, index)}")
    result = np.zeros(node.ne[::-1])
    np.add.at(result[0, 0], b.ravel(), a[0, 0, : b.size])
    return result


def _scattered(a: Tensor, rows: int) -> Tensor:
    return get_rows_back(a, new_tensor("i32", [a.ne[1]]), [a.ne[0], rows])


def _rows_back_samples() -> Iterator[Tensor]:
    yield from (_scattered(a, 5) for a in layouts("f32", (35, 9, 1, 1)))
    for width, count, rows in (
        (1, 4, 70000),
        (2049, 3, 1),
        (3, 700, 9),
        (3, 65536, 999),
        (4, 0, 3),
        (0, 2, 3),
    ):
        yield _scattered(new_tensor("f32", [width, count]), rows)
    yield from (_scattered(new_tensor(type, [64, 6]), 4) for type in ("f16", "bf16", "i32", "q8_0"))
    yield get_rows_back(new_tensor("f32", [35, 9]), windowed("i32", [4]), [35, 3])


GET_ROWS_BACK = registry.add(
    Op(
        "GET_ROWS_BACK",
        "GET_ROWS's gradient: each row is the sum of the rows of a whose index in b names it.",
        ("a", "b"),
        _infer_rows_back,
        _reference_rows_back,
        _rows_back_samples,
        types=GET_ROWS.types,
        draw=lambda node, random: {1: random.integers(node.ne[1], size=node.src[1].ne[::-1])},
        benchmarks=lambda: [_scattered(new_tensor("f32", [576, 2048]), 49152)],
        fault=_outside_result,
    )
)


def get_rows_back(a: Tensor, b: Tensor, c: Tensor | Sequence[int]) -> Tensor:
    """The gradient of the table `c` in `get_rows(c, b)`, from that of the result in `a`.

    `c` gives only the shape, so a list of sizes works too. Rows with equal indices are added in a fixed
    order. An index outside `c` is an error, as in `get_rows`.
    """
    return GET_ROWS_BACK(a, b, ne=c.ne if isinstance(c, Tensor) else c)


_COUNTED_IN_F32 = 2**24


@gradient_of("GET_ROWS")
def _get_rows_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    a, b = node.src
    width, rows, *outer = a.ne
    tables = outer[0] * outer[1]
    if tables > 1:  # they become one
        require(rows * tables <= _COUNTED_IN_F32, "its tables have more than 2**24 rows together")
        b = ops.cast(ops.cast(b, "f32") + shaped(ops.arange(0, rows * tables, rows), 1, *outer), "i32")
    count = b.layout.count
    return shaped(
        get_rows_back(shaped(dy, width, count), shaped(b, count), [width, rows * tables]), *a.ne
    ), None


@gradient_of("SET_ROWS")
def _set_rows_gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    """The rows' numbers are scattered as the rows were. That also serves i64, which nothing converts."""
    b, c, a = node.src
    count, rows = (each.layout.count // a.ne[0] for each in (b, a))
    require(count < _COUNTED_IN_F32, "it sets 2**24 rows or more")
    numbers = set_rows(zeros([1, *a.ne[1:]]), shaped(ops.arange(1, count + 1), 1, *b.ne[1:]), c)
    if c.type == "i32" and c.ne[1:3] == a.ne[2:]:
        of_b = get_rows(dy, c)
    else:
        sums = get_rows_back(
            shaped(dy, a.ne[0], rows), shaped(ops.cast(numbers, "i32"), rows), [a.ne[0], count + 1]
        )
        of_b = shaped(part(sums, 1, 1, count), *b.ne)
    return of_b, None, dy * (1 - ops.step(numbers))
