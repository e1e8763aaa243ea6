import os

import pytest

from ggmlops import discovery

pytest.register_assert_rewrite("support")

from support import BACKENDS, ROOT, missing, need_device  # noqa: E402


@pytest.fixture(params=BACKENDS)
def device(request):
    """The name of each backend's device in turn. A missing one fails in CI, and is skipped elsewhere."""
    return need_device(request.param)


@pytest.fixture(params=BACKENDS[1:])
def accelerator(request):
    """`device`, without cpu-numba: each of these has memory of its own."""
    return need_device(request.param)


@pytest.fixture
def libggml(monkeypatch):
    """The folder of ggml 1.0.0's libraries, named in the environment."""
    folder = os.environ.get("GGMLOPS_LIBGGML") or ROOT / "build/ggml/bin"
    if not os.path.isdir(folder):
        missing("needs ggml 1.0.0: run `make ggml`, or name its folder in GGMLOPS_LIBGGML")
    monkeypatch.setenv("GGMLOPS_LIBGGML", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _forget_registered_backends(monkeypatch):
    """What a test gives to `gg.register_backend` lasts for that test alone."""
    monkeypatch.setattr(discovery, "_added", dict(discovery._added))
