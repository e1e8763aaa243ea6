"""A tensor with data keeps one right value through interrupts, threads, bad indices and borrowed memory."""

import inspect
import mmap
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.runtime.threads import in_turn
from support import INTERPRETER, TOKENS, python, write_gguf


def interrupted(work, line):
    """Whether the planner and the stores ran so many lines, after which KeyboardInterrupt is raised."""
    lines = count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("executable.py", "store.py", "faults.py")):
            return None
        # No signal is handled between the end of a `with` block and the release of its lock.
        is_with = (frame.f_code.co_filename, frame.f_lineno) in WITH_LINES
        if event == "line" and not is_with and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


WITH_LINES = {
    (module.__file__, number)
    for module in (gg.runtime.store, gg.planning.executable, gg.planning.bad_indices)
    for number, text in enumerate(inspect.getsourcelines(module)[0], 1)
    if text.lstrip().startswith("with ")
}


@pytest.mark.parametrize("change", ["add", "replace", "across a split", "assign"])
def test_an_interrupt_at_any_line_leaves_one_value(device, change):
    for line in count():
        total = gg.tensor_from_bytes(np.float32([1, 1]).tobytes(), "f32", [2])
        reads = [gg.plan(total * 1, device=where) for where in (device, "cpu")]
        effects, possible = {
            "add": ([gg.scale_bias_inplace(total, 1, 1)], [[1, 1], [2, 2]]),
            "replace": ([gg.cpy(gg.tensor([5.0, 6.0]), total)], [[1, 1], [5, 6]]),
            "across a split": (
                [gg.scale_bias_inplace(total, 1, 1), gg.cpy(gg.tensor([7]), gg.view_1d(total, 1))],
                [[1, 1], [2, 2], [7, 2]],
            ),
            "assign": ([], [[1, 1], [3, 4]]),
        }[change]
        plan = gg.plan([], device, "allow", effects)
        was_cut = interrupted(plan.run if effects else partial(total.assign, [3, 4]), line)
        there, here = (read.run().tolist() for read in reads)
        assert there == here == total.numpy().tolist() and here in possible, line
        if not was_cut:
            break
    assert line > 5 and here == possible[-1]


@pytest.fixture
def quick_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("is_mixed", [False, True], ids=["one device", "with the CPU"])
def test_threads_that_write_one_tensor_take_turns(device, is_mixed, quick_switches):
    runs = {"cpu-numba": 2000, INTERPRETER: 5}.get(device, 100)
    total = gg.tensor(np.zeros(2048))

    def work(where):
        plan = gg.plan(gg.scale_bias_inplace(total, 1, 1), device=where)
        results = [np.unique(plan.run()).item() for _ in range(runs)]
        assert len(np.unique(total.numpy())) == 1
        return results

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(work, [device, "cpu" if is_mixed else device] * 2))
    assert np.sort(seen, axis=None).tolist() == list(range(1, 4 * runs + 1))
    assert set(total.numpy()) == {4 * runs}


def test_threads_that_share_only_what_they_read_run_at_once():
    meeting = threading.Barrier(2, timeout=30)
    with ThreadPoolExecutor(2) as pool:
        met = pool.map(lambda own: in_turn(meeting.wait, {0, own}, {own}), [1, 2])
    assert sorted(met) == [0, 1]


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.parametrize(
    "borrow",
    [
        lambda base: gg.tensor(np.broadcast_to(base, (1, 2))),
        lambda base: gg.tensor(read_only(base)),
        lambda base: gg.tensor_from_bytes(memoryview(base).toreadonly(), "f32", [2]),
    ],
    ids=["broadcast", "view", "memoryview"],
)
@pytest.mark.parametrize("memory", [bytearray, lambda size: mmap.mmap(-1, size)], ids=["heap", "mapping"])
def test_a_read_only_view_of_writable_memory_is_copied(device, borrow, memory):
    base = np.frombuffer(memory(8), np.float32)
    base[:] = 1, 2
    plan = gg.plan(borrow(base) * 1, device=device)
    base[:] = 0
    assert plan.run().ravel().tolist() == [1, 2]


def test_a_tensor_made_from_an_output_keeps_its_value():
    plan = gg.plan(doubled := gg.new_tensor("f32", [2], "x") * 2)
    plan.launch(x=[1, 2])
    kept = gg.tensor(plan.output(doubled))
    plan.launch(x=[0, 0])
    assert kept.numpy().tolist() == [2, 4]


def save(path, value, size=4096):
    def fill(writer):
        writer.add_array("tokens", TOKENS)
        writer.add_tensor("w", np.full(size, value, np.float32))

    path.write_bytes(write_gguf(path.with_suffix(".new"), fill).read_bytes())  # in place
    return path


