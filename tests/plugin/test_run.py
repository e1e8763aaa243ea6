"""`ggmlops run`, with llama.cpp's own programs."""

import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

import ggmlops as gg
import random_models
from ggmlops.plugin.program import _wait_passing_signals
from ggmlops.runtime.backend import Capabilities
from ggmlops.runtime.discovery import open_device
from support import need_device, python

pytestmark = pytest.mark.slow
TINY = random_models.Shape(width=64, hidden=96, layers=2, heads=2, kv_heads=1, tokens=128)
BENCH = ("-p", "5", "-n", "2", "-r", "1", "--no-warmup")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny model.gguf"
    random_models.write(path, TINY, "q8_0")
    return path


def run(*arguments, **environment):
    return python("-m", "ggmlops", "run", *arguments, **environment)


def passed(done):
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done


@pytest.mark.parametrize("device", ["cpu-numba", "opencl", "sycl-dpctl"])
def test_ggmls_own_test_of_ops(programs, device):
    ops = "ROLL,CLAMP,SWIGLU_OAI,ACC,OPT_STEP_SGD,RMS_NORM_BACK,ARGMAX"
    done = passed(
        run("-d", need_device(device), "--", programs / "test-backend-ops", "-b", "ggmlops0", "-o", ops)
    )
    count, total = re.search(r"(\d+)/(\d+) tests passed", done.stdout).groups()
    assert int(count) == int(total) > 30
    assert done.stderr.endswith("and refused none\n")


@pytest.mark.parametrize(("device", "names"), [("cpu-numba", "llama4|mamba2"), ("opencl", "gemma2")])
@pytest.mark.usefixtures("_whole_logs")
def test_llama_cpps_own_test_of_architectures(programs, device, names):
    command = programs / "test-llama-archs", "-b", "ggmlops0", "-s", 1, "-a", f"^({names})$"
    done = passed(run("-d", need_device(device), "--fallback", "error", "--", *command))
    assert f"all {len(names.split('|'))} test(s) passed" in done.stdout + done.stderr
    assert done.stderr.endswith("and refused none\n")


def test_ggml_asks_our_gate_and_the_summary_has_its_reasons(programs):
    command = programs / "test-backend-ops", "-b", "ggmlops0", "-o", "PAD", "-p", "tfrm=0"
    done = passed(run("-d", need_device("opencl"), "--", *command))
    refused = [line for line in done.stdout.splitlines() if "not supported" in line]
    assert refused
    assert all("circular=1" in line for line in refused)
    assert f"  {len(refused)} x PAD on opencl has no kernel for circular=True" in done.stderr
    assert run("-d", "opencl", "--fallback", "error", "--", *command).returncode == 1


def test_streams_and_status_pass_through():
    command = [sys.executable, "-m", "ggmlops", "run", "--", "sh", "-c", "cat; echo no >&2; exit 3"]
    done = subprocess.run(command, input="größe", capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, "größe", "no\n")
    assert run("--", "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM


def test_a_signal_reaches_the_program():
    assert (
        run("--", "sh", "-c", "trap 'exit 7' TERM; kill $PPID; while sleep 0.05; do :; done").returncode == 7
    )


def test_a_signal_that_comes_as_the_program_starts_reaches_it():
    def start():
        program = subprocess.Popen(["sleep", "60"])
        signal.raise_signal(signal.SIGUSR1)
        return program

    assert _wait_passing_signals(start) == -signal.SIGUSR1


def test_an_ignored_signal_stays_ignored():
    command = ["nohup", sys.executable, "-m", "ggmlops", "run", "--", "sh", "-c", "kill -HUP $$; exit 5"]
    assert subprocess.run(command, capture_output=True).returncode == 5


def test_a_program_that_computes_nothing_on_it_fails(programs, model):
    done = run("--", programs / "llama-bench", "-m", model, "-dev", "none", *BENCH)
    assert (done.returncode, done.stderr) == (1, "ggmlops: the program computed nothing on ggmlops0\n")
    done = run("true")
    assert done.returncode == 1
    assert "it must use ggml as shared libraries" in done.stderr


def test_what_is_missing_is_named(tmp_path):
    done = run("--", tmp_path / "nothing")
    assert (done.returncode, done.stderr) == (
        2,
        f"ggmlops: cannot run {tmp_path}/nothing: No such file or directory\n",
    )
    done = run("true", CC="no-such-cc", GGMLOPS_CACHE=str(tmp_path))
    assert done.returncode == 2
    assert "there is no C compiler 'no-such-cc'" in done.stderr


@pytest.mark.parametrize(
    ("version", "words"), [("0.13.1", "has ggml 0.13.1; "), ("1.0.9", "its structs are not those of 1.0.0")]
)
def test_an_unknown_interface_is_refused(tmp_path, version, words):
    source = f"""
        const char *ggml_version(void) {{ return "{version}"; }}
        long ggml_backend_dev_count(void) {{ return 1; }}
        void *ggml_backend_dev_get(long index) {{ return 0; }}
        long ggml_tensor_overhead(void) {{ return 432; }}
    """
    library = tmp_path / "libggml.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=source, text=True, check=True
    )
    program = f"import ctypes; ctypes.CDLL({str(library)!r}); ctypes.CDLL(None).ggml_backend_dev_count()"
    done = run(sys.executable, "-c", program)
    assert done.returncode == 2
    assert words in done.stderr


