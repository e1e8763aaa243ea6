"""Real weights, through `from_torch`. CI takes the first; `-m large` takes them all, on each backend."""

import pytest

import ggmlops as gg
from imported_models import MODELS, loaded
from torch_models import in_real_ggml, in_torch, worst


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.model if x == "minilm" else pytest.mark.large) for x in MODELS]
)
def test_on_the_cpu_and_as_c_in_real_ggml(name, libggml, tmp_path):
    model, inputs = loaded(name)
    graph, wanted = gg.from_torch(model, (), inputs), in_torch(model, inputs)
    errors = [
        worst(results, wanted)
        for results in (gg.compute(graph, inputs), in_real_ggml(graph, inputs, tmp_path, libggml))
    ]
    print(name, *errors)
    assert errors[0] < 1e-6 and errors[1] < 1e-4


@pytest.mark.large
@pytest.mark.parametrize("name", MODELS)
def test_on_each_accelerator(name, accelerator):
    if accelerator.endswith("interpreter"):
        pytest.skip("too large to interpret")
    model, inputs = loaded(name)
    plan = gg.plan(gg.from_torch(model, (), inputs), accelerator, fallback="allow")
    error = worst(plan.run(inputs), in_torch(model, inputs))
    print(name, accelerator, error)
    assert error < 1e-6 and {each.node.op.name for each in plan.fallbacks} <= {"CPY"}
