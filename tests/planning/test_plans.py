"""Plans: inputs and outputs, placement, and memory."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.runtime.discovery import open_device
from support import backend_of, iota, need_device, need_module


def inputs(names, *ne):
    return [gg.new_tensor("f32", ne, name) for name in names]


def refused(x):
    """`x` again, through a node that the pull requests leave to the CPU."""
    return gg.cast(gg.repeat_back(gg.cast(x, "f16"), x), "f32")


def test_run_returns_new_arrays_in_the_form_of_the_outputs(device):
    (x,) = inputs("x", 2)
    single = gg.plan(2 * x, device=device)
    first, second = single.run(x=[1, 2]), single.run({x: [3, 4]})
    assert (first.tolist(), second.tolist(), first.dtype) == ([2, 4], [6, 8], np.float32)
    assert first.flags.writeable
    assert [each.tolist() for each in gg.compute([2 * x], {"x": [1, 2]}, device=device)] == [[2, 4]]


def test_any_node_can_be_an_output(device):
    (x,), data = inputs("x", 2, 2), iota(3)
    outputs = [
        x,
        gg.transpose(x),
        data,
        gg.view_1d(data, 2, 4),
        x,
        gg.view_2d(data, 3, 2, 0),
        gg.tensor(2.0) * 3,
    ]
    results = gg.compute(outputs, {x: [[1, 2], [3, 4]]}, device=device)
    assert [each.tolist() for each in results] == [
        *([[1, 2], [3, 4]], [[1, 3], [2, 4]], [0, 1, 2], [1, 2], [[1, 2], [3, 4]]),
        *([[0, 1, 2], [0, 1, 2]], 6),
    ]


def test_an_input_left_out_keeps_its_value(device):
    x, y = inputs("xy", 2)
    plan = gg.plan(refused(gg.scale_inplace(x, 2) + y), device=device, fallback="allow")
    given = np.array([1, 2], np.float32)
    assert plan.run(x=given, y=[10, 10]).tolist() == [12, 14]
    assert given.tolist() == [1, 2]
    given[:] = 99
    assert plan.run().tolist() == [12, 14]
    assert plan.run(y=[0, 0]).tolist() == [2, 4]


def test_an_input_that_is_wholly_overwritten_needs_no_value(device):
    x, target = inputs(["x", "target"], 2)
    assert gg.compute(gg.cpy(x, target), {x: [1, 2]}, device=device).tolist() == [1, 2]


def test_inputs_may_have_any_name():
    a, b = inputs(["inputs", "self"], 1)
    assert gg.plan(a + b).run(inputs=[1], self=[2]).tolist() == [3]


@pytest.mark.parametrize("good", [np.array, "torch"])
def test_a_refused_launch_changes_no_input(device, good):
    x, y = inputs("xy", 2)
    plan = gg.plan(x + y, device=device)
    plan.run(x=[1, 2], y=[10, 20])
    make = need_module("torch").tensor if good == "torch" else good
    with pytest.raises(gg.GraphError, match="'y'"):
        plan.run(x=make([5.0, 5.0]), y=[1, 2, 3])
    assert plan.run().tolist() == [11, 22]


def test_outputs_can_be_fed_back_crosswise(device):
    x, y = inputs("xy", 2)
    plan = gg.plan([x, y], device=device)
    plan.run(x=[1, 2], y=[3, 4])
    assert [each.tolist() for each in plan.run(x=plan.output(y), y=plan.output(x))] == [[3, 4], [1, 2]]


def test_launch_wait_and_output(device):
    (x,) = inputs("x", 3, 2)
    y = gg.transpose(x + 1)
    plan = gg.plan(y, device=device)
    with pytest.raises(gg.GraphError, match="not been launched"):
        plan.output(y)
    plan.launch(x=[[1, 2, 3], [4, 5, 6]])
    plan.wait()
    result = plan.output(y)
    assert type(result).__module__ == ("torch" if backend_of(device) == "cuda-torch" else "numpy")
    with pytest.raises(gg.GraphError, match="not an output"):
        plan.output(x)
    del plan
    gc.collect()
    assert result.tolist() == [[2, 5], [3, 6], [4, 7]]


def test_output_on_the_cpu_is_no_copy():
    y = iota(3) + 1
    plan = gg.plan(y)
    plan.launch()
    assert np.shares_memory(plan.output(y), plan.output(y))


def test_torch_inputs(device):
    torch, (x,) = need_module("torch"), inputs("x", 2, 2)
    plan = gg.plan(x * 2, device=device)
    place = "cuda" if device == "cuda-torch" else "cpu"
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        data = torch.tensor([[1, 2], [3, 4]], dtype=dtype, device=place, requires_grad=True).T
        assert plan.run(x=data).tolist() == [[2, 6], [4, 8]]


X, Y = inputs("xy", 3, 2)
GOOD = np.zeros((2, 3))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda plan: plan.run(x=GOOD), "never set: <tensor 'y'"),
        (lambda plan: plan.run(x=GOOD, yy=GOOD), "did you mean 'y'"),
        (lambda plan: plan.run(x=GOOD, y=GOOD.T), r"'y'.*\(2, 3\), got \(3, 2\).*reversed"),
        (lambda plan: plan.run(x=GOOD, y=0), r"got \(\)"),
        (lambda plan: plan.run(x=GOOD, y=None), "real numbers"),
        (lambda plan: plan.run(GOOD), "must map tensors or names"),
        (lambda plan: plan.run({X: GOOD}, x=GOOD, y=GOOD), "twice"),
        (lambda plan: plan.run({iota(3): GOOD}), "assign"),
        (lambda plan: plan.device_of(X + Y), "not in this plan"),
        (lambda _: gg.plan(X + gg.new_tensor("f32", [3], "x")), "two inputs are named 'x'"),
        (lambda _: gg.plan(GOOD), "outputs must be a Tensor"),
        (lambda _: gg.plan(X, effects=[None]), "effects must be a Tensor"),
        (lambda _: gg.plan(X, fallback="warning"), "did you mean 'warn'"),
        (lambda _: gg.compute(gg.new_tensor("i32", [1], "i"), {"i": [0.5]}), "cannot hold the value 0.5"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(gg.GraphError, match=words):
        call(gg.plan(X + Y))


@pytest.mark.parametrize(
    ("name", "words"), [("cpu-nunba", "did you mean 'cpu-numba'"), ("cpu:7", "cpu-numba:7"), (None, "None")]
)
def test_unknown_devices(name, words):
    with pytest.raises(gg.DeviceError, match=words):
        gg.plan(X, device=name)


def test_one_warning_says_which_ops_why_and_how_many_bytes(gated):
    (x,) = inputs("x", 256)
    with pytest.warns(gg.FallbackWarning) as caught:
        plan = gg.plan(refused(refused(x)), device=gated)
        plan.run(x=np.ones(256))
    (warning,) = [each for each in caught if each.category is gg.FallbackWarning]
    assert warning.filename == __file__
    for words in (
        "2 of 6 nodes",
        "2 x REPEAT_BACK to cpu-numba",
        plan.fallbacks[0].verdict.reason,
        "2.0 KiB",
    ):
        assert words in str(warning.message)
    assert all(words in str(plan) for words in ("REPEAT_BACK", "splits: 5", "memory on cpu-numba"))


def test_no_warning_without_a_fallback_or_when_allowed(gated):
    with warnings.catch_warnings():
        warnings.simplefilter("error", gg.FallbackWarning)
        assert not gg.plan(X + Y, device=gated).fallbacks
        assert not gg.plan(refused(X)).fallbacks
        assert gg.plan(refused(X), device=gated, fallback="allow").fallbacks


def test_a_list_of_devices_goes_by_priority():
    devices = [need_device(name) for name in ("opencl", "sycl-dpctl", "cuda-torch")]
    doubled = iota(4) * 2
    summed = gg.repeat_back(doubled, [2])
    wrapped = gg.pad_circular(summed, 2)
    last = gg.repeat_back(gg.cast(wrapped, "f16"), [1])
    plan = gg.plan(last, device=devices, fallback="allow")
    homes = [plan.device_of(node) for node in (doubled, summed, wrapped, last)]
    assert homes == ["opencl", "sycl-dpctl", "cuda-torch", "cpu-numba"]
    assert plan.run().tolist() == [24]
    assert gg.plan(doubled, device=["cpu", *devices]).device_of(doubled) == "cpu-numba"


@pytest.mark.parametrize("choice", ["auto", ["auto"], ["auto", "cpu"]])
def test_auto_takes_a_gpu_or_else_the_cpu(choice):
    gpus, node = {info.backend for info in gg.devices() if info.kind == "gpu"}, X + Y
    assert gg.plan(node, device=choice).device_of(node) in (gpus or {"cpu-numba"})


def test_every_listed_device_opens_by_its_name():
    found = gg.devices()
    assert "cpu-numba" in [info.name for info in found]
    for info in found:
        assert gg.compute(iota(2) + 1, device=info).tolist() == [1, 2]


def test_a_view_crosses_a_split(device):
    column = gg.view_2d(iota(3, 2) * 2, 1, 2, 12, 4)
    node = gg.transpose(gg.pad_circular(column, 1)) + 1
    assert gg.compute(node, device=device, fallback="allow").tolist() == [[3, 9], [3, 9]]


def test_an_in_place_op_crosses_a_split(device):
    """On opencl and sycl-dpctl the CPU writes the middle of what the device wrote before and after."""
    whole = iota(4) * 10
    middle = gg.cpy(gg.tensor([1, 2]), gg.view_1d(whole, 2, 4))
    outputs = [middle, gg.scale_inplace(whole, 2), gg.pad_circular(whole, 1)]
    plan = gg.plan(outputs, device=device, fallback="allow")
    for _ in range(2):
        assert [each.tolist() for each in plan.run()] == [[2, 4], [0, 2, 4, 60], [0, 2, 4, 60, 0]]


def test_sources_run_left_to_right(device):
    x = iota(2) + 1
    before, after = x * 1, x * 1
    node = before + (gg.scale_inplace(x, 10) + after)
    assert gg.compute(node, device=device).tolist() == [21, 42]


def test_an_in_place_op_may_read_what_it_overwrites(device):
    n, row, square = 3000, iota(3000), iota(40, 40)
    shifted = gg.cpy(gg.view_1d(row, n - 1), gg.view_1d(row, n - 1, 4))
    gg.compute([shifted, gg.add_inplace(square, gg.transpose(square))], device=device)
    assert row.numpy().tolist() == [0, *range(n - 1)]
    values = np.arange(1600).reshape(40, 40)
    assert square.numpy().tolist() == (values + values.T).tolist()
    x = gg.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert gg.compute(gg.mul_inplace(x, gg.view_1d(x, 1, 4)), device=device).tolist() == [[2, 4], [6, 8]]


def test_too_large_is_refused_before_any_allocation(device, monkeypatch):
    opened = open_device(device)
    for each in (opened, open_device("cpu")):
        monkeypatch.setattr(each, "allocate", lambda nbytes: pytest.fail("allocated"))
    huge = gg.new_tensor("f32", [2**24, 2**24])
    limits = opened.info.capabilities
    half = gg.new_tensor("i8", [limits.largest_buffer // 2])
    many = [[gg.dup(half) for _ in range(limits.memory // half.ne[0])]] if device != "webgpu" else []
    for outputs in (huge, huge * 2, *many):  # WebGPU does not tell its memory
        with pytest.raises(gg.DeviceError, match=r"[GT]iB"):
            gg.plan(outputs, device=device)


def test_a_long_chain_reuses_memory():
    (x,) = (node,) = inputs("x", 256)
    for _ in range(5000):  # far past Python's limit on recursion
        node = node + 1
    plan = gg.plan(node)
    assert plan.run({x: np.zeros(256)}).tolist() == [5000] * 256
    assert "arena 3.0 KiB" in str(plan)


def test_threads_may_share_plans_and_devices(device):
    (x,) = inputs("x", 300)
    shared = gg.plan(x * 2 + x, device=device)

    def work(number):
        plan = shared if number % 2 else gg.plan(x * 2 + x, device=device)
        return all(
            (plan.run(x=np.full(300, number + step)) == 3 * (number + step)).all() for step in range(5)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))
