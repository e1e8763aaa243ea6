"""Each of our builders makes the node that ggml's builder of the same name makes.

A new op needs no work here if its samples call its builders, or if a builder is named after the op and takes
the sources and then parameters by their names. Else add one line: to SETTERS for a keyword-only argument, to
CONVERSIONS for an argument that C takes in another form, or to `further_calls`. An op that the named
build of ggml lacks is skipped.
"""

import inspect
import sys
from contextlib import suppress
from functools import cache, partial

import pytest

import ggmlops as gg
from ggmlops.core.graph import in_order
from ggmlops.core.types import TYPES
from ggmlops.interop.builder_calls import SETTERS
from ggmlops.interop.upstream import RELEASED
from ggmlops.ops.common.samples import layouts
from ggmlops_libggml import library
from ggmlops_libggml.nodes import Specs
from support import builders_worker

BUILDERS = {name: each for name, each in vars(gg.ops).items() if inspect.isfunction(each)}

# (builder, argument): our node -> what C takes. A keyword-only argument that another carries has None.
CONVERSIONS = {
    ("interpolate", "mode"): lambda node: node.op_params[0],
    ("interpolate", "align_corners"): None,
    ("interpolate", "antialias"): None,
}


def further_calls():
    """Calls that neither samples nor names lead to. Views have no samples."""
    packed = gg.new_tensor("f32", [10, 6, 4, 3])
    yield "reshape", packed, gg.new_tensor("f16", [60, 12])
    for rank, ne in enumerate(([720], [20, 36], [5, 12, 12], [2, 3, 4, 30]), 1):
        yield f"reshape_{rank}d", packed, *ne
        yield f"cont_{rank}d", packed, *ne
        yield f"view_{rank}d", packed, *[3, 2, 2, 2][:rank], *[40, 240, 960][: rank - 1], 8
    yarn = 4096, 5e5, 0.25, 1, 1.5, 32, 1
    for form in ("", "_inplace", "_back"):
        factors, positions = gg.new_tensor("f32", [3]), partial(gg.new_tensor, "i32")
        yield f"rope_ext{form}", packed, positions([4]), factors, 6, "neox", *yarn, 2, False
        yield f"rope_multi{form}", packed, positions([16]), None, 6, [1, 1, 1, 2], "imrope", *yarn, 2, False
    yield from ((name, packed, "gelu") for name in ("unary", "unary_inplace"))
    yield "glu", packed, "geglu", True
    yield "glu_split", packed, packed, "swiglu"
    for name, kernel in (("conv_1d", [3, 6, 5]), ("conv_1d_dw", [3, 1, 6])):
        for suffix in ("", "_ph"):
            yield name + suffix, gg.new_tensor("f16", kernel), gg.new_tensor("f32", [20, 6]), 2
    yield "soft_max_ext_back", packed, packed, 0.5, 8
    for a in layouts("f16"):
        yield "transpose", a
        yield "permute", a, 2, 0, 3, 1


def calls_made_by(op):
    """The op's samples, and each call of a public builder on the way to them."""
    names, calls = {builder.__code__: name for name, builder in BUILDERS.items()}, []

    def record(frame, event, _):
        if event == "call" and (name := names.get(frame.f_code)):
            calls.append((name, {key: frame.f_locals[key] for key in parameters(name)}))

    before = sys.getprofile()
    sys.setprofile(record)
    try:
        return list(op.samples()), calls
    finally:
        sys.setprofile(before)


@cache
def parameters(name):
    return inspect.signature(BUILDERS[name]).parameters


def call_by_names(name, node):
    """The builder's arguments, from a node's sources in order and its parameters by name."""
    sources = iter(source for source in node.src if source is not node)
    known = {**node.params, **{f"ne{axis}": n for axis, n in enumerate(node.ne)}}
    return {
        key: next(sources, None) if "Tensor" in str(each.annotation) else known.get(key, each.default)
        for key, each in parameters(name).items()
    }


@cache
def calls_by_op():
    """For each op: the builder, its arguments and our node."""
    calls = [(name, dict(zip(parameters(name), values, strict=False))) for name, *values in further_calls()]
    for op in gg.registry.values():
        samples, made = calls_made_by(op)
        named = [name for name in BUILDERS if f"{name}_".upper().startswith(f"{op.name}_")]
        calls += made + [(name, call_by_names(name, node)) for name in named for node in samples]
    found = {}
    for name, arguments in calls:
        if not any(value is inspect.Parameter.empty for value in arguments.values()):
            with suppress(gg.GraphError):
                node = BUILDERS[name](**arguments)
                found.setdefault(node.op.name, {})[name, repr(arguments)] = name, arguments, node
    return found


