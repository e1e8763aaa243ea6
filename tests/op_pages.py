"""docs/ops.md and docs/support.md, from the registry and the examples. `make docs` runs this file."""

import ast
import inspect
import runpy
import textwrap
from pathlib import Path

import ggmlops as gg
from ggmlops import ops
from ggmlops.cli.capabilities import describe, reasons_table, support_table
from ggmlops.cli.output import Table, escaped, markdown
from ggmlops.core.descriptors import Op
from ggmlops.core.types import in_words
from ggmlops.ops.leaves import NONE

TESTS = Path(__file__).parent
EXAMPLES = {
    name: function
    for file in sorted((TESTS / "op_examples").glob("*.py"))
    for name, function in runpy.run_path(str(file)).items()
    if name.isupper() and callable(function)
}
GROUP_BUILDERS = {"UNARY": ["unary", "unary_inplace"], "GLU": ["glu", "glu_split"]}
NOTICE = "<!-- Written by `make docs`. Change the op or its example, not this file. -->"

OPS_HEAD = """\
# Op reference

`help(gg.BUILDER)` gives a builder's arguments, and [support.md](support.md) says where each op runs.

- Shapes such as `[K,M]` are `ne`, fastest axis first. The examples' lists are in NumPy's order, the reverse.
- Sources are in ggml's order; `?` marks one that may be absent. A source may allow fewer types than its op.
- A parameter's word is its place in `op_params`. A `size` takes two, and a `float` is stored as its bits.
- The tolerance is [the largest NMSE against the reference](backends.md#how-results-are-compared).
- The tests run each example on every backend. Its comment is what `gg.compute` gives, to four places."""

SUPPORT_HEAD = """\
# Support matrix

`ggmlops ops` prints the table of every op, and `ggmlops ops OP` the reasons too.
"yes" means every valid node of the op: any of [its types](ops.md), parameters and strides.
What a backend refuses [runs on cpu-numba](library.md#fallback). Each backend states its refusals
in its `supports.py`, such as [opencl's](../backends/ggmlops_opencl/supports.py),
and most [mirror ggml's](backends.md#gates)."""


def ops_behind(function):
    """The descriptors that a builder names, itself or through other functions of the ops."""
    found = inspect.getclosurevars(function)
    named = [*found.nonlocals.values(), *found.globals.values()]
    helpers = [
        each for each in named if inspect.isfunction(each) and each.__module__.startswith(ops.__name__)
    ]
    return {each.name for each in named if isinstance(each, Op) and each is not NONE}.union(
        *map(ops_behind, helpers)
    )


def example(op):
    """The example's statements, with its values as a comment."""
    source = inspect.getsource(EXAMPLES[op.name])
    last = ast.parse(source).body[0].body[-1]
    node, values = last.value.elts
    before = textwrap.dedent("".join(source.splitlines(keepends=True)[1 : last.lineno - 1]))
    return f"```py\n{before}{ast.get_source_segment(source, node)}\n# {ast.unparse(values)}\n```"


def parameter(param):
    bits = ""
    if span := param.bits:
        bits = f", bits {span[0]} to {span[-1]}" if len(span) > 1 else f", bit {span[0]}"
    kind = ", ".join(f"{name} = {number}" for name, number in param.choices.items()) or param.kind
    least = "" if param.minimum is None else f", at least {param.minimum}"
    default = f"{param.default:g}" if isinstance(param.default, float) else param.default
    return f"{param.word}{bits}", param.name, kind + least, "" if default is None else default


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def section(op, builders):
    facts = [f"Builders: {code([*builders, *GROUP_BUILDERS.get(op.group, ())])}"]
    facts.append(f"Sources: {code(op.sources) or 'none'}")
    if op.is_view:
        facts.append("A view of any type, which computes nothing")
    else:
        facts += [f"Types: {in_words(op.types)}", f"Tolerance: {op.tolerance or 'exact'}"]
    facts.append(f"Gradient: {'yes' if op.gradient else 'no rule'}")
    parts = [f"## {op.name}", escaped(op.summary)]
    parts.append("\n".join(f"- {fact}" for fact in facts))
    if op.params:
        parts.append(markdown(Table(("Word", "Parameter", "Type", "Default"), [*map(parameter, op.params)])))
    return "\n\n".join([*parts, example(op)])


def reference_page():
    behind = {name: ops_behind(each) for name, each in sorted(vars(ops).items()) if inspect.isfunction(each)}
    index = " ·\n".join(f"[{name}](#{name.lower()})" for name in gg.registry)
    sections = [
        section(op, [builder for builder, made in behind.items() if made == {name}])
        for name, op in gg.registry.items()
    ]
    rows = [(builder, ", ".join(sorted(made))) for builder, made in behind.items() if len(made) > 1]
    composites = "## Builders of several nodes", markdown(Table(("Builder", "Ops"), rows))
    return [OPS_HEAD, index, *sections, *composites]


def support_page():
    described = [describe(op) for op in gg.registry.values()]
    table = support_table(described)
    levels = [
        [cell.partition(":")[0] for cell in column] for column in list(zip(*table.rows, strict=True))[1:]
    ]
    totals = [(level, *(column.count(level) for column in levels)) for level in ("yes", "partly", "no")]
    head = SUPPORT_HEAD, markdown(Table(("ops", *table.columns[1:]), totals))
    return [*head, "## Refusals", markdown(reasons_table(described)), "## Every op", markdown(table)]


def pages():
    made = {"ops.md": reference_page(), "support.md": support_page()}
    return {name: "\n\n".join([NOTICE, *parts]) + "\n" for name, parts in made.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (TESTS.parent / "docs" / name).write_text(text, "utf-8")
