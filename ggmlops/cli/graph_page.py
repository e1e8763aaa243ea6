"""A schedule as one HTML page, with no script.

A node is a row and a value is a rail that runs down to its last reader, as in drawings of git's history.
So a longer graph makes a longer page, not a denser one.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from ..core.errors import size_text
from ..core.tensor import Tensor
from ..planning.report import summary, totals
from ..planning.schedule import Schedule
from ..planning.steps import Move, Run
from .markup import document, table, tag
from .output import Table

_PITCH, _DOT_Y = 12, 13  # pixels
_MOST_RAILS = 24  # further values have a link and no line
_COLOURS = 4
_STYLE = "graph_page.css"


def _breakable(name: str) -> list[Element | str]:
    """A long name may wrap after its dots."""
    return [part or Element("wbr") for part in re.split(r"(?<=\.)()", name)]


def _colours(devices: Sequence[str]) -> dict[str, str]:
    """The CPU is orange when it is the fallback."""
    colours = {name: f"d{index % _COLOURS}" for index, name in enumerate(devices)}
    return colours | ({devices[-1]: "last"} if len(devices) > 1 else {})


def cases_page(title: str, devices: Sequence[str], cases: Sequence[Mapping[str, Any]], verdict: str) -> str:
    """Cases have no edges, so they are a table."""
    colours = _colours(devices)

    def cells(case: Mapping[str, Any]) -> list[Element | str]:
        device = tag("span", f"key {colours.get(case['device'], '')}", case["device"] or "unknown")
        return [case["op"], case["name"], device, case["reason"]]

    return table_page(
        title, Table(("op", "case", "device", "reason"), [cells(case) for case in cases]), [verdict]
    )


def table_page(title: str, shown: Table, lines: Sequence[str]) -> str:
    return document(title, _STYLE, *(tag("p", "", line) for line in lines), table(shown.columns, shown.rows))


def _behind_views(tensor: Tensor) -> Tensor:
    while tensor.op.is_view:
        tensor = tensor.src[0]
    return tensor


class _Drawing:
    """Only nodes that compute get a row. Leaves and views show where they are read."""

    def __init__(self, schedule: Schedule) -> None:
        placement = self._placement = schedule.placement
        self.data = summary(schedule)
        self._about = dict(zip(placement.devices, self.data["nodes"], strict=True))
        self._colours = _colours([target.name for target in placement.targets])
        self._outputs = {_behind_views(output) for output in schedule.outputs}
        self._splits: list[str] = []  # their headings
        self._split_of: dict[Tensor, int] = {}
        self._number_splits(schedule)
        self._rows = sorted(
            self._split_of, key=lambda node: (self._split_of[node], self._about[node]["index"])
        )
        self._last_reader = {_behind_views(each): node for node in self._rows for each in self._reads(node)}
        self._rails: dict[Tensor, int] = {}  # of the values that are alive
        self._widest = 0

    def _number_splits(self, schedule: Schedule) -> None:
        copied = 0
        launched = dict[Tensor, int]()
        for split in schedule.splits:
            if not split.device:
                copied = sum(step.dst.nbytes for step in split.steps if isinstance(step, Move))
                continue
            runs = [step for step in split.steps if isinstance(step, Run)]
            launched |= {node: len(self._splits) for run in runs for node in run.nodes}
            after = f", after copying {size_text(copied)}" if copied else ""
            self._splits.append(f"Split {len(self._splits) + 1} on {split.device.name}{after}")
            copied = 0
        for node in self._about:
            if node.computes:  # one with no launch stands with its sources
                earlier = [self._split_of.get(_behind_views(each), 0) for each in self._reads(node)]
                self._split_of[node] = max([launched.get(node, 0), *earlier])

    def _reads(self, node: Tensor) -> list[Tensor]:
        rewrite = self._placement.rewrites.get(node)
        return [rewrite.result] if rewrite else node.parents

    def _colour(self, node: Tensor) -> str:
        return self._colours[self._about[node]["device"]]

    def _link(self, index: int) -> Element:
        return tag("a", "", str(index), href=f"#n{index}")

    def refusals(self) -> list[Element]:
        by_reason = defaultdict(list)
        for about in self._about.values():
            if about["reason"]:
                by_reason[about["device"], about["reason"]].append(about["index"])
        rows: list[list[Element | str]] = [
            [
                str(len(found)),
                self._link(found[0]),
                tag("span", f"key {self._colours[device]}", device),
                reason,
            ]
            for (device, reason), found in by_reason.items()
        ]
        return [tag("h2", "", "Reasons"), table(("nodes", "first", "runs on", "why"), rows)] if rows else []

    def overview(self) -> Element:
        """The whole graph in one bar, which stays in sight."""
        keys, ticks = [], []
        for device, colour in self._colours.items():
            count = sum(self._about[node]["device"] == device for node in self._rows)
            keys.append(tag("span", f"key {colour}", f"{device}: {count} of {len(self._rows)} nodes"))
        for node in self._rows:
            index = self._about[node]["index"]
            label = f"{index} {node.op.name} {node.name or ''}"
            ticks.append(tag("a", self._colour(node), href=f"#n{index}", title=label, tabindex=-1))
        hint = tag("span", "faint", "Left to right in running order; click to go there.")
        return tag("nav", "", *keys, hint, tag("div", "strip", *ticks))

    def graph(self) -> Element:
        head = [
            tag("span", "number" * (text == "#"), text) for text in ("", "#", "op", "result", "name", "reads")
        ]
        rows = [tag("div", "row head", *head), *self._each_row()]
        return tag("div", "", *rows, style=f"--rails: {(self._widest + 2) * _PITCH}px")

    def _each_row(self) -> Iterator[Element]:
        split = -1
        for node in self._rows:
            if self._splits and split != (split := self._split_of[node]):
                rails = _svg(*self._passing())
                heading = tag("span", "", self._splits[split])
                yield tag("div", f"row split {self._colour(node)}", rails, heading)
            yield self._row(node)

    def _row(self, node: Tensor) -> Element:
        about = self._about[node]
        notes = list[Element]()
        if about["fused_into"] is not None:
            notes.append(tag("span", "faint", "fused into ", self._link(about["fused_into"])))
        if node in self._outputs:
            notes.append(tag("b", "", "output"))
        cells = [
            self._join(node, is_hollow=about["fused_into"] is not None or node in self._placement.rewrites),
            tag("span", "number", str(about["index"])),
            tag("span", "op", node.op.name, title=", ".join(f"{k}={v}" for k, v in node.params.items())),
            tag("span", "layout", str(node.layout)),
            tag("span", "", *_breakable(node.name or "")),
            tag("span", "reads", *map(self._source, self._reads(node)), *notes),
        ]
        cells += [tag("span", "reason", about["reason"])] if about["reason"] else []
        return tag("div", f"row {self._colour(node)}", *cells, id=f"n{about['index']}")

    def _source(self, source: Tensor) -> Element:
        origin = _behind_views(source)
        about = self._about[origin]
        view = "" if origin is source else "view of "
        if origin.computes:
            return tag("span", "", view, self._link(about["index"]), title=source.layout)
        label = f"{view}{about['op']} {origin.name or origin.layout}"
        return tag("span", "" if origin.is_input else "faint", *_breakable(label), title=source.layout)

    def _passing(self) -> list[Element]:
        return [self._line(value, 0) for value in self._rails]

    def _line(self, value: Tensor, top: int) -> Element:
        x = _x(self._rails[value])
        return tag("line", self._colour(value), x1=x, x2=x, y1=top, y2="100%")

    def _join(self, node: Tensor, is_hollow: bool) -> Element:
        """Bring the sources' rails to the node's dot, end those that it reads last, and start its own."""
        sources = {
            each: self._rails[each] for each in map(_behind_views, self._reads(node)) if each in self._rails
        }
        freed = [self._rails.pop(each) for each in sources if self._last_reader[each] is node]
        free = [rail for rail in range(_MOST_RAILS) if rail not in self._rails.values()]
        rail = min(freed or free or [_MOST_RAILS])
        shapes = self._passing()
        for source, start in sources.items():
            curve = f"M{_x(start)} 0Q{_x(start)} {_DOT_Y} {_x(rail)} {_DOT_Y}"
            shapes.append(tag("path", self._colour(source), d=curve))
        if node in self._last_reader and rail < _MOST_RAILS:
            self._rails[node] = rail
            shapes.append(self._line(node, _DOT_Y))
        self._widest = max(self._widest, rail)
        return _svg(*shapes, tag("circle", "hollow" * is_hollow, cx=_x(rail), cy=_DOT_Y, r=3.5))


def _x(rail: int) -> int:
    return (rail + 1) * _PITCH


def _svg(*shapes: Element) -> Element:
    return tag("div", "rails", tag("svg", "", *shapes))


def graph_page(title: str, schedule: Schedule) -> str:
    drawing = _Drawing(schedule)
    lines = [tag("p", "", line) for line in totals(drawing.data)]
    parts = [*lines, *drawing.refusals(), tag("h2", "", "Graph"), drawing.overview(), drawing.graph()]
    return document(title, _STYLE, *parts)
