"""Real ggml as a device: plans on it, its aborts and hangs, other versions of it, and its RPC."""

import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import ggmlops as gg
from ggmlops.checking.bench import bench_case
from ggmlops.checking.cases import Case
from ggmlops.checking.check import CheckRun, check_case
from ggmlops.interop.upstream import RELEASED, Numbering, numbering
from ggmlops.planning.plan import schedule
from ggmlops.runtime.discovery import open_device, targets
from ggmlops_libggml import library
from support import builders_worker, iota, missing, python

pytestmark = pytest.mark.usefixtures("libggml")


def padded(type="f32"):
    return gg.pad(iota(2, 2, type=type), 1)


def test_the_library_is_asked_for_its_numbers_and_devices():
    assert numbering() == RELEASED
    assert numbering() is not RELEASED
    (info,) = [info for info in gg.devices() if info.name == "ggml:CPU"]
    assert "ggml 1.0.0" in info.description


def test_a_plan_runs_on_ggml_and_falls_back_where_it_refuses():
    x = gg.new_tensor("f32", [2, 4, 4, 2], name="x")
    windows = gg.win_part(shifted := gg.clamp_inplace(x * 2, 0, 100) + iota(2), 2)
    result = gg.cont(gg.transpose(windows))
    with pytest.warns(gg.FallbackWarning, match="one image, not a batch of 2"):
        plan = gg.plan(result, device="ggml:CPU")
    assert [plan.device_of(node) for node in (shifted, windows, result)] == ["ggml", "cpu-numba", "ggml"]
    for start in (0, -9):
        data = np.arange(start, start + 64).reshape(x.shape)
        np.testing.assert_array_equal(plan.run(x=data), gg.compute(result, {x: data}))


def test_the_gate_is_ggmls_own():
    assert gg.supports_op("ggml:CPU", padded("f16"))  # and then it aborts
    verdict = gg.supports_op("ggml:CPU", gg.mul_mat(iota(8, 2, type="bf16"), iota(8, 2, type="f16")))
    assert not verdict
    assert verdict.reason.endswith("gives no reason (found by varying the node: accepted with a as f32)")


def test_an_abort_in_a_graph_names_its_node():
    culprit = gg.set_name(gg.pad(gg.neg(iota(2, 2, type="f16")), 1), "border")
    with pytest.raises(gg.DeviceError, match=r"ggml aborted: .*; so it does on <PAD 'border'.* alone"):
        gg.compute(gg.neg(culprit), device="ggml:CPU")


def test_an_abort_is_an_error_with_ggmls_message_and_the_device_comes_back():
    weights = iota(2, 2)
    earlier = gg.plan(gg.pad(weights, 1), device="ggml:CPU")
    with pytest.raises(gg.DeviceError, match=r"ggml:CPU: ggml aborted: ops\.cpp:\d+: fatal error$"):
        gg.compute(padded("f16"), device="ggml:CPU")
    with pytest.raises(gg.DeviceError, match="lost its memory, so plan again"):
        earlier.run()
    assert gg.compute(gg.pad(weights, 1), device="ggml:CPU", fallback="error").tolist() == [
        [0, 1, 0],
        [2, 3, 0],
    ]


def test_a_hang_is_the_verdict_crashed_and_the_next_case_runs(monkeypatch):
    device, case = open_device("ggml:CPU"), Case.of(padded())
    assert check_case(case, device).status == "passed"
    os.kill(device.library.worker("CPU")._process.pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setenv("GGMLOPS_LIBGGML_TIMEOUT", "1")
        outcome = check_case(case, device)
    assert outcome.status == "crashed"
    assert outcome.detail == "ggml:CPU: ggml hung: no answer in 1 s, which GGMLOPS_LIBGGML_TIMEOUT sets"
    assert check_case(case, device).status == "passed"


def test_what_another_version_lacks_or_lays_out_differently_is_refused(monkeypatch):
    named, ask = library.named(), library.named().ask
    names = {**RELEASED.names, "": [name.replace("CLAMP", "OTHER") for name in RELEASED.names[""]]}
    monkeypatch.setattr(named, "numbering", Numbering("0.9", names))
    monkeypatch.setattr(named, "ask", lambda method, *rest: method != "exports" and ask(method, *rest))
    assert "ggml 0.9 has no such op" in gg.supports_op("ggml:CPU", gg.clamp(iota(2), 0, 1)).reason
    assert "lays this op out differently" in gg.supports_op("ggml:CPU", gg.pad_circular(iota(2), 1)).reason
    assert gg.supports_op("ggml:CPU", padded())


def test_bench_times_both_on_equal_threads(tmp_path):
    cases = tmp_path / "cases.txt"
    cases.write_text("61 0 6 3 1 1 2 1 1 1 0 4 3 1 1 4 16 48 48 small pad\n")
    arguments = "bench", "--cases", cases, "--against", "ggml:CPU", "--rounds", 1
    done = python("-m", "ggmlops", *arguments, GGMLOPS_THREADS="3")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(", 3 threads") == 2
    assert "speed against ggml:CPU" in done.stdout


def test_bench_keeps_our_time_when_ggml_aborts():
    timing = bench_case(Case.of(padded("f16")), open_device("cpu"), open_device("ggml:CPU"), rounds=1)
    assert timing.seconds > 0
    assert "ggml:CPU" not in timing.others
    assert "ggml aborted" in timing.note


def assert_one_message(done, *words):
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1), done.err
    assert all(str(each) in done.err for each in words), done.err