def to_c(name, key, value, node, specs):
    annotation = str(parameters(name)[key].annotation)
    if (name, key) in CONVERSIONS:
        return CONVERSIONS[name, key](node)
    if "Tensor" in annotation and value is not None:
        return "tensor", specs.add(value if isinstance(value, gg.Tensor) else gg.new_tensor(node.type, value))
    if isinstance(value, str):
        enums = [param.choices for each in in_order([node]) for param in each.op.params]
        is_type = "type" in key and value in TYPES
        return TYPES[value].number if is_type else next(enum[value] for enum in enums if value in enum)
    if isinstance(value, list | tuple):
        return "int64[]" if key == "ne" else "int32[]", value
    return float(value) if "float" in annotation else value


def c_calls(name, arguments, node, specs):
    """ggml's builder, and then a setter for each keyword-only argument that is not at its default."""
    calls = [(f"ggml_{name}", [])]
    for key, parameter in parameters(name).items():
        given = arguments.get(key, parameter.default)
        if CONVERSIONS.get((name, key), True) is None:
            continue
        value = to_c(name, key, given, node, specs)
        if parameter.kind != parameter.KEYWORD_ONLY:
            calls[0][1].append(value)
        elif given != parameter.default:
            assert key in SETTERS, f"add ggml's setter for {name}({key}=...) to SETTERS"
            setter, *further = SETTERS[key]
            calls.append((setter.format(op=node.op.name.lower()), [value, *further]))
    return calls


class Ggml:
    """ggml's builders abort on what they do not take, so they run in a worker."""

    def __init__(self):
        self.library, self._worker = library.named(), None

    def build(self, specs, calls):
        if not (self._worker and self._worker.is_alive):
            self._worker = builders_worker()
        try:
            return self._worker.ask("build", specs, calls)
        except gg.DeviceError as error:
            return str(error)


@pytest.fixture
def ggml(libggml):
    return Ggml()


def as_built(node, numbering):
    def layout(tensor):
        return TYPES[tensor.type].number, tensor.ne, tensor.nb

    return (
        *numbering.encode(node),
        layout(node),
        [each and layout(each) for each in node.src],
        bool(node.view_src),
    )


@pytest.mark.parametrize("op", gg.registry)
def test_builders_make_ggmls_nodes(ggml, op):
    if not ggml.library.numbering.has(gg.registry[op]):
        assert not RELEASED.has(gg.registry[op]), "these tests need ggml 1.0.0 or newer"
        pytest.skip(f"{op} is newer than ggml {ggml.library.numbering.version}")
    compared, faults, seen_beyond = 0, [], set()
    for name, arguments, node in calls_by_op().get(op, {}).values():
        beyond = next(filter(None, (each.op.beyond_ggml(each) for each in in_order([node]))), None)
        if (name, beyond) in seen_beyond or not ggml.library.ask("exports", f"ggml_{name}"):
            continue
        if op == "GET_REL_POS" and node.type != "f16":
            continue  # ggml's result is always f16, and ours has the table's type
        specs = Specs()
        calls = c_calls(name, arguments, node, specs)
        theirs, ours = ggml.build(specs.tensors, calls), as_built(node, ggml.library.numbering)
        is_composite = any(parent.root.computes or parent.computes for parent in node.parents)
        if is_composite and not isinstance(theirs, str):  # ours may take other steps to the same result
            theirs, ours = theirs[2], ours[2]
        if beyond:
            seen_beyond.add((name, beyond))  # each abort costs a new process
            if theirs == ours:
                faults.append(f"{name}({arguments}): ggml builds it, although beyond_ggml says {beyond!r}")
        elif theirs == ours:
            compared += not is_composite
        elif not node.layout.count:
            continue  # ggml may divide by an empty axis, but no device is ever handed an empty result
        elif isinstance(theirs, str):
            faults.append(f"{name}({arguments}): {theirs}; the descriptor's beyond_ggml must say so")
        else:
            faults.append(f"{name}({arguments}):\n  ggml {theirs}\n  ours {ours}")
    assert not faults, f"{len(faults)} calls differ:\n" + "\n".join(faults[:8])
    assert compared, f"no call of a builder of {op} was compared; see this file's docstring"
