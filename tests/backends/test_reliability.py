"""What goes wrong in long-lived programs: forks, leaks, huge graphs, and failing devices and caches."""

import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.core.graph import in_order
from ggmlops.planning.arena import Block, lay_out
from ggmlops.runtime.discovery import open_device
from plugin_backend import Plugin, right
from support import INTERPRETER, backend_of, need_device, need_module, python

CHILDREN = """
import multiprocessing, sys, threading
import numpy as np
import ggmlops as gg

device = sys.argv[1]
x = gg.new_tensor("f32", [2**10 if "interpreter" in device else 2**18], "x")

def attempt(which):
    try:
        plan = inherited if which == "inherited" else gg.plan(x * 2, device=which)
        return "right" if (plan.run(x=np.full(x.shape, 3)) == 6).all() else "wrong"
    except gg.DeviceError as error:
        return "refused" if "spawn" in str(error) else str(error)

def keep_running():
    while not done.is_set():
        inherited.run()

if __name__ == "__main__":
    inherited, done = gg.plan(x * 2, device=device), threading.Event()
    attempt("inherited")
    (busy := threading.Thread(target=keep_running)).start()  # so that the fork finds locks taken
    try:
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(*pool.map_async(attempt, ["inherited", device, "cpu"]).get(60))
    finally:
        done.set()
        busy.join()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply_async(attempt, [device]).get(120), attempt("inherited"))
"""
LEAVING = """
import os, signal, sys
import ggmlops as gg
plan = gg.plan(gg.tensor([1.0]) * 2, device=sys.argv[1])
plan.run()
if not (child := os.fork()):
    signal.alarm(30)
    sys.exit()
print(os.waitpid(child, 0)[1], plan.run()[0])
"""
DOUBLE = """
import sys, ggmlops as gg
for device in (sys.argv[1], "cpu"):
    try:
        print(gg.compute(gg.tensor([1.0, 2.0]) * 2, device=device).tolist())
    except gg.DeviceError as error:
        print("DeviceError", repr(str(error)))
"""


def assert_usable(device):
    assert gg.compute(gg.tensor([1.0, 2.0]) * 2, device=device, fallback="error").tolist() == [2, 4]


@pytest.mark.slow
def test_children_are_right_or_say_why_not(device, tmp_path):
    (tmp_path / "children.py").write_text(CHILDREN)
    done = python(tmp_path / "children.py", device)
    forked = "right" if device == "cpu-numba" else "refused"
    assert done.stdout.split() == [forked, forked, "right", "right", "right"], done.stderr


@pytest.mark.slow
def test_a_forked_child_may_exit_as_usual(device, tmp_path):
    (tmp_path / "leaving.py").write_text(LEAVING)
    done = python(tmp_path / "leaving.py", device)
    assert done.stdout.split() == ["0", "2.0"], done.stderr


def test_threads_may_compile_and_run_large_plans_at_once(device):
    size = 2**10 if device == INTERPRETER else 2**18
    builders = {gg.neg: -4, gg.sqr: 16, gg.sqrt: 2, gg.step: 1}

    def work(builder):
        plan = gg.plan(builder(gg.tensor(np.full(size, 4.0))), device=device, fallback="error")
        return {value for _ in range(10) for value in np.unique(plan.run())}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, builders)) == [{value} for value in builders.values()]


