"""Writes public_surface.txt: each public signature, each option, and the keys of each command's JSON."""

import dataclasses
import inspect
import json
import sys
import tempfile
from pathlib import Path

import typer

import ggmlops as gg
from ggmlops import extend
from ggmlops.cli import application
from support import PAD_CASE, python, write_cases

FILE = Path(__file__).with_suffix(".txt")
COMMANDS = (
    "devices",
    "ops PAD",
    "supports PAD",
    "explain graph.py:graph",
    "explain cases.jsonl",
    "check --cases cases.jsonl --jobs 0 --out result.json",
    "explain cases.jsonl -d result.json",
    "merge result.json",
    "matrix result.json --baseline baseline.json",
    "bench --cases cases.jsonl --rounds 1",
    "diff graph.py:graph",
)
NAMED_BY_DATA = ("backends", "cells", "counts", "others", "unavailable")  # their keys follow the machine


def signature(function):
    """Without annotations, whose text differs between versions of Python."""
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def names(module):
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        yield f"{path}{signature(value)}" if inspect.isfunction(value) else path
        if inspect.isclass(value):
            yield from members(value, path)


def members(kind, path):
    if dataclasses.is_dataclass(kind):
        yield f"{path} has {', '.join(each.name for each in dataclasses.fields(kind))}"
    elif hasattr(kind, "_fields"):
        yield f"{path} has {', '.join(kind._fields)}"
    elif inspect.isfunction(kind.__init__):
        yield f"{path}{signature(kind)}"
    for name, member in sorted(vars(kind).items()):
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            yield f"{path}.{name}{signature(member) if inspect.isfunction(member) else ''}"


def options():
    for name, command in typer.main.get_command(application()).commands.items():
        for each in command.params:
            yield f"ggmlops {name} {' '.join([*each.opts, *each.secondary_opts])} = {each.default}"


def keys(value, path):
    if isinstance(value, list):
        return {key for each in value for key in keys(each, f"{path}[]")}
    if not isinstance(value, dict):
        return set()
    inner = [keys(each, f"{path}.{key}") for key, each in value.items() if key not in NAMED_BY_DATA]
    return {f"{path}: {', '.join(value)}"}.union(*inner)


def answers():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_cases(folder / "cases.jsonl", PAD_CASE)
        (folder / "graph.py").write_text("import ggmlops as gg\ngraph = lambda: gg.pad(gg.tensor([1.0]), 1)")
        (folder / "baseline.json").write_text('{"schema": 1, "baseline": {"absent": {}}}')
        for command in COMMANDS:
            done = python("-m", "ggmlops", *command.split(), "--format", "json", cwd=folder)
            yield from sorted(keys(json.loads(done.stdout), f"`{command}`"))


def text():
    return "".join(f"{line}\n" for line in (*names(gg), *names(extend), *options(), *answers()))


if __name__ == "__main__":
    FILE.write_text(text(), encoding="utf-8")
    print(f"wrote {FILE.name}", file=sys.stderr)
