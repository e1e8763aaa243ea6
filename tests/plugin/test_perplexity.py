"""SmolLM2 through llama.cpp's own tool."""

import sys

import pytest

import llama
from llama_convert import convert
from support import ROOT, perplexity


@pytest.mark.model
@pytest.mark.parametrize("options", ["-b 128", "-b 256 -ctk q8_0 -ctv q8_0"], ids=["plain", "parallel q8_0"])
@pytest.mark.usefixtures("_whole_logs")
def test_the_perplexity_is_that_of_ggmls_cpu(programs, tmp_path, options):
    convert(llama.HUB_MODEL, "q8_0", tmp_path / "model.gguf")
    command = [programs / "llama-perplexity", "-m", tmp_path / "model.gguf", "-f", ROOT / "docs/library.md"]
    command += ["-c", "128", "--chunks", "16", *options.split()]
    ours = perplexity(sys.executable, "-m", "ggmlops", "run", "--fallback", "error", "--", *command)
    assert ours == pytest.approx(perplexity(*command), rel=0.005)