def memory_in_use(device):
    """Resident bytes, which are a CPU device's memory too, plus those that torch holds on a GPU."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident + (need_module("torch").cuda.memory_allocated() if device == "cuda-torch" else 0)


@pytest.mark.slow
def test_replays_leak_nothing(device):
    x, rows = gg.new_tensor("f32", [256, 4], "x"), gg.tensor([3, 1])
    plan, values = gg.plan(gg.get_rows(x, rows), device=device), np.ones((4, 256), np.float32)
    for _ in range(50):
        plan.run(x=values)
    before = memory_in_use(device)
    for _ in range({INTERPRETER: 200, "webgpu": 2000}.get(device, 10_000)):
        plan.run(x=values)
    assert memory_in_use(device) - before < 2**20


@pytest.mark.slow
def test_dropped_plans_leak_nothing(device):
    size, count = (2**12, 100) if device == INTERPRETER else (2**14, 1000)

    def make_and_drop(number):
        plan = gg.plan(gg.tensor(np.full(size + 16 * number, 1.0)) * number, device=device)
        assert plan.run()[0] == number
        return weakref.ref(plan)

    for number in range(count, count + 50):
        make_and_drop(number)
    before = memory_in_use(device)
    # A plan goes with its last reference: the collector knows nothing of a device's memory.
    assert not any(make_and_drop(number)() for number in range(count))
    assert memory_in_use(device) - before < 2**24  # the buffers alone come to 200 MB


def chain(count):
    x = node = gg.new_tensor("f32", [8], "x")
    for _ in range(count):
        node = node + x
    return node


def there_and_back(count):
    """As in training: half of the nodes are alive at once."""
    kept = [x := gg.new_tensor("f32", [8], "x")]
    for _ in range(count // 2):
        kept.append(kept[-1] + x)
    return sum(reversed(kept[:-1]), kept[-1])


def all_outputs(count):
    return in_order([chain(count)])[1:]


def lines_run(work):
    """A measure of work that no other process disturbs."""
    lines = 0

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("graph", [chain, there_and_back, all_outputs])
def test_planning_grows_with_the_graph_and_not_with_its_square(graph):
    gg.plan(graph(100))  # fills the caches
    small, large = (lines_run(partial(gg.plan, graph(count))) for count in (200, 2000))
    assert large < (10.1 if graph is all_outputs else 12) * small


def test_the_search_for_a_gap_is_bounded():
    def work(count):
        """Every other block dies early. A later one takes most of its room, and leaves a useless gap."""
        blocks = [Block(None, 1024, first=0, last=2 * (k % 2)) for k in range(count)]
        blocks += [Block(None, 768, first=1, last=1) for _ in range(count)]
        return lines_run(partial(lay_out, blocks))

    assert work(3000) < 12 * work(300)


@pytest.mark.parametrize("seed", range(5))
def test_each_block_gets_the_lowest_gap_that_is_free_for_its_life(seed):
    random = np.random.default_rng(seed)
    lives = np.sort(random.integers(0, 70, (120, 2))).tolist()
    blocks = [Block(None, 256 * int(random.integers(1, 6)), first=a, last=b) for a, b in lives]
    taken = np.zeros((70, lay_out(blocks).nbytes // 256), bool)
    for block in sorted(blocks, key=lambda block: -block.nbytes):
        life, size = taken[block.first : block.last + 1], block.nbytes // 256
        lowest = next(at for at in range(taken.shape[1]) if not life[:, at : at + size].any())
        assert block.offset == 256 * lowest
        life[:, lowest : lowest + size] = True


@pytest.mark.slow
def test_a_graph_of_50000_nodes_runs():
    assert gg.compute(chain(50_000), {"x": np.ones(8)}).tolist() == [50_001] * 8


def test_a_device_out_of_memory_stays_usable(device):
    with pytest.raises(gg.DeviceError, match=backend_of(device)):
        open_device(device).allocate(2**55)
    assert_usable(device)


def test_a_kernel_that_fails_to_build_is_a_device_error(device, monkeypatch):
    package = need_module(f"ggmlops_{backend_of(device).replace('-', '_')}.device")
    with monkeypatch.context() as patch:
        if device == "webgpu":
            whole = package.program_for
            patch.setattr(package, "program_for", lambda *args: whole(*args)._replace(code="no kernel"))
        elif hasattr(package, "program_for"):
            whole = package.program_for
            patch.setattr(package, "program_for", lambda *args: replace(whole(*args), source="no kernel"))
        elif device == "cpu-numba":
            whole = package.map.native
            patch.setattr(
                package.map, "native", lambda *_: whole(lambda: lambda args, a, b, room: args.absent)
            )
        else:
            whole = package.map.jit_source
            patch.setattr(
                package.map, "jit_source", lambda source, *rest: whole(source + "\n    absent()\n", *rest)
            )
        branches = [gg.hardswish(gg.trunc(gg.expm1(gg.tensor([1.0] * size)))) for size in (1, 2)]
        with pytest.raises(gg.DeviceError, match=backend_of(device)):
            gg.plan(branches, device=device).run()
    assert_usable(device)


@pytest.mark.parametrize("method", ["discover", "connect"])
def test_a_plugin_that_cannot_open_breaks_nothing_else(method):
    broken = Plugin(right)
    setattr(broken, method, lambda *_: 1 / 0)
    gg.register_backend(broken)
    with pytest.raises(gg.DeviceError, match="plugin failed to open: ZeroDivisionError"):
        assert_usable("plugin")
    assert_usable("auto")


def caches_in(folder):
    names = ("GGMLOPS_CACHE", "POCL_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")
    return {name: str(folder / name) for name in names}


def assert_right_or_the_cache_is_named(device, folder):
    done = python("-c", DOUBLE, device, **caches_in(folder))
    there, on_the_cpu = done.stdout.splitlines()
    has_drivers_cache = device in ("opencl", "cuda-torch")  # which we cannot mend
    assert there == "[2.0, 4.0]" or (has_drivers_cache and "CACHE_DIR" in there)
    assert on_the_cpu == "[2.0, 4.0]"


@pytest.mark.slow
def test_caches_that_cannot_be_written(device, tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder in it
    assert_right_or_the_cache_is_named(device, tmp_path / "file")


@pytest.mark.slow
def test_damaged_caches_are_built_again_or_named(device, tmp_path):
    assert python("-c", DOUBLE, device, **caches_in(tmp_path)).stdout == "[2.0, 4.0]\n" * 2
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert_right_or_the_cache_is_named(device, tmp_path)


def test_triton_is_not_handed_a_library_that_is_cut_short(tmp_path, monkeypatch):
    triton_cache = need_module("triton.runtime.cache")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    library = Path(np.random.mtrand.__file__).read_bytes()
    with need_module("ggmlops_cuda_torch.cache").checked_cache():
        files = triton_cache.get_cache_manager("00")
    for data, is_whole in ((library, True), (library[: len(library) // 2], False), (b"", False)):
        files.put_group("group", {"a.so": files.put(data, "a.so")})
        assert bool(files.get_file("a.so")) == bool(files.get_group("group")) == is_whole
    assert type(triton_cache.get_cache_manager("00")) is triton_cache.FileCacheManager


CRASHING_COMPILER = """
import numpy as np, ggmlops as gg
from ggmlops_clc.kernels.map import MapPrinter

MapPrinter._stands_still = lambda *_: False  # which writes the loop that Intel's optimiser dies on
print(*gg.compute(gg.tanh(gg.pad(gg.tensor(np.ones((3, 1))), 0, 1)), device="sycl-dpctl").ravel().round(4))
"""


def test_a_crash_of_the_compiler_does_not_reach_the_user(tmp_path):
    need_device("sycl-dpctl")
    done = python("-c", CRASHING_COMPILER, GGMLOPS_CACHE=str(tmp_path))
    assert (done.returncode, done.stdout) == (0, "0.7616 0.7616 0.7616 0.0\n"), done.stderr
