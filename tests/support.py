"""What tests in several files share."""

import importlib
import inspect
import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest

import ggmlops as gg
from ggmlops.runtime.discovery import open_device
from ggmlops_libggml import library
from ggmlops_libggml.process import Worker

ROOT = Path(__file__).parent.parent
BACKENDS = ("cpu-numba", "cuda-torch", "opencl", "sycl-dpctl", "webgpu")
INTERPRETER = "cuda-torch:interpreter"
PAD_CASE = {
    "op": "PAD",
    "type": "f32",
    "ne": [6, 3, 1, 1],
    "op_params": [1, 1],
    "src": [{"type": "f32", "ne": [4, 3, 1, 1]}],
}
TOKENS = [f"tøken {n}" for n in range(1100)]
PAGES = {path.name: path.read_text("utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def missing(reason):
    """CI has everything, so what is missing there is a fault."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_module(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        return missing(f"cannot import {name}: {error}")


@cache
def _open(name):
    try:
        return open_device(name).name
    except gg.DeviceError as error:
        return _open(INTERPRETER) if name == "cuda-torch" else error


def need_device(backend):
    """The name of the backend's first device. For cuda-torch with no GPU, that is the interpreter."""
    found = _open(backend)
    return found if isinstance(found, str) else missing(str(found))


def builders_worker():
    """A process with the named ggml in it, which takes the requests of ggml_builders.py too."""
    setup = (
        f"sys.path.append({str(ROOT / 'tests')!a}); from ggml_builders import Builders; server = Builders()"
    )
    return Worker(library.named().folder, "ggml", setup)


def backend_of(device):
    return device.partition(":")[0]


def iota(*ne, type="f32"):
    """0, 1, 2, ... in memory order."""
    return gg.tensor(np.arange(np.prod(ne)).reshape(ne[::-1]), type)


def run_on(device, node, inputs=None):
    """The node's result, after making sure that it runs on the device exactly if the gate accepts it."""
    plan = gg.plan(node, device=device, fallback="allow")
    is_accepted = open_device(device).target.supports_op(node)
    assert plan.device_of(node) == (backend_of(device) if is_accepted else "cpu-numba")
    return plan.run(inputs)


def python(*args, cwd=None, **environment):
    """Run a new Python process, and return it with its output as text."""
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)


def perplexity(*command):
    """By llama-perplexity, in a test that has `_whole_logs`."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    found = re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)
    assert done.returncode == 0 and found, done.stderr
    return float(found[1])


def write_cases(path, *records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def plausible(parameter):
    """A value of the right kind, whether or not the node is valid with it."""
    if parameter.default is not parameter.empty:
        return parameter.default
    kinds = {"Tensor": gg.new_tensor("f32", [2, 2]), "Sequence": [2, 2], "str": "f32", "bool": True}
    return next((value for kind, value in kinds.items() if kind in str(parameter.annotation)), 1)


BUILDERS = [each for each in vars(gg.ops).values() if inspect.isfunction(each)]


def write_gguf(path, fill, **options):
    path.unlink(missing_ok=True)  # an earlier file may still be mapped
    writer = gguf.GGUFWriter(path, "test", **options)
    fill(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
