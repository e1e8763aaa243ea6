"""examples/finetune.py on a small model with random weights."""

import re

import pytest

import finetune
import ggmlops as gg
from llama_convert import convert
from small_models import TEXT, save_llama
from support import perplexity

pytestmark = pytest.mark.slow
SETTINGS = {"steps": 20, "length": 32, "rank": 4, "rate": 0.02, "every": 10}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    convert(str(save_llama(folder)), "q8_0", folder / "model.gguf")
    (folder / "text.txt").write_text(TEXT * 10, "utf-16")
    return str(folder / "model.gguf"), folder / "text.txt"


@pytest.mark.usefixtures("_whole_logs")
def test_the_loss_falls_here_and_in_llama_cpp(files, programs, tmp_path, capsys):
    finetune.main(*files, adapter := tmp_path / "adapter.gguf", **SETTINGS)
    before, *_, after = map(float, re.findall(r"perplexity (\S+)", capsys.readouterr().out))
    (text := tmp_path / "text.txt").write_text(TEXT * 4, "utf-8")
    command = [programs / "llama-perplexity", "-m", files[0], "-f", text, "-c", "32", "-t", "1"]
    assert after < before / 3
    assert perplexity(*command, "--lora", adapter) < perplexity(*command) / 3


def test_an_interrupted_run_resumes_to_the_same_adapter(files, tmp_path, monkeypatch):
    whole, parts = tmp_path / "whole.gguf", tmp_path / "parts.gguf"
    finetune.main(*files, whole, **SETTINGS)

    def interrupted(steps, *_, **__):
        yield from steps[:13]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="--resume goes on"):
        patch.setattr(finetune, "track", interrupted)
        finetune.main(*files, parts, **SETTINGS)
    assert gg.load_gguf(f"{parts}.state").tensors["steps"].numpy() == 10
    with pytest.raises(SystemExit, match="give --resume"):
        finetune.main(*files, parts, **SETTINGS)
    with pytest.raises(SystemExit, match="another --rank"):
        finetune.main(*files, parts, resume=True, **SETTINGS | {"rank": 8})
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="another model"):
        patch.setattr(finetune, "fingerprint", lambda _: "other")
        finetune.main(*files, parts, resume=True, **SETTINGS)
    finetune.main(*files, parts, resume=True, **SETTINGS)
    assert parts.read_bytes() == whole.read_bytes()

    parts.unlink()  # as if the run had ended between its two files
    with pytest.raises(SystemExit, match="state exists"):
        finetune.main(*files, parts, **SETTINGS)
    finetune.main(*files, parts, resume=True, **SETTINGS)
    assert parts.read_bytes() == whole.read_bytes()


def test_too_short_a_text(files, tmp_path):
    (text := tmp_path / "short.txt").write_text("The fjord")
    with pytest.raises(SystemExit, match="--length 32 needs 66 or more"):
        finetune.main(files[0], text, tmp_path / "adapter.gguf", **SETTINGS)
