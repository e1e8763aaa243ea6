"""What random graphs are made of. Each step takes the graph so far and a float node of it, and adds to them.

A step need not check its shapes: what a builder refuses is drawn again.
"""

import numpy as np

import ggmlops as gg
from ggmlops.core.types import WRITTEN

SMOOTH = ("abs", "neg", "relu", "tanh", "sigmoid", "silu", "elu", "softplus", "sqr", "sin", "cos")
SMOOTH += ("gelu", "gelu_erf", "gelu_quick", "exp", "expm1")
JUMPING = ("step", "sgn", "floor", "ceil", "round", "trunc")
WEIGHTS = ("f32", "f16", "bf16", "q8_0", "q4_0", "q5_1", "iq4_nl")
STEPS = {}


def step(family):
    def add(function):
        STEPS.setdefault(family, []).append(function)
        return function

    return add


@step("elementwise")
def function(g, a):
    return g.builder(g.favourite(*SMOOTH))(a)


@step("elementwise")
def arithmetic(g, a):
    return g.builder(g.favourite("add", "sub", "mul"))(a, g.like(g.divisors(a.ne), near=a))


@step("elementwise")
def scale(g, a):
    return g.builder("scale_bias")(a, g.choose(-1, 0.5, 2), g.choose(0, 1))


@step("functions")
def jump(g, a):
    return g.builder(g.favourite(*JUMPING))(a)


@step("functions")
def piecewise(g, a):
    return g.favourite(
        lambda: g.builder("clamp")(a, -0.5, 0.75),
        lambda: gg.leaky_relu(a, 0.1, g.chance(0.3)),
        lambda: gg.hardswish(a),
        lambda: gg.hardsigmoid(a),
        lambda: g.builder("fill")(a, 0.5),
    )()


@step("functions")
def of_a_positive(g, a):
    positive = gg.abs(a) + 0.5
    name = g.favourite("div", "sqrt", "log")
    return g.builder(name)(g.like(a.ne), positive) if name == "div" else g.builder(name)(positive)


@step("functions")
def gated(g, a):
    name = g.favourite("swiglu", "geglu", "reglu")
    return getattr(gg, name)(a) if g.chance(0.4) else getattr(gg, f"{name}_split")(a, g.like(a.ne, a.type))


@step("views")
def permuted(g, a):
    return gg.transpose(a) if g.chance(0.5) else gg.permute(a, *g.dice.sample(range(4), 4))


@step("views")
def window(g, a):
    ne = [g.dice.randint(1, n) if g.chance(0.4) else n for n in a.ne]
    offset = sum(g.dice.randint(0, n - part) * nb for n, part, nb in zip(a.ne, ne, a.nb, strict=True))
    return gg.view_4d(a, *ne, *a.nb[1:], offset)


@step("views")
def reshaped(g, a):
    ne = g.dice.sample(a.ne, 4)
    return gg.reshape(a, ne if g.chance(0.5) else [ne[0] * ne[1], *ne[2:]])