@pytest.mark.parametrize("change", [lambda path: save(path, 2), lambda path: os.truncate(path, 0)])
def test_a_file_that_is_changed_in_place_is_an_error(device, tmp_path, change):
    os.utime(path := save(tmp_path / "model.gguf", 1), (0, 0))
    file = gg.load_gguf(path)
    weights, runs = file.tensors["w"], gg.tensor([0.0])
    plan = gg.plan(weights * 1, device=device, effects=gg.scale_bias_inplace(runs, 1, 1))
    assert set(plan.run()) == {1}
    change(path)
    uses = [plan.run, plan.launch, weights.numpy, weights.tobytes, lambda: file.metadata["tokens"][0]]
    uses += [lambda: gg.compute(weights * 1, device=device), lambda: gg.compute(gg.neg_inplace(weights))]
    for use in uses:
        with pytest.raises(gg.GgufError, match=r"model\.gguf: the file was changed"):
            use()
    assert runs.numpy().tolist() == [1]
    weights.assign(np.full(4096, 3))
    assert set(plan.run()) == {3}


def test_a_tensor_that_was_written_no_longer_needs_its_file(device, tmp_path):
    weights = gg.load_gguf(path := save(tmp_path / "model.gguf", 1)).tensors["w"]
    gg.compute(gg.scale_inplace(weights, 3), device=device)
    os.truncate(path, 0)
    assert set(gg.compute(weights * 1)) == set(weights.numpy()) == {3}


def test_a_file_may_be_replaced_by_another(tmp_path):
    plan = gg.plan(gg.load_gguf(path := save(tmp_path / "model.gguf", 1)).tensors["w"] * 1)
    os.replace(save(tmp_path / "new.gguf", 2), path)
    assert set(plan.run()) == {1}


def test_any_mapped_file_is_watched(tmp_path):
    np.save(path := tmp_path / "weights.npy", np.ones(4096, np.float32))
    plan = gg.plan(gg.tensor(np.load(path, mmap_mode="r")[8:]) * 1)
    np.save(path, np.zeros(2, np.float32))
    with pytest.raises(gg.GraphError, match=r"weights\.npy: the file was changed"):
        plan.run()


CUT_IN_A_RUN = """
import mmap, os, sys
import ggmlops as gg

path = sys.argv[1]
with open(path, "rb") as file:
    unwatched = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
plan = gg.plan(gg.load_gguf(path).tensors["w"] * 1)
plan.run()
plan._executable._replays.insert(0, lambda: os.truncate(path, 0))
try:
    plan.run()
except gg.GgufError:
    print("GgufError", flush=True)
unwatched[-1]
"""


def test_a_file_that_is_cut_in_a_run_does_not_kill_the_process(tmp_path):
    done = python("-c", CUT_IN_A_RUN, save(tmp_path / "model.gguf", 1, 2**20), GGMLOPS_THREADS="2")
    assert done.stdout == "GgufError\n", done.stderr
    assert done.returncode == -signal.SIGBUS  # a fault in other memory is not hidden


@pytest.fixture
def spoilt(device):
    """A cache, and a plan whose launch has just missed it."""
    cache = gg.tensor(np.zeros((2, 1)))
    plan = gg.plan(
        [], device, effects=gg.set_rows(cache, gg.tensor([[5.0]]), gg.new_tensor("i32", [1], "row"))
    )
    plan.launch(row=[9])
    return cache, plan


def test_a_bad_index_is_raised_where_its_result_is_read(spoilt):
    cache, plan = spoilt
    with pytest.raises(gg.GraphError, match="index 9"):
        cache.numpy()
    plan.run(row=[1])
    assert cache.numpy().tolist() == [[0], [5]]


@pytest.mark.parametrize("finish", ["run", "wait", "output"])
def test_a_bad_index_reaches_another_plan_that_reads_its_result(spoilt, finish):
    reader = gg.plan(result := spoilt[0] * 1)
    reader.launch()
    with pytest.raises(gg.GraphError, match=r"index 9 .* in an earlier launch"):
        getattr(reader, finish)(*[result] * (finish == "output"))
    assert reader.run().tolist() == [[0], [0]]


def test_a_run_does_not_start_on_a_spoilt_tensor(spoilt):
    cache, plan = spoilt
    with pytest.raises(gg.GraphError, match=r"index 9 .* in an earlier launch"):
        plan.run(row=[1])
    assert cache.numpy().tolist() == [[0], [0]]


def test_a_bad_index_ends_with_what_it_spoilt(spoilt, device):
    cache, plan = spoilt
    cache.assign([[1], [2]])
    plan.run(row=[1])
    look_up = gg.plan(gg.get_rows(cache, gg.new_tensor("i32", [1], "row")), device)
    look_up.launch(row=[9])
    assert cache.numpy().tolist() == [[1], [5]]
    assert look_up.run(row=[0]).tolist() == [[1]]


def test_a_bad_index_outlives_its_plan():
    cache = gg.tensor(np.zeros((2, 1)))
    gg.plan([], effects=gg.set_rows(cache, gg.tensor([[5.0]]), gg.tensor([9]))).launch()
    with pytest.raises(gg.GraphError, match="index 9"):
        cache.tobytes()
