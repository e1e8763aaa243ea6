"""The lines that llama.cpp's test-export-graph-ops writes, and test-backend-ops --test-file reads.

`op type ne0..ne3 P params×P S (type ne0..ne3 nb0..nb3)×S name`, in one version's numbers.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from ..core.layout import Layout
from ..core.params import WORDS
from ..core.tensor import Tensor
from ..core.types import TYPE_NAMES, TYPES
from ..interop.upstream import Numbering

_MOST_SOURCES = 10
_MOST_DRIFT = 8  # how far an op's number is taken to move between versions


def is_line(text: str) -> bool:
    return text.lstrip()[:1].isdecimal()


def to_record(line: str, numbering: Numbering) -> dict[str, Any]:
    """The line as a JSON case, in which a number that names nothing stands as `#NUMBER`."""
    rest = line.strip()

    def take(count: int, what: str) -> list[int]:
        nonlocal rest
        *fields, rest = [*rest.split(maxsplit=count), *[""] * (count + 1)][: count + 1]
        for field in fields:
            if not re.fullmatch(r"-?[0-9]{1,20}", field):
                raise ValueError(
                    f"expected {what}, got {f'{field!r:.40}' if field else 'the end of the line'}"
                )
        return [int(field) for field in fields]

    def take_count(most: int, what: str) -> int:
        (count,) = take(1, f"the number of {what}")
        if not 0 <= count <= most:
            raise ValueError(f"a node has 0 to {most} {what}, got {count}")
        return count

    def take_tensor(whose: str) -> dict[str, Any]:
        (number,) = take(1, f"the number of {whose} type")
        return {"type": TYPE_NAMES.get(number, f"#{number}"), "ne": take(4, f"{whose} four sizes")}

    (number,) = take(1, "an op's number")
    result = take_tensor("the result's")
    op, words = numbering.decode(number, take(take_count(WORDS, "op_params"), "an op_params word"))
    src = [
        take_tensor(f"source {index}'s") | {"nb": take(4, f"source {index}'s four strides")}
        for index in range(take_count(_MOST_SOURCES, "sources"))
    ]
    return {
        "op": op or f"#{number}",
        **result,
        "op_params": words,
        "src": src,
        "name": (rest != "-" and rest) or None,
    }


def other_version(
    lines: Mapping[int, tuple[str, bool]], numbering: Numbering, fits: Callable[[dict[str, Any]], bool]
) -> str | None:
    """The sign that a file is in another version's numbers, after the number of the line that shows it.

    `lines` has each line by its place, with whether it fits its op. Many lines fit the wrong op too, as MUL's
    do DIV, so none can be trusted once all lines of one number fit a neighbour and not their own op.
    """
    by_op = defaultdict(list)
    for place, (line, _) in lines.items():
        by_op[int(line.split()[0])].append(place)
    ops = numbering.names[""]

    def fit_as(other: int, places: list[int]) -> bool:
        renumbered = (f"{other} {lines[place][0].split(maxsplit=1)[1]}" for place in places)
        return all(fits(to_record(line, numbering)) for line in renumbered)

    for number, places in by_op.items():
        if any(lines[place][1] for place in places):
            continue
        near = sorted(range(number - _MOST_DRIFT, number + _MOST_DRIFT + 1), key=lambda at: abs(at - number))
        likely = next((ops[at] for at in near if 0 <= at < len(ops) and fit_as(at, places)), None)
        if likely or number >= len(ops):
            here = ops[number] if number < len(ops) else "no op"
            there = f", but its lines fit {likely}" if likely else ""
            return (
                f"{places[0]}: the number {number} is {here} in ggml {numbering.version}{there}. The file is "
                "probably from another version of ggml: name the library that wrote it with --libggml"
            )
    return None


def obstacle(node: Tensor, numbering: Numbering) -> str | None:
    """Why no line can stand for the node."""
    if not numbering.has(node.op):
        return f"ggml {numbering.version} has no {node.op.name}"
    if None in node.src:
        return "a line cannot leave out a source before the last"
    return node.op.beyond_ggml(node)


def omissions(node: Tensor) -> list[str]:
    """What the node has and its line has no place for."""
    has = {
        "the sources' values": any(source.root.store for source in node.parents),
        "the sources' offsets": any(source.view_offs for source in node.parents),
        "the result's strides": not node.layout.same_places(Layout.of(node.type, node.ne)),
        "the overwriting of the source": node.in_place
        and node.op.has_inplace
        and "inplace" not in node.params,
    }
    return [what for what, is_so in has.items() if is_so]


def to_line(node: Tensor, numbering: Numbering, name: str | None = None) -> str:
    number, words = numbering.encode(node)
    fields = [number, TYPES[node.type].number, *node.ne, len(words), *words, len(node.src)]
    for source in node.src:
        fields += [TYPES[source.type].number, *source.ne, *source.nb]
    return " ".join([*map(str, fields), *((name or "").split() or ["-"])])