@step("copies")
def packed(g, a):
    return gg.cont(a) if g.chance(0.7) else gg.cont_2d(a, a.ne[1], a.layout.count // a.ne[1])


@step("copies")
def cast(g, a):
    return gg.cast(a, g.narrow if a.type == "f32" else "f32")


@step("copies")
def copy(g, a):
    return gg.cpy(a, g.like(a.ne if g.chance(0.7) else g.dice.sample(a.ne, 4), near=a))


@step("copies")
def through_integers(g, a):
    """opencl and sycl-dpctl fall back for these."""
    return gg.cpy(gg.cast(a, "i32"), g.like(a.ne, near=a))


@step("copies")
def through_blocks(g, a):
    blocks = gg.cast(g.in_blocks(a), g.favourite(*WRITTEN))
    return gg.cast(blocks, "f32") if g.chance(0.5) else gg.mul_mat(blocks, g.like([blocks.ne[0], g.size()]))


@step("moves")
def pad(g, a):
    pads = [g.choose(0, 0, 1, 2) for _ in range(g.choose(4, 4, 8))]
    return gg.pad_ext_circular(a, *pads) if g.chance(0.4) else gg.pad_ext(a, *pads)


@step("moves")
def roll(g, a):
    return gg.roll(a, *(g.dice.randrange(n) * g.chance(0.5) for n in a.ne))


@step("moves")
def repeat(g, a):
    return gg.repeat(a, [n * g.choose(1, 1, 2) if n > 1 else g.choose(1, 1, g.size()) for n in a.ne])


@step("moves")
def concat(g, a):
    axis = g.dice.randrange(4)
    return gg.concat(a, g.like([g.size() if k == axis else n for k, n in enumerate(a.ne)], a.type), axis)


@step("moves")
def rearranged(g, a):
    return g.favourite(
        lambda: gg.pad_reflect_1d(a, 1, a.ne[0] // 2),
        lambda: gg.win_unpart(gg.win_part(a, 2), a.ne[1], a.ne[2], 2),
        lambda: gg.tri(a, "lower_diag"),
        lambda: gg.diag(g.like([a.ne[0]], near=a)),
    )()


@step("rows")
def get_rows(g, a):
    table = a if g.chance(0.7) else g.weights([a.ne[0], g.size()])
    rows = g.random.integers(table.ne[1], size=(*table.ne[:1:-1], g.size()))
    return gg.get_rows(table, g.leaf(rows, "i32"))


@step("rows")
def set_rows(g, a):
    count = a.ne[1] if g.chance(0.5) else g.dice.randint(1, a.ne[1])
    rows = g.leaf(g.random.permutation(a.ne[1])[:count], g.favourite("i32", "i64"))
    return gg.set_rows(a, g.like([a.ne[0], count, *a.ne[2:]], near=a), rows)


@step("rows")
def scatter_onto_itself(g, a):
    return gg.set_rows(a, a, g.leaf(g.random.permutation(a.ne[1]), "i32"))


@step("rows")
def indices_that_scatter_themselves(g, a):
    count = a.ne[1]
    order = g.leaf(g.random.permutation(count)[:, None], "i32")
    rows = gg.set_rows(order, g.leaf(g.random.permutation(count)[:, None], "i32"), gg.reshape(order, [count]))
    return gg.set_rows(a, g.like(a.ne, near=a), gg.reshape(rows, [count]))


@step("rows")
def patch(g, a):
    ne = a.ne if g.chance(0.3) else [g.dice.randint(1, n) for n in a.ne]
    return g.builder(g.favourite("set", "acc"))(a, g.like(ne, near=a), *gg.dup_tensor(a).nb[1:], 0)


@step("norms")
def norm(g, a):
    normed = g.builder(g.favourite("norm", "rms_norm", "l2_norm"))(a, 1e-3)
    return normed * g.like(a.ne[:1]) if g.chance(0.3) else normed


@step("norms")
def group_norm(g, a):
    return g.builder("group_norm")(a, g.dice.randint(1, a.ne[2]), 1e-3)


@step("norms")
def soft_max(g, a):
    return g.builder("soft_max_ext")(a, g.mask(a.ne[:2], near=a), 0.5)


@step("sums")
def reduction(g, a):
    return g.favourite(gg.sum_rows, gg.mean, gg.sum, gg.cumsum)(a)


@step("sums")
def repeat_back(g, a):
    return gg.repeat_back(a, g.divisors(a.ne))


@step("sums")
def ranks(g, a):
    found = g.favourite(gg.argsort, gg.argmax, lambda a: gg.top_k(a, g.dice.randint(1, a.ne[0])))(a)
    return gg.get_rows(g.like([g.size(), a.ne[0]]), gg.cont_1d(found, found.layout.count))


@step("products")
def product(g, a):
    return gg.mul_mat(g.like([a.ne[0], g.size(), *g.divisors(a.ne[2:])], near=a), a)


@step("products")
def layer(g, a):
    a = g.in_blocks(a)
    ne = [a.ne[0], g.size()]
    result = gg.mul_mat(g.weights(ne), a)
    return gg.silu(result) * gg.mul_mat(g.weights(ne), a) if g.chance(0.25) else result


@step("products")
def experts(g, a):
    a = g.in_blocks(a)
    chosen = g.leaf(g.random.integers(3, size=(a.ne[2], a.ne[1])), "i32")
    return gg.mul_mat_id(g.weights([a.ne[0], g.size(), 3]), a, chosen)


@step("products")
def out_prod(g, a):
    return gg.out_prod(a, g.like([g.size(), *a.ne[1:]], near=a))


@step("attention")
def attention(g, q):
    ne = [q.ne[0], g.size(), *g.divisors(q.ne[2:3]), q.ne[3]]
    type = g.favourite("f32", "f16")
    k = g.like(ne, type, near=q)
    return gg.flash_attn_ext(q, k, g.like(ne, type, near=k), g.mask([ne[1], q.ne[1]]), q.ne[0] ** -0.5)


@step("attention")
def attention_over_a_cache(g, q):
    width, count, _, batch = q.ne
    keys = count + g.size()
    type = g.favourite("f16", "q8_0") if width % 32 == 0 else "f16"
    cache = g.leaf(g.noise([width, keys, 1, batch]), type)
    rows = g.leaf(g.random.permutation(keys)[:count], "i64")
    cache = gg.set_rows(cache, g.like([width, count, 1, batch]), rows)
    return gg.flash_attn_ext(q, cache, cache, g.mask([keys, count]), width**-0.5)


@step("attention")
def rope(g, a):
    positions = g.leaf(g.random.integers(40, size=a.ne[2]), "i32")
    return g.builder("rope")(a, positions, a.ne[0] // 2 * 2, g.favourite("normal", "neox"))


@step("images")
def pool(g, a):
    how = g.favourite("max", "avg")
    return gg.pool_2d(a, how, 2, 2, 1, 2, 1, 1) if g.chance(0.5) else gg.pool_1d(a, how, 2, 2)


@step("images")
def convolution(g, a):
    return g.favourite(
        lambda: gg.conv_2d_direct(g.like([3, 3, a.ne[2], g.size()]), a, 1, 1, 1, 1),
        lambda: gg.conv_2d_dw_direct(g.like([3, 3, 1, a.ne[2]]), a, 1, 1, 1, 1),
        lambda: gg.conv_1d(g.like([3, a.ne[1], g.size()], "f16"), a, 1, 1),
        lambda: gg.ssm_conv(a, g.like([2, a.ne[1]])),
    )()


@step("images")
def resized(g, a):
    return gg.interpolate(a, g.size(), g.size(), *a.ne[2:], g.favourite("nearest", "bilinear"))


@step("training")
def gradient(g, a):
    other = g.like(a.ne, a.type, near=a)
    return g.favourite(
        lambda: gg.silu_back(a, other),
        lambda: gg.rms_norm_back(a, other, 1e-3),
        lambda: g.builder("soft_max_ext_back")(a, other),
    )()


@step("training")
def optimiser(g, a):
    gradient = g.like(a.ne, a.type, near=a)
    if g.chance(0.5):
        return gg.opt_step_sgd(a, gradient, g.leaf([0.5, 0.25], "f32"))
    moments = g.like(a.ne, a.type), g.leaf(np.abs(g.noise(a.ne)) + 0.1, a.type)
    return gg.opt_step_adamw(a, gradient, *moments, g.leaf([0.5, 0.9, 0.8, 1e-3, 0.1, 2, 3], "f32"))
