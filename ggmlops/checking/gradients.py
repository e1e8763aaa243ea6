"""Is an op's rule for its gradient right, on a device? Finite differences of the reference judge it."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from .. import ops
from ..core.descriptors import Op
from ..core.errors import DeviceError, GraphError
from ..core.graph import Graph, with_sources
from ..core.layout import Layout
from ..core.reference import exact_values, operands
from ..core.tensor import Tensor
from ..core.types import FLOATS, INTEGERS, Array
from ..interop.ggml_forms import for_ggml
from ..interop.records import build, to_record
from ..ops.leaves import new_tensor, tensor, tensor_from_bytes
from ..ops.view import part
from ..planning.plan import Plan
from ..runtime.backend import Device
from ..training.gradients import grad
from .cases import Case
from .check import Outcome, most_elements
from .fixture import Fixture

_MOST_ELEMENTS = 2**16  # the reference runs twice for each element that is moved
_MOVED = 16  # elements of each source
_IN_F32 = 1e-6


def _views() -> Iterator[Tensor]:
    a = new_tensor("f32", [10, 6, 4, 3])
    yield from (ops.reshape(a, [20, 36]), ops.transpose(a), ops.permute(a, 2, 0, 3, 1))
    yield from (part(a, 1, 2, 3), ops.view_3d(a, 7, 3, 2, 44, 400, 12), ops.view_1d(a, 30, 8))


def gradient_samples(chosen: Iterable[Op]) -> list[Case]:
    """The small ones with an f32 result, and one of an op with no rule, which is then listed as skipped."""
    cases: dict[tuple[str, str], Case] = {}
    for op in chosen:
        if not op.gradient:
            cases |= {(case.op, case.name): case for case in map(Case.of, islice(op.samples(), 1))}
            continue
        for node in [view for view in _views() if view.op is op] if op.is_view else op.samples():
            is_plain = node.type == "f32" and not (node.in_place and op.has_inplace)
            is_filled = all(each.layout.count for each in (node, *node.parents))
            if is_plain and is_filled and most_elements(node) <= _MOST_ELEMENTS:
                case = Case.of(node if op.is_view else build(to_record(node, data=False)))
                cases[case.op, case.name] = case
    return list(cases.values())


def check_gradient(case: Case, device: Device, seed: int = 0) -> Outcome:
    if (node := case.node) is None or not node.op.gradient or most_elements(node) > _MOST_ELEMENTS:
        why = f"has over {_MOST_ELEMENTS:,} elements" if node and node.op.gradient else "its op has no rule"
        return Outcome(case, "skipped", case.problem or why)
    random = np.random.default_rng(seed)
    stored = Fixture(node, seed).sources
    leaves = {
        slot: tensor_from_bytes(values.tobytes(), source.type, source.ne)
        for slot, (source, values) in enumerate(zip(node._sources, stored, strict=False))
        if source and values is not None
    }
    sources = [leaves.get(slot) for slot in range(len(node._sources))]
    made = (
        with_sources(node, {node.src[0]: leaves[0]})
        if node.op.is_view
        else node.op(*sources, type=node.type, ne=node.ne, **node.params)
    )
    dy = random.uniform(-1, 1, node.ne[::-1]).astype(np.float32)
    gradients = {}
    cause = "no source of it has a gradient"
    for slot in (slot for slot, leaf in leaves.items() if leaf.type in FLOATS and leaf.layout.count):
        try:
            gradients[slot] = grad(made, leaves[slot], tensor(dy))
        except GraphError as error:
            cause = str(error)
            if "has no" not in cause:
                return Outcome(case, "failed", cause)
    if not gradients:
        return Outcome(case, "skipped", cause)
    try:
        graph = Graph(list(gradients.values()))
        plan = Plan(for_ggml(graph) if device.backend.is_real_ggml else graph, device.name, "allow")
        if plan.fallbacks:
            return Outcome(case, "refused", plan.fallbacks[0].verdict.reason)
        results = plan.run()
    except GraphError as error:
        return Outcome(case, "refused", str(error))
    except DeviceError as error:
        return Outcome(case, "crashed", str(error))
    errors = {
        slot: _error(node, stored, slot, dy, got, random)
        for slot, got in zip(gradients, results, strict=True)
    }
    slot = max(errors, key=errors.__getitem__)
    is_rounded = (
        any(each.type not in ("f32", *INTEGERS) for each in node.parents) or device.backend.is_real_ggml
    )
    limit = case.max_nmse or max(_IN_F32, node.op.tolerance * is_rounded)
    if errors[slot] <= limit:
        return Outcome(case, "passed", nmse=errors[slot])
    detail = f"the gradient of {node.op.sources[slot].rstrip('?')} has an NMSE of {errors[slot]:.2g}"
    return Outcome(case, "failed", detail, errors[slot])


def _result(node: Tensor, given: list[Array | None]) -> Array:
    if not node.op.is_view:
        return exact_values(node, given)[0]
    assert given[0] is not None
    wide = Layout("i64", node.ne, (2 * node.nb[0], 2 * node.nb[1], 2 * node.nb[2], 2 * node.nb[3]))
    return wide.array(given[0].reshape(-1).view(np.uint8), 2 * node.view_offs).view(np.float64).copy()


def _error(
    node: Tensor, stored: list[Array | None], slot: int, dy: Array, got: Array, random: np.random.Generator
) -> float:
    """Over the elements with the largest gradients and some others, unless they lie at a kink."""
    given = operands(node, stored)
    moving = given[slot] = np.array(given[slot], np.float64, order="C")
    flat, got = moving.reshape(-1), got.reshape(-1).astype(np.float64)
    step = 2.0**-17 if node.op.tolerance else 2.0**-8  # an exact op is straight, and may round to f32
    middle = _result(node, given).astype(np.float64)
    places = [*np.argsort(-np.abs(got))[: _MOVED // 4], *random.integers(flat.size, size=_MOVED)]
    slopes = {}
    for place in filter(lambda each: np.isfinite(flat[each]), places):
        before, sides = flat[place], []
        for move in (step, -step):
            flat[place] = before + move
            with np.errstate(invalid="ignore"):
                sides.append(np.nansum((_result(node, given) - middle) * dy) / move)
        flat[place] = before
        if abs(sides[0] - sides[1]) <= 1e-2 * max(map(abs, sides)) + 1e-6:
            slopes[place] = sum(sides) / 2
    wanted = np.array(list(slopes.values()))
    missed = float(np.square(got[list(slopes)] - wanted).sum())
    return missed / max(float(np.square(wanted).sum()), 1e-6) if np.isfinite(got).all() else np.inf
