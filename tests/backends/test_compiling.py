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
for type in ("mxfp4", "q5_0"):
    nodes.append(gg.mul_mat(gg.new_tensor(type, [608, 40]), gg.new_tensor("f32", [608])))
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


# Rows of the largest codes, by columns of the largest, since AVX2 sums their products in 16 bits.
BYTES = """
import sys
import numpy as np
import ggmlops as gg
from ggmlops.checking.reference import evaluate, nmse
from ggmlops.core.types import TYPES
from ggmlops.quants.noise import random_blocks

random = np.random.default_rng(0)
for type, columns in zip(sys.argv[1::2], map(int, sys.argv[2::2])):
    info = TYPES[type]
    blocks = random_blocks(type, (40, 256 // info.block + 3), random)
    length = blocks.shape[1] * info.block
    rows = [blocks.tobytes()]
    if not type.startswith(("iq1", "iq2", "iq3")):  # which cannot be written
        for first in (1, 0, -1):
            rows.append(gg.tensor(np.where(np.arange(length) % 16, 1.0, first), type).tobytes())
    weights = gg.tensor_from_bytes(b"".join(rows), type, [length, 39 + len(rows)])
    for x in (random.normal(size=(columns, length)), np.ones((columns, length)), -np.ones((columns, length))):
        node = gg.mul_mat(weights, gg.tensor(x, "f32"))
        assert nmse(gg.compute(node), evaluate([node])[0]) < 2e-4, (type, columns)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feature", "cases"),
    [
        ("avx2", "q4_0 29 q4_K 29 q5_0 29 q5_1 29 q6_K 29 q8_0 29 iq4_xs 29 iq3_xxs 29"),
        ("avx2", "q4_1 1 q5_0 1 q5_K 1 q6_K 1 q2_K 3 q3_K 1 iq4_xs 1 iq2_xs 1 iq2_s 1 iq3_xxs 1"),
        ("avxvnni", "q8_0 1 q4_K 29"),
        ("avx512bw", "q5_0 1"),
    ],
    ids=["avx2-mmq", "avx2-mmvq", "avxvnni", "avx512-without-vnni"],
)
def test_bytes_are_multiplied_without_avx512vnni(feature, cases):
    if not get_host_cpu_features().get(feature):
        pytest.skip(f"this CPU has no {feature}")
    features = f"+avx,+avx2,+fma,+f16c,+{feature}" + ",+avx512f,+avx512vl" * (feature == "avx512bw")
    done = python("-c", BYTES, *cases.split(), NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features)
    assert done.returncode == 0, done.stderr


# Weights are often a mapped file, where a byte too many could end the process.
LOADS = """
from llvmlite import ir
from ggmlops.core.types import TYPES
from ggmlops_cpu_numba.kernels.blocks import FORMATS, units
from ggmlops_cpu_numba.kernels.units import STEP, Across
from ggmlops_cpu_numba.kernels.vectors import I8, Bytes

def offset(place):
    if isinstance(place, ir.CastInstr):
        return offset(place.operands[0])
    if isinstance(place, ir.GEPInstr) and (start := offset(place.pointer)) is not None:
        return start + place.indices[0].constant
    return 0 if isinstance(place, ir.Argument) else None

def assert_within(type, nbytes, decode):
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I8.as_pointer()]), "decode")
    builder = ir.IRBuilder(function.append_basic_block())
    decode(Bytes(builder, function.args[0]))
    loads = [each for each in builder.block.instructions if isinstance(each, ir.LoadInstr)]
    starts = {each: start for each in loads if (start := offset(each.operands[0])) is not None}
    assert starts
    for load, start in starts.items():
        bits = getattr(load.type, "count", 1) * getattr(load.type, "element", load.type).width
        assert 0 <= start <= nbytes - bits // 8, (type, start, bits)

for type, format in FORMATS.items():
    size, count = TYPES[type].size, STEP // TYPES[type].block

    def across(first):
        for word in range(4):
            words = Across(type, [first + k * size for k in range(count)], format.order, word)
            for part in filter(None, (format.codes, format.scales, format.offsets)):
                part(words)

    assert_within(type, size, lambda first: list(units(type, first, first)))
    assert_within(type, count * size, across)
"""


@pytest.mark.slow
@pytest.mark.parametrize("features", ["+avx2", "+avx2,+avx512f,+avx512bw,+avx512fp16"])
def test_no_format_is_read_beyond_its_blocks(features):
    done = python("-c", LOADS, NUMBA_CPU_FEATURES=features)
    assert done.returncode == 0, done.stderr
