"""What is compiled, for which CPU, and how often. Each needs a process of its own."""

import pytest
from llvmlite.binding import get_host_cpu_features

from ggmlops.runtime.cache import cached
from ggmlops.runtime.discovery import open_device
from support import INTERPRETER, python

SUM = """
import sys, ggmlops as gg
x = gg.tensor([[1.0, 2.0, 3.0] * int(sys.argv[2])] * 2)
print(gg.compute(gg.clamp(x + x, 3, 5), device=sys.argv[1], fallback="error")[1, :3].tolist())
"""
# Where each backend's compiler leaves machine code.
COMPILED = {
    "cpu-numba": "ggmlops/cpu-numba/*",
    "cuda-torch": "triton/**/*.cubin",
    "opencl": "pocl/**/*.so",
    "sycl-dpctl": "ggmlops/sycl-dpctl/*",
}


@pytest.mark.slow
def test_a_second_process_compiles_nothing_even_for_another_shape(device, tmp_path):
    info = open_device(device).info
    if device == INTERPRETER:
        pytest.skip("the interpreter compiles nothing")
    if device == "webgpu" or (device == "opencl" and "Portable Computing Language" not in info.description):
        pytest.skip("of the drivers' caches, only PoCL's is known here")
    folders = {"GGMLOPS_CACHE": "ggmlops", "POCL_CACHE_DIR": "pocl", "TRITON_CACHE_DIR": "triton"}
    environment = {variable: str(tmp_path / name) for variable, name in folders.items()}

    def compiled_after(size):
        done = python("-c", SUM, device, size, **environment)
        assert done.stdout == "[3.0, 4.0, 5.0]\n", done.stderr
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob(COMPILED[device])}

    first = compiled_after(101)
    assert first and compiled_after(103) == first


def test_a_damaged_entry_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("GGMLOPS_CACHE", str(tmp_path))
    assert cached("any", "key", lambda: b"first") == cached("any", "key", lambda: b"second") == b"first"
    entry = tmp_path / "any" / "key"
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cached("any", "key", lambda: b"third") == cached("any", "key", lambda: b"fourth") == b"third"


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GGMLOPS_CACHE", str(tmp_path / "file"))
    assert cached("any", "key", lambda: b"code") == b"code"


PORTABLE = """
import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.ops.common.samples import extremes, permuted
from ggmlops.runtime.discovery import open_device
from ggmlops_cpu_numba.compiler import CPU_NAME, has

assert not has("avx512bw") and has("f16c") == (CPU_NAME == "haswell")
device, wide = open_device("cpu"), gg.new_tensor("f32", [4099, 2048])
nodes = [gg.cast(extremes(), type) for type in ("f16", "bf16", "i32")]
nodes += [gg.cast(extremes(type), "f32") for type in ("f16", "bf16")]
nodes += [gg.cast(permuted("f32", [70, 67]), "f16"), gg.cont(permuted("f16", [70, 67]))]
nodes += [gg.pad_circular(wide, 3), gg.repeat_back(gg.new_tensor("f16", [260, 3]), [1, 3])]
a, b = gg.new_tensor("f16", [300, 150]), gg.new_tensor("f32", [300, 23])
nodes += [gg.mul_mat(a, b), gg.flash_attn_ext(b, a, a, gg.new_tensor("f16", [150, 23]), 0.2)]
for type in ("q4_0", "q5_1", "q6_K", "q8_0", "iq4_xs", "iq3_xxs") if has("avx2") else ():  # summed in 16 bits
    nodes.append(gg.mul_mat(gg.new_tensor(type, [512, 40]), gg.new_tensor("f32", [512, 23])))
for type in ("mxfp4", "q5_0", "q2_K", "q3_K", "iq4_xs", "iq2_xs")[: 6 if has("avx2") else 2]:
    nodes.append(gg.mul_mat(gg.new_tensor(type, [512, 40]), gg.new_tensor("f32", [512])))
for node in nodes:
    outcome = check_case(Case.of(node), device)
    assert outcome.status == "passed", outcome
print(device.info.description)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", "+avx2,+fma,+f16c")])
def test_cpus_with_fewer_instructions(name, features):
    if features and not get_host_cpu_features().get("avx2"):
        pytest.skip("this CPU has no AVX2")
    done = python("-c", PORTABLE, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    assert done.stdout.startswith(name), done.stderr
