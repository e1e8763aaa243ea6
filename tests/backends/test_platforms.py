"""What differs between systems. `make platforms` runs this file under Wine and qemu too."""

import json
import platform
import runpy
import sys
import threading

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.core import host
from ggmlops.core.types import TYPES
from ggmlops.runtime.discovery import open_device
from ggmlops_libggml import library
from ggmlops_libggml.worker import bindings
from support import PAD_CASE, python, write_cases


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", {"a/cpu.max": "150000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 2),
        ("0::/", {"cpu.max": "5000 100000\n"}, 1),
        (
            "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            3,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, groups, files, cores):
    texts = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.cores_by_quota(tmp_path) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")
def test_a_small_container_on_a_large_host(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(host, "cores_by_quota", lambda _: 2)
    assert host.usable_cores() == 2


SMALL_STACK = """
import threading, numpy as np, ggmlops as gg

def work():
    x = gg.tensor(np.ones((800, 1024)))
    blocks = gg.tensor(np.full((600, 1024), 127), "q8_0")
    few = gg.tensor(np.ones((2, 1024)))
    nodes = [gg.mul_mat(blocks, x), gg.mul_mat(blocks, few), gg.transpose(x) + gg.transpose(x)]
    nodes += [gg.flash_attn_ext(q, x, x, None, 1.0) for q in (x, few)]
    print(*(round(float(each.mean())) for each in gg.compute(nodes)))

threading.stack_size(2**17)  # musl's
threading.Thread(target=work).start()
"""


@pytest.mark.slow
def test_a_thread_with_a_small_stack_plans_and_runs(tmp_path):
    done = python("-c", SMALL_STACK, GGMLOPS_CACHE=str(tmp_path))
    assert done.stdout.split() == ["130048", "130048", "2", "1", "1"], done.stderr


@pytest.mark.parametrize(("system", "name"), [("darwin", "libggml.dylib"), ("win32", "ggml.dll")])
def test_ggml_is_found_by_each_systems_name(tmp_path, monkeypatch, system, name):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        monkeypatch.setattr(library, "FILE", runpy.run_path(bindings.__file__)["FILE"])
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / name).touch()
    with pytest.raises(gg.DeviceError, match=f"there is no {name} .* did you mean .*bin"):
        library.Library(tmp_path)


def test_helpers_share_a_large_launch():
    if open_device("cpu")._pool.threads == 1:
        pytest.skip("needs two cores")
    x = np.arange(2**22, dtype=np.float32)
    np.testing.assert_array_equal(gg.compute(gg.tensor(x) * 2), 2 * x)
    assert "ggmlops-cpu" in [thread.name for thread in threading.enumerate()]


def test_a_file_in_use_is_replaced_whole_or_left_whole(tmp_path):
    path = tmp_path / "módel.gguf"
    gg.save_gguf(path, {"w": np.arange(64.0)})
    weights = gg.load_gguf(path).tensors["w"]
    if sys.platform == "win32":
        with pytest.raises(gg.GgufError, match="Windows does not replace a file that is open"):
            gg.save_gguf(path, {"w": np.ones(3)})
    else:
        gg.save_gguf(path, {"w": np.ones(3)})
    np.testing.assert_array_equal(gg.compute(weights + 1), np.arange(64) + 1)
    assert gg.load_gguf(path).tensors["w"].ne[0] == (64 if sys.platform == "win32" else 3)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_each_command_in_a_process_with_a_narrow_code_page(tmp_path):
    x = gg.tensor([1.0, -2.0], name="权重")
    gg.save_graph(tmp_path / "graph.gguf", gg.Graph(gg.relu(x)))
    write_cases(tmp_path / "cases.jsonl", PAD_CASE)

    def ggmlops(command):
        done = python("-m", "ggmlops", *command.split(), cwd=tmp_path, PYTHONIOENCODING="cp1252")
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "cpu-numba" in ggmlops("devices") and "PAD" in ggmlops("ops") and "yes" in ggmlops("supports PAD")
    assert "\\u6743" in ggmlops("explain graph.gguf -d opencl")
    assert json.loads(ggmlops("diff graph.gguf --format json"))["schema"] == 1
    assert "1 passed" in ggmlops("check --cases cases.jsonl --jobs 2 --out one.json")
    assert "passed" in ggmlops("merge one.json")
    assert "PAD" in ggmlops("matrix one.json") and "PAD" in ggmlops("bench --cases cases.jsonl")


@pytest.mark.skipif(sys.platform == "linux", reason="it works there")
def test_run_says_what_it_needs(cli):
    done = cli("run -- program")
    assert done.status == 2 and "needs Linux" in done.err


@pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="needs an Arm processor")
def test_arm_multiplies_bytes_with_the_best_instruction_that_it_has():
    from ggmlops_cpu_numba import compiler
    from ggmlops_cpu_numba.kernels import mmq, mmvq

    features = host.arm_features()
    few = "sdot" if "dotprod" in features else "smull"
    many = "smmla" if "i8mm" in features else few
    for kernel, wanted in ((mmvq.applier("iq4_nl", 1), few), (mmq.multiplier("q4_0"), many)):
        assembly = compiler.machine().emit_assembly(compiler.optimised(kernel, "kernel"))
        used = {line.split()[0].partition(".")[0] for line in assembly.splitlines() if line.strip()}
        assert used & {"smull", "sdot", "smmla"} == {wanted}
    for type in ("q8_0", "q5_1", "q2_K", "iq4_xs", "iq3_xxs"):
        for columns in (2, 19):
            length = 256 + 3 * TYPES[type].block
            node = gg.mul_mat(gg.new_tensor(type, [length, 40]), gg.new_tensor("f32", [length, columns]))
            outcome = check_case(Case.of(node), open_device("cpu"))
            assert outcome.status == "passed", outcome
