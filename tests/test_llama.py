"""examples/llama.py against transformers: a small model with random weights, and once the real one."""

import json
import subprocess
from functools import cache

import numpy as np
import pytest

import ggmlops as gg
import llama
import llama_model
from checkpoints import fetched
from ggmlops.checking.reference import nmse
from llama_convert import convert
from llama_model import Conversation
from llama_text import Vocabulary
from small_models import TEXT, save_llama
from support import ROOT, need_module

TOKENS = np.random.default_rng(0).integers(300, size=45).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("small"))


@cache
def gguf_of(folder, type):
    convert(str(folder), type, path := folder.with_name(f"{folder.name}-{type}.gguf"))
    return str(path)


@cache
def by_transformers(folder, tokens=tuple(TOKENS)):
    torch, transformers = need_module("torch"), need_module("transformers")
    with torch.inference_mode():
        peer = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return peer(torch.tensor([tokens])).logits[0].numpy()


def test_a_padded_prompt_and_single_tokens_share_one_cache(device, folder):
    conversation = Conversation(llama.load(gguf_of(folder, "f16")), 40, device=device, fallback="error")
    logits = [conversation.feed(piece)[0] for piece in (TOKENS[:5], TOKENS[5:6], TOKENS[6:7])]
    assert nmse(np.array(logits), by_transformers(folder)[4:7]) < 1e-4


@pytest.mark.parametrize(("type", "limit"), [("f32", 1e-5), ("q8_0", 2e-3)])
def test_every_position_through_each_size_of_chunk(folder, monkeypatch, type, limit):
    monkeypatch.setattr(llama_model, "SHORT", 8)
    monkeypatch.setattr(llama_model, "LONG", 16)
    conversation = Conversation(llama.load(gguf_of(folder, type)), 45, every_position=True)
    logits = [conversation.feed(piece) for piece in (TOKENS[:3], TOKENS[3:])]
    assert nmse(np.concatenate(logits), by_transformers(folder)) < limit
    with pytest.raises(ValueError, match="room"):
        conversation.feed([1])


def test_the_vocabulary_equals_the_checkpoints(folder):
    theirs = need_module("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    ours = Vocabulary(gg.load_gguf(gguf_of(folder, "f32")).metadata)
    assert ours.encode(f"<b>{TEXT}") == theirs.encode(f"<b>{TEXT}").ids
    assert ours.tokenizer.decode(ours.encode(TEXT)) == TEXT


def test_a_vocabulary_of_pieces_joins_the_best_first_and_falls_back_to_bytes():
    pieces = {"<s>": 0, "<0xC3>": 0, "<0xA9>": 0, "▁": -9, "a": -9, "b": -9, "ab": -1, "▁a": -2}
    entries = {"model": "llama", "tokens": [*pieces], "scores": [*pieces.values()], "bos_token_id": 0}
    vocabulary = Vocabulary({f"tokenizer.ggml.{key}": value for key, value in entries.items()})
    assert vocabulary.encode("ab aé") == [0, 3, 6, 7, 1, 2]


def test_the_command_writes_a_file_and_continues_the_prompt(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert llama.main([str(folder), "--type", "f32", "--prompt", "The fjord", "-n", "3"]) == 0
    (written,) = tmp_path.iterdir()
    vocabulary = Vocabulary(gg.load_gguf(written).metadata)
    tokens = vocabulary.encode("The fjord")
    for _ in range(3):
        tokens.append(int(by_transformers(folder, tuple(tokens))[-1].argmax()))
    assert capsys.readouterr().out.rstrip("\n\ufffd") == vocabulary.tokenizer.decode(tokens, False).rstrip(
        "\n\ufffd"
    )


def test_the_bench_ends_with_a_line_of_json(folder, monkeypatch, capsys):
    monkeypatch.setattr(llama, "BENCH_PROMPT", 40)
    monkeypatch.setattr(llama, "BENCH_TOKENS", 2)
    assert llama.main([gguf_of(folder, "f32"), "--bench"]) == 0
    assert list(json.loads(capsys.readouterr().out.splitlines()[-1])) == ["prompt_tps", "decode_tps"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.gguf", "--prompt", "a"], "absent.gguf"),
        ([__file__, "--prompt", "a"], "GGUF"),
        (["MODEL", "--prompt", ""], "the prompt is empty"),
        (["MODEL", "--prompt", "a", "-n", "9", "--context", "8"], "do not fit a context of 8"),
        (["MODEL", "--prompt", "a", "--device", "cupa"], "did you mean"),
        ([".", "--prompt", "a"], "config.json"),
    ],
)
def test_bad_input_gets_one_line(folder, tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert llama.main([gguf_of(folder, "f32") if each == "MODEL" else each for each in arguments]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


@pytest.mark.model
def test_the_real_model_in_f16_equals_transformers(tmp_path):
    folder = fetched(llama.HUB_MODEL)
    convert(llama.HUB_MODEL, "f16", tmp_path / "model.gguf")
    model = llama.load(str(tmp_path / "model.gguf"))
    tokens = Vocabulary(model.metadata).encode(TEXT)
    assert (
        tokens
        == need_module("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    )
    logits = Conversation(model, 64, every_position=True).feed(tokens)
    assert nmse(logits, by_transformers(folder, tuple(tokens))) < 1e-4


@pytest.mark.model
@pytest.mark.parametrize("type", ["Q8_0", "Q6_K", "Q5_K_M", "Q5_0", "Q4_K_M", "Q4_1", "Q4_0"])
def test_a_file_from_llama_cpps_quantiser_errs_no_more_than_on_ggml(tmp_path, monkeypatch, type):
    if not (quantiser := ROOT / "build/ggml/bin/llama-quantize").exists():
        pytest.skip("needs `make llama-bench`")
    monkeypatch.setenv("GGMLOPS_LIBGGML", str(quantiser.parent))
    whole, file = tmp_path / "whole.gguf", tmp_path / "quantised.gguf"
    convert(llama.HUB_MODEL, "f16", whole)
    subprocess.run([quantiser, whole, file, type], check=True, capture_output=True)
    model = llama.load(str(file))
    tokens = Vocabulary(model.metadata).encode(TEXT)
    wanted = by_transformers(fetched(llama.HUB_MODEL), tuple(tokens))
    for pieces in ([tokens], [[each] for each in tokens]):
        errors = []
        for device in ("cpu-numba", "ggml:CPU"):
            conversation = Conversation(model, 64, every_position=True, device=device, fallback="error")
            errors.append(nmse(np.concatenate([conversation.feed(piece) for piece in pieces]), wanted))
        assert errors[0] <= 1.2 * errors[1]