def test_no_library_is_a_message_with_the_cure(cli, libggml, tmp_path, monkeypatch):
    assert_one_message(cli("check --op PAD -d ggml:CUDA7"), "unknown device 'ggml:CUDA7'")
    monkeypatch.delenv("GGMLOPS_LIBGGML")
    assert_one_message(cli("check --op PAD -d ggml:CPU"), "--libggml")
    assert_one_message(cli("devices --libggml", tmp_path), "there is no libggml", tmp_path)
    (tmp_path / "bin").symlink_to(os.path.abspath(libggml))
    assert_one_message(cli("check --libggml", tmp_path), f"did you mean {tmp_path / 'bin'}?")


@pytest.mark.parametrize("fault", ["has no ggml_init", "struct ggml_tensor", "libggml.so"])
def test_a_library_of_an_unknown_layout_is_a_message(cli, libggml, tmp_path, fault):
    source = tmp_path / "other.c"
    source.write_text("unsigned long ggml_tensor_overhead(void) { return 400; }")
    compiler = shutil.which("cc") or missing("needs a C compiler")
    real = os.path.abspath(libggml)
    rest = ["-Wl,--no-as-needed", f"{real}/libggml.so", f"-Wl,-rpath,{real}"] if "struct" in fault else []
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", tmp_path / "libggml.so", *rest], check=True)
    if fault == "libggml.so":
        (tmp_path / "libggml.so").write_text("not a library")
    assert_one_message(cli("check -d ggml:CPU --libggml", tmp_path), tmp_path, fault)


def test_a_build_that_was_copied_works(libggml, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "GGMLOPS_LIBGGML", str(shutil.copytree(libggml, tmp_path / "my é build", symlinks=True))
    )
    assert check_case(Case.of(padded()), open_device("ggml:CPU")).status == "passed"


@pytest.fixture
def server():
    """ggml's RPC server on loopback: the device's name, and the server's process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    worker = builders_worker()

    def serve():
        with suppress(gg.DeviceError):  # it serves until it is killed
            worker.ask("serve_rpc", f"127.0.0.1:{address[1]}")

    thread = threading.Thread(target=serve)
    thread.start()
    while thread.is_alive():
        with socket.socket() as probe:
            if probe.connect_ex(address) == 0:
                break
        time.sleep(0.02)
    yield f"ggml:rpc=127.0.0.1:{address[1]}", worker._process
    worker._process.kill()
    thread.join()


def test_rpc_runs_a_plan_and_its_verdict_says_what_its_yes_is_worth(server):
    name, _ = server
    verdict = gg.supports_op(name, padded("f16"))
    assert verdict
    assert "says yes to everything" in verdict.reason
    plan = gg.plan(padded() * 2, device=name, fallback="error")
    assert plan.run().tolist() == [[0, 2, 0], [4, 6, 0]]
    assert verdict.reason in str(plan)


@pytest.mark.parametrize("cause", ["killed", "aborts"])
def test_an_rpc_server_that_dies_during_a_run(server, cause):
    (name, process), case = server, Case.of(padded())
    device = open_device(name)
    outcomes = [check_case(case, device)]
    if cause == "killed":
        process.kill()
    outcomes += [check_case(case if cause == "killed" else Case.of(padded("f16")), device)]
    process.wait()
    outcomes += [check_case(case, device)]
    assert [outcome.status for outcome in outcomes] == ["passed", "crashed", "skipped"]
    assert "cannot connect" in outcomes[2].detail
    assert not CheckRun(device, None, 0, outcomes[::2]).ok


def test_a_refused_connection_and_a_bad_address_are_messages(cli):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # ours, and not listening
        name = f"ggml:rpc=127.0.0.1:{silent.getsockname()[1]}"
        assert_one_message(cli("check --op PAD -d", name), f"cannot connect to {name}")
    assert_one_message(cli("check --op PAD -d ggml:rpc=127.0.0.1"), "HOST:PORT")


SQUARE = iota(2, 2)
WRONGLY_ACCEPTED = {
    **{op: gg.registry[op](gg.transpose(SQUARE), SQUARE) for op in ("ADD", "SUB", "MUL", "DIV")},
    "strided image": gg.conv_transpose_2d_p0(SQUARE, gg.transpose(SQUARE), 2),
    "strided kernel": gg.conv_transpose_2d_p0(gg.transpose(SQUARE), SQUARE, 2),
    "bf16 transposed": gg.conv_transpose_2d_p0(iota(2, 2, type="bf16"), SQUARE, 2),
    "bf16 kernel": gg.conv_2d_direct(iota(2, 2, type="bf16"), SQUARE, 1, 1),
    "f32 table": gg.get_rel_pos(iota(2, 3), 2, 2),
    "f16 queries": gg.flash_attn_ext(*[gg.new_tensor("f16", [32, 4])] * 3, None, 1),
}


@pytest.mark.usefixtures("libggml")
@pytest.mark.parametrize("name", WRONGLY_ACCEPTED)
def test_a_plan_avoids_what_check_shows_ggml_to_get_wrong(name):
    node = WRONGLY_ACCEPTED[name]
    assert check_case(Case.of(node), open_device("ggml:CPU")).status in ("crashed", "failed")
    planned = schedule([node], targets("ggml:CPU")).placement
    assert planned.devices[node].name == "cpu-numba" and "ggml " in planned.reason(node)
