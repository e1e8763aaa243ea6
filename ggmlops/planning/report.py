"""A schedule in words."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..core.errors import size_text
from ..core.layout import Layout
from .arena import Block
from .schedule import Schedule
from .steps import Move, Run

COLUMNS = ("#", "node", "result", "device", "reason")
FALLBACK_COLUMNS = ("falls back", "result", "sources", "nodes", "splits", "copied", "reason")


def summary(schedule: Schedule) -> dict[str, Any]:
    """Placement, splits and memory as plain data."""
    placement = schedule.placement
    numbers = {node: number for number, node in enumerate(placement.devices)}
    runs = [step for step in schedule.steps if isinstance(step, Run)]
    hosts = {node: numbers[run.nodes[-1]] for run in runs for node in run.nodes[:-1]}
    nodes = [
        {
            "index": numbers[node],
            "op": node.op.name if node.parents or node.computes else "input" if node.is_input else "data",
            "name": node.name,
            "type": node.type,
            "ne": list(node.ne),
            "nb": list(node.nb),
            "src": [numbers[source] for source in node.parents],
            "rewritten_as": numbers[placement.rewrites[node].result] if node in placement.rewrites else None,
            "device": device.name,
            "reason": placement.reason(node),
            "fused_into": hosts.get(node),
        }
        for node, device in placement.devices.items()
    ]
    memory = [{"device": name, **each._asdict()} for name, each in schedule.memory.items()]
    return {
        "nodes": nodes,
        "splits": [split.device.name for split in schedule.splits if split.device],
        "copied_bytes": schedule.copied_bytes,
        "fallbacks": _fallbacks(schedule),
        "memory": [entry for entry in memory if entry["arena"] or entry["data"]],
    }


def _fallbacks(schedule: Schedule) -> list[dict[str, Any]]:
    """The refused nodes by op, types and shapes, the costliest first.

    A copy counts for the node that wrote its bytes, or else for the first that reads them. A split counts for
    each kind of node in it.
    """
    placement = schedule.placement
    kinds = {
        node: (node.op.name, *(str(Layout.of(each.type, each.ne)) for each in (node, *node.parents)))
        for node in placement.refusals
    }
    found = {
        kind: {"op": kind[0], "result": kind[1], "sources": kind[2:], "reason": placement.reason(node)}
        for node, kind in kinds.items()
    }
    splits = Counter[tuple[str, ...]]()
    writers = dict[Block, object]()
    readers = dict[Block, object]()
    for split in reversed(schedule.splits):
        runs = [
            (step, node)
            for step in split.steps
            if isinstance(step, Run)
            for node in step.nodes
            if node in kinds
        ]
        splits.update({kinds[node] for _, node in runs})
        for run, node in reversed(runs):
            writers |= dict.fromkeys(run.written, kinds[node])
            readers |= dict.fromkeys(run.blocks, kinds[node])
    copied = Counter[object]()
    for step in schedule.steps:
        if isinstance(step, Move) and not step.device:
            copied[writers.get(step.src) or readers.get(step.dst)] += step.dst.nbytes
    return [
        found[kind] | {"nodes": count, "splits": splits[kind], "copied_bytes": copied[kind]}
        for kind, count in sorted(Counter(kinds.values()).items(), key=lambda item: -copied[item[0]])
    ]


def fallback_rows(data: dict[str, Any]) -> list[tuple[object, ...]]:
    """A summary's fallbacks under FALLBACK_COLUMNS."""
    return [
        (
            each["op"],
            each["result"],
            ", ".join(each["sources"]),
            each["nodes"],
            each["splits"],
            size_text(each["copied_bytes"]),
            each["reason"],
        )
        for each in data["fallbacks"]
    ]


def rows(data: dict[str, Any]) -> list[tuple[str, ...]]:
    """A summary's nodes under COLUMNS."""
    table: list[tuple[str, ...]] = []
    for node in data["nodes"]:
        label = f"{node['op']}({', '.join(map(str, node['src']))})" if node["src"] else node["op"]
        label += f" {node['name']!r}" if node["name"] else ""
        label += "" if node["rewritten_as"] is None else f" = {node['rewritten_as']}"
        label += "" if node["fused_into"] is None else f", fused into {node['fused_into']}"
        result = Layout(node["type"], tuple(node["ne"]), tuple(node["nb"]))
        table.append((str(node["index"]), label, str(result), node["device"], node["reason"]))
    return table


def totals(data: dict[str, Any]) -> list[str]:
    """A summary's splits and memory."""
    splits = data["splits"]
    order = f" ({' > '.join(splits)})" if 0 < len(splits) <= 8 else ""
    lines = [f"splits: {len(splits)}{order}; {size_text(data['copied_bytes'])} copied between devices"]
    for entry in data["memory"]:
        sizes = f"arena {size_text(entry['arena'])}, data {size_text(entry['data'])}"
        lines.append(f"memory on {entry['device']}: {sizes}")
    return lines


def describe(schedule: Schedule) -> str:
    """What `print(plan)` shows."""
    data = summary(schedule)
    return "\n".join([aligned_text([COLUMNS, *rows(data)]), *totals(data)])


def aligned_text(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def fallback_message(schedule: Schedule) -> str:
    """Which ops the first device refused, why, and what that costs."""
    placement = schedule.placement
    causes = Counter(
        f"{node.op.name} to {placement.devices[node].name}: {placement.reason(node)}"
        for node in placement.refusals
    )
    total = sum(node.computes and node not in placement.rewrites for node in placement.devices)
    head = (
        f"{placement.targets[0].name} refuses {len(placement.refusals)} of {total} nodes; "
        f"falling back copies {size_text(schedule.copied_bytes)} between devices in each run"
    )
    return "\n".join([head, *(f"  {count} x {cause}" for cause, count in causes.items())])
