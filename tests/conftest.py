import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from ggmlops.cli import main
from ggmlops.runtime import discovery
from ggmlops.runtime.discovery import open_device
from ggmlops_clc.kernels.program import GPU

pytest.register_assert_rewrite("support")

from support import BACKENDS, ROOT, missing, need_device  # noqa: E402

LIBGGML = Path(os.environ.get("GGMLOPS_LIBGGML") or ROOT / "build/ggml/bin").absolute()


@pytest.fixture(params=BACKENDS)
def device(request):
    """The name of each backend's device in turn. A missing one fails in CI, and is skipped elsewhere."""
    return need_device(request.param)


@pytest.fixture(params=BACKENDS[1:])
def accelerator(request):
    """`device`, without cpu-numba: each of these has memory of its own."""
    return need_device(request.param)


@pytest.fixture(params=BACKENDS[1:4])
def gated(request):
    """`accelerator`, of those that have the gates of ggml's pull requests."""
    return need_device(request.param)


@pytest.fixture
def webgpu():
    return open_device(need_device("webgpu"))


@pytest.fixture(params=[True, False], ids=["featured", "plain"])
def either_features(request, webgpu, monkeypatch):
    """webgpu with what its adapter has, and with none of it."""
    kept = (has and request.param for has in webgpu.features)
    monkeypatch.setattr(webgpu, "features", webgpu.features._make(kept))


@pytest.fixture(autouse=True)
def _no_ggml_unless_asked(monkeypatch):
    monkeypatch.delenv("GGMLOPS_LIBGGML", raising=False)


@pytest.fixture
def libggml(monkeypatch):
    """The folder of ggml 1.0.0's libraries, named in the environment."""
    if not LIBGGML.is_dir():
        missing("needs ggml 1.0.0: run `make ggml`, or name its folder in GGMLOPS_LIBGGML")
    monkeypatch.setenv("GGMLOPS_LIBGGML", str(LIBGGML))
    return LIBGGML


@pytest.fixture
def programs(libggml):
    """The same folder, with llama.cpp's tools and tests in it."""
    if not (libggml / "test-llama-archs").exists():
        missing("needs llama.cpp's programs: run `make programs`")
    return libggml


@pytest.fixture
def _whole_logs(tmp_path, monkeypatch):
    """llama.cpp's programs exit without flushing their logs, so each is held back for a moment."""
    source, library = tmp_path / "linger.c", tmp_path / "linger.so"
    source.write_text(
        "#include <unistd.h>\n__attribute__((destructor)) static void linger(void) { sleep(2); }\n"
    )
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))


@pytest.fixture(autouse=True)
def _forget_registered_backends(monkeypatch):
    """What a test gives to `gg.register_backend` lasts for that test alone."""
    monkeypatch.setattr(discovery, "_added", dict(discovery._added))


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `ggmlops` in this process: the words of `command`, then further arguments as they are."""

    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", ["ggmlops", *command.split(), *map(str, arguments)])
        monkeypatch.setenv("GGMLOPS_JOBS", "0")  # quicker, and it sees the backends that a test registers
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as ended:
            main()
        return Finished(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def clc_as_gpu(monkeypatch):
    """The OpenCL C that a GPU gets. Not on PoCL's CPU, which miscompiles loops that have barriers."""
    usual = open_device(need_device("sycl-dpctl"))
    device = usual.backend.connect(
        replace(usual.info, capabilities=replace(usual.info.capabilities, has_work_groups=True))
    )
    device._tuning = GPU
    monkeypatch.setattr("ggmlops_sycl_dpctl.backend._devices", {None: device, usual.info.which: device})
    return device