def run_changed(change, *command, **environment):
    """`ggmlops run`, after some lines of Python."""
    program = f"from ggmlops.cli import main\nfrom ggmlops.plugin import runner, session\n{change}\nmain()"
    return python("-c", program, "run", "--", *command, **environment)


def test_an_error_of_ours_is_ggmls_failure_status(programs, model):
    done = run_changed("runner.Bound.run = lambda self: 1 / 0", programs / "llama-bench", "-m", model, *BENCH)
    assert done.returncode == 1
    assert "ggmlops: ZeroDivisionError" in done.stderr
    assert "failed to decode" in done.stderr


def test_an_error_after_a_gpu_has_taken_a_graph_stops_the_program(programs, model):
    change = """
def compute(self, bound, waits, usual=session.Session._compute):
    self._is_gpu = True
    if not waits:
        self._runner.wait = lambda: 1 / 0
    return usual(self, bound, waits)
session.Session._compute = compute
"""
    done = run_changed(change, programs / "llama-bench", "-m", model, *BENCH)
    assert done.returncode == 1
    assert "ggmlops: ZeroDivisionError" in done.stderr
    assert "where ggml has no status for one" in done.stderr


def test_the_devices_memory_is_freed_before_python_exits(programs, model):
    change = "import time\nsession.HostBuffers.close = lambda self: time.sleep(1) or print('freed')"
    assert "freed" in passed(run_changed(change, programs / "llama-bench", "-m", model, *BENCH)).stdout


def test_a_graph_that_is_built_again_is_not_sent_again(programs, model):
    change = "usual = runner.Runner.prepare\nrunner.Runner.prepare = lambda *x: print('sent') or usual(*x)"
    command = programs / "llama-bench", "-m", model, "-p", 0, "-n", 9, "-r", 1, "--no-warmup"
    done = passed(run_changed(change, *command, LLAMA_GRAPH_REUSE_DISABLE="1"))
    assert done.stdout.count("sent") == 1
    assert " in 9 graphs" in done.stderr


def test_a_recording_computes_what_the_program_did(programs, model, cli, tmp_path):
    bare, whole = tmp_path / "bare.gguf", tmp_path / "whole.gguf"
    command = programs / "llama-bench", "-m", model, *BENCH
    assert "saved 2 graphs" in passed(run("--record", bare, "--", *command)).stderr
    passed(run("--record", whole, "--record-data", "--", *command))
    assert "blk.1.ffn_up.weight" in gg.load_graph(bare, 2).inputs
    step = gg.load_graph(whole, 2)
    assert not step.inputs
    weights = gg.load_gguf(model).tensors["output.weight"]
    assert step.tensors["output.weight"].tobytes() == weights.tobytes()
    normed, logits = gg.compute(
        [step.tensors["result_norm"], step.tensors["result_output"]], effects=step.effects
    )
    wanted = gg.compute(gg.mul_mat(weights, gg.tensor(normed)))
    assert logits.any()
    np.testing.assert_allclose(logits, wanted, atol=1e-5)
    for command in (f"explain {bare}", f"diff {whole}:2", f"check --op ROPE --cases {bare}"):
        assert cli(command).status == 0
    assert cli(f"bench --rounds 1 --op RMS_NORM --cases {bare}:1").status == 0


def test_a_recording_replaces_no_model(model):
    before = model.read_bytes()
    done = run("--record", model, "--", "true")
    assert (done.returncode, model.read_bytes()) == (2, before)
    assert "it exists, and holds no graph" in done.stderr


def test_a_model_that_exceeds_the_memory_is_explained_whole(programs, model, cli, monkeypatch):
    whole = cli("explain --format json", model).json["nodes"]
    device = open_device("cpu-numba")
    monkeypatch.setattr(device, "info", replace(device.info, capabilities=Capabilities(1000, 1000)))
    assert cli("explain --format json", model).json["nodes"] == whole


def test_a_model_is_a_graph(programs, model, cli, monkeypatch):
    nodes = cli("explain --format json", f"{model}:2").json["nodes"]
    assert [node["ne"] for node in nodes if node["name"] == "result_output"] == [[TINY.tokens, 1, 1, 1]]
    assert cli("diff -d ggml:CPU", model).status == 0
    assert "there is no graph 9" in cli("explain", f"{model}:9").err
    monkeypatch.delenv("GGMLOPS_LIBGGML")
    assert "name a build with --libggml" in cli("explain", model).err


def test_over_rpc_a_refused_node_runs_on_the_cpu(programs):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [sys.executable, "-m", "ggmlops", "run", "-d", need_device("opencl"), "--"]
    command += [programs / "ggml-rpc-server", "-H", host, "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex((host, port)) == 0:
                        break
                time.sleep(0.05)
            node = gg.clamp(gg.pad_ext_circular(gg.tensor([1.0, 2, 3]), 1, 1), 0, 2.5)
            assert gg.compute(node, device=f"ggml:rpc={host}:{port}").tolist() == [2.5, 1, 2, 2.5, 1]
        finally:
            server.terminate()
        assert "1 x PAD on opencl has no kernel for circular=True" in server.stderr.read()
