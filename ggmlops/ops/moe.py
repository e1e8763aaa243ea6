"""MUL_MAT_ID: the product with chosen experts, in a mixture of them."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from .. import ops
from ..core.descriptors import Draft, Op, Result, SourceGradients, registry, require, require_type
from ..core.tensor import Tensor
from ..core.types import FLOATS, QUANTISED, Array
from .common.gradients import gradient_of, shaped, untiled, wide
from .common.samples import permuted, unlisted, windowed
from .leaves import new_tensor, tensor
from .matmul import MUL_MAT, divides, rounded_to_weights, unless_transposed

__all__ = ["mul_mat_id"]


def _infer_experts(draft: Draft) -> Result:
    a, b, ids = draft.src
    require_type("as", a.type, FLOATS + QUANTISED)
    require_type("b", b.type, FLOATS)
    require_type("ids", ids.type, ["i32"])
    require(a.ne[3] == 1, f"as must have ne [K,M,E], got {a.layout}")
    require(ids.ne[2:] == (1, 1), f"ids must have ne [U,T], got {ids.layout}")
    used, tokens = ids.ne[:2]
    k = a.ne[0]
    fits = (b.ne[0], *b.ne[2:]) == (k, tokens, 1) and divides(b.ne[1], used)
    require(fits, f"b must have ne [{k},R,{tokens}], where R divides {used}, got {b.layout}")
    require(a.ne[2] or not used * tokens, f"as has no experts to choose from: {a.layout}")
    return Result("f32", (a.ne[1], used, tokens))


def _reference_experts(node: Tensor, a: Array, b: Array, ids: Array) -> Array:
    result = np.zeros(node.ne[::-1])
    for expert, matrix in enumerate(a[0]):
        tokens, slots = np.nonzero(ids[0, 0] == expert)
        result[0, tokens, slots] = b[0, tokens, slots % b.shape[2]] @ matrix.T
    return result


def _draw_experts(node: Tensor, random: np.random.Generator) -> dict[int, Array]:
    """Distinct for each token where they can be, as a router's are: some of ggml's kernels count on it."""
    used, tokens = node.src[2].ne[:2]
    experts = max(node.src[0].ne[2], 1)
    choices = np.tile(np.arange(max(experts, used)) % experts, (tokens, 1))
    return {2: random.permuted(choices, axis=1)[:, :used]}


def _layer(type: str, k: int, m: int, experts: int, used: int, tokens: int, rows: int = 1) -> Tensor:
    ids = new_tensor("i32", [used, tokens])
    return mul_mat_id(new_tensor(type, [k, m, experts]), new_tensor("f32", [k, rows, tokens]), ids)


def _expert_samples() -> Iterator[Tensor]:
    for type in ("f16", "q8_0"):
        yield from (_layer(type, 96, 37, 5, 2, tokens, rows) for tokens, rows in ((1, 1), (3, 2), (19, 1)))
    yield _layer("iq4_nl", 64, 5, 4, 2, 1)
    yield _layer("f32", 33, 2, 3, 4, 70, 2)  # more pairs than are counted together
    for tokens in (2, 19):
        b = windowed("f16", [40, 2, tokens])
        ids = permuted("i32", [2, tokens])
        yield mul_mat_id(windowed("bf16", [40, 21, 3]), b, ids, prec_src="f32")
    crowded = tensor(np.full((20, 2), 6), "i32")  # one expert has several bands, and the rest none
    yield mul_mat_id(new_tensor("f16", [96, 37, 8]), new_tensor("f32", [96, 2, 20]), crowded)
    for type, tokens in product(("f16", "q8_0", "iq4_nl"), (2, 19)):
        some = tensor(np.resize([-1, -1, 3, -1, 0, 4], (tokens, 2)), "i32")
        yield mul_mat_id(new_tensor(type, [96, 37, 5]), new_tensor("f32", [96, 1, tokens]), some)
    yield from (_layer("f32", k, 3, 4, 2, tokens) for k, tokens in ((0, 2), (8, 0)))


MUL_MAT_ID = registry.add(
    Op(
        "MUL_MAT_ID",
        "Each token's rows in b [K,R,T] times the matrices in as [K,M,E] that ids [U,T] names: f32 [M,U,T].",
        ("as", "b", "ids"),
        _infer_experts,
        _reference_experts,
        _expert_samples,
        params=tuple(param for param in MUL_MAT.params if param.name != "hint"),
        types=(*FLOATS, *QUANTISED, "i32"),
        tolerance=5e-4,
        draw=_draw_experts,
        unread=lambda node, a, b, ids: {0: unlisted(a.shape[1], ids.ravel())[:, None, None]},
        rounds=rounded_to_weights,
        beyond_ggml=unless_transposed,
        benchmarks=lambda: [
            _layer(type, 2048, 768, 32, 8, tokens) for type in ("f16", "q4_K") for tokens in (1, 256)
        ],
        touches=lambda node: {0: node.src[2].layout.count / max(node.src[0].ne[2], 1)},
        fault=lambda node, index: f"the index {index} is outside the {node.src[0].ne[2]} experts of as",
    )
)


def mul_mat_id(
    as_: Tensor, b: Tensor, ids: Tensor, *, prec_acc: str = "default", prec_src: str = "default"
) -> Tensor:
    """`y[:,u,t] = as_[:,:,ids[u,t]] @ b[:, u % R, t]`, for `as_` `[K,M,E]` and `b` `[K,R,T]`: f32 `[M,U,T]`.

    Types and precision are as in `mul_mat`. The index -1 gives a row of zeros. Any other that names no
    expert reads nothing outside `as_`: the plan raises a GraphError when it is waited for or is read.
    """
    return MUL_MAT_ID(as_, b, ids, prec_acc=prec_acc, prec_src=prec_src)


@gradient_of("MUL_MAT_ID")
def _gradient(node: Tensor, dy: Tensor) -> SourceGradients:
    experts, b, ids = node.src
    k, m, count, _ = experts.ne
    uses = ids.layout.count

    def of_experts() -> Tensor:
        chosen = ops.repeat(ops.cast(shaped(ids, 1, uses), "f32"), [1, uses, count])
        is_chosen = 1 - ops.step(ops.abs(chosen - shaped(ops.arange(0, count), 1, 1, count)))
        rows = shaped(ops.repeat(b, [k, *ids.ne[:2]]), k, uses)
        return ops.out_prod(rows, ops.repeat(shaped(dy, m, uses), [m, uses, count]) * is_chosen)

    # Blocks cannot be turned, so this one node's experts are decoded, for as long as the product takes.
    turned = ops.transpose(wide(experts) if experts.type in QUANTISED else experts)
    return of_experts, untiled(mul_mat_id(turned, dy, ids, prec_src="f32"), b.ne), None
