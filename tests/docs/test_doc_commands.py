"""The `sh` blocks of the README and the docs, with small files, and devices that every machine has."""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from glob import glob
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from llama_convert import convert
from small_models import save_llama, save_sam
from support import PAD_CASE, PAGES, ROOT, need_device, need_module, write_cases

SHELL = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)
STAND_INS = {
    "cuda": "cpu-numba",
    "ggml:CUDA0": "cpu-numba",
    "ggml:Vulkan0": "ggml:CPU",
    "f16": "f32",  # whose kernels other tests compile anyway
    "--random-weights": "--bench",  # those weights are of full size
}
MODEL = """
import ggmlops as gg

def graph():
    return gg.clamp(gg.new_tensor("f32", [4], "pixels"), 0, 1)
"""
UPSTREAM = "backend_name,op_name,op_params,test_mode,supported,error_message\nMetal,PAD,type=f32,support,1,\n"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return {
        "facebook/sam-vit-base": save_sam(tmp_path_factory.mktemp("sam")),
        "HuggingFaceTB/SmolLM2-135M-Instruct": save_llama(tmp_path_factory.mktemp("llama")),
    }


@pytest.fixture
def _readers_folder(tmp_path, monkeypatch, cli, programs, hub):
    """The files that the pages speak of."""
    need_device("opencl")
    monkeypatch.chdir(tmp_path)
    client = need_module("huggingface_hub")
    monkeypatch.setattr(client, "list_repo_files", lambda name: [each.name for each in hub[name].iterdir()])
    monkeypatch.setattr(client, "hf_hub_download", lambda name, file: hub[name] / file)
    Path("examples").symlink_to(ROOT / "examples")
    Path("vk").mkdir()
    Path("vk/lib").symlink_to(programs)
    Path("build/ggml").mkdir(parents=True)
    Path("build/ggml/bin").symlink_to(programs)
    Path("model.py").write_text(MODEL)
    np.save("pixels.npy", np.ones(4, np.float32))
    Image.new("RGB", (300, 200)).save("photo.jpg")
    convert("HuggingFaceTB/SmolLM2-135M-Instruct", "f32", Path("model.gguf"))
    cli("check --save-cases model.ops.txt --cases", write_cases("ops.jsonl", PAD_CASE, PAD_CASE))
    Path("llama.cpp/docs/ops").mkdir(parents=True)
    Path("llama.cpp/docs/ops/Metal.csv").write_text(UPSTREAM)


def arguments_of(words):
    words = [STAND_INS.get(word, word) for word in words[: words.index(">") if ">" in words else None]]
    if words[0] in ("check", "bench") and not {"--op", "--cases"} & set(words):
        words += ["--cases", "ops.jsonl"]  # all the samples would take minutes
    if "*.json" in words:  # a pattern would also find the baseline
        at = words.index("*.json")
        words[at : at + 1] = [name for name in glob("*.json") if name != "baseline.json"]
    return words


@pytest.mark.slow
@pytest.mark.usefixtures("_readers_folder")
@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if SHELL.search(text)])
def test_shell_blocks(page, cli):
    """Lines that install something are only checked: .ci/run does those."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for line in "".join(SHELL.findall(PAGES[page])).splitlines():
        match shlex.split(line, comments=True):
            case ["ggmlops", "run", *words]:
                command = [sys.executable, "-m", "ggmlops", "run", *arguments_of(words)]
                done = subprocess.run(command, capture_output=True)  # a random model's bytes are no text
                assert done.returncode == 0, (line, done.stderr)
            case ["ggmlops", *words]:
                done = cli("", *arguments_of(words))
                assert done.status in (0, 1) and done.out, (line, done.err)  # 1 is the answer no
            case ["python", *words]:
                script, *arguments = arguments_of(words)
                assert runpy.run_path(script)["main"](arguments) == 0, line
            case ["make", *targets]:
                subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
            case ["pip", "install", package]:
                assert package == "." or package.strip(".[]") in extras
            case words:
                assert not words or words[0] in ("export", "micromamba"), line
