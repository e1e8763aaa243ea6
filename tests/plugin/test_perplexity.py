"""SmolLM2 through llama.cpp's own tool."""

import re
import subprocess

import pytest

import llama
from llama_convert import convert
from support import ROOT, python


@pytest.mark.model
@pytest.mark.parametrize("options", ["-b 128", "-b 256 -ctk q8_0 -ctv q8_0"], ids=["plain", "parallel q8_0"])
def test_the_perplexity_is_that_of_ggmls_cpu(programs, tmp_path, options):
    convert(llama.HUB_MODEL, "q8_0", tmp_path / "model.gguf")
    command = [programs / "llama-perplexity", "-m", tmp_path / "model.gguf", "-f", ROOT / "docs/library.md"]
    command += ["-c", "128", "--chunks", "16", *options.split()]
    both = (
        python("-m", "ggmlops", "run", "--fallback", "error", "--", *command),
        subprocess.run(command, capture_output=True, text=True),
    )
    assert [each.returncode for each in both] == [0, 0]
    ours, theirs = (float(re.search(r"PPL = ([\d.]+)", each.stdout + each.stderr)[1]) for each in both)
    assert ours == pytest.approx(theirs, rel=0.005)
