"""examples/llama.py against transformers: a small model with random weights, and once the real one."""

import json
import subprocess
from functools import cache

import gguf
import numpy as np
import pytest

import ggmlops as gg
import llama
import llama_model
from checkpoints import BadModel, fetched
from ggmlops.checking.reference import nmse
from llama_convert import convert
from llama_model import Conversation, Llama
from llama_text import Vocabulary
from small_models import TEXT, save_llama
from support import need_module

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


@pytest.mark.slow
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


def vocabulary_of(tokens, model="llama", **entries):
    entries = {"model": model, "tokens": tokens, "scores": [0] * len(tokens), "bos_token_id": 0, **entries}
    return Vocabulary({f"tokenizer.ggml.{key}": value for key, value in entries.items()})


def test_a_vocabulary_that_names_no_way_to_cut_is_cut_at_punctuation_and_at_three_digits():
    tokens = ["1", "11", "1111", "Ġ", "!", "Ġ!"]
    entries = {"merges": ["1 1", "11 11", "Ġ !"], "model": "gpt2"}
    assert vocabulary_of(tokens, **entries).encode("1111 !") == [1, 0, 0, 3, 4]
    assert vocabulary_of(tokens, pre="gpt-2", **entries).encode("1111 !") == [2, 5]


def test_the_end_of_a_turn_is_known_by_its_text_too():
    vocabulary = vocabulary_of(["<s>", "▁", "a", "<|eot_id|>", "<|im_end|>", "<done>"], eos_token_id=5)
    assert vocabulary.ends == {3, 4, 5}
    assert vocabulary.encode("a<|im_end|>") == [0, 1, 2, 4]


def test_a_prompt_starts_with_one_bos():
    vocabulary = vocabulary_of(["<s>", "▁", "a"])
    assert vocabulary.encode("<s>a") == vocabulary.encode("a") == [0, 1, 2]


@pytest.mark.parametrize("entries", [{}, {"model": "gpt2", "merges": []}])
def test_a_character_with_no_token_is_named(entries):
    with pytest.raises(BadModel, match="no token for 'é'"):
        vocabulary_of(["<s>", "▁", "a"], **entries).encode("aéa")


def changed(folder, settings=(), tensors=()):
    file = gg.load_gguf(gguf_of(folder, "f32"))
    added = {name: gg.tensor(values, "f32") for name, values in dict(tensors).items()}
    return Llama(file.metadata | dict(settings), file.tensors | added)


def logits_of(model):
    return Conversation(model, 45).feed(TOKENS[:5])[0]


@pytest.mark.parametrize(
    ("settings", "rope"),
    [
        ({"scale_linear": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"scaling.factor": 4.0, "scale_linear": 2.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"scaling.type": "none", "scaling.factor": 4.0, "scaling.finetuned": True}, {}),
        ({"scaling.attn_factor": 1.5}, {"rope_type": "yarn", "factor": 1.0, "attention_factor": 1.5}),
    ],
)
def test_the_scaling_of_rotations_equals_transformers(folder, settings, rope):
    torch, transformers = need_module("torch"), need_module("transformers")
    config = transformers.LlamaConfig.from_pretrained(folder)
    config.rope_parameters |= {"original_max_position_embeddings": 2048, **rope}
    with torch.inference_mode():
        peer = transformers.LlamaForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
        wanted = peer(torch.tensor([TOKENS[:5]])).logits[0, -1].numpy()
    model = changed(folder, {f"llama.rope.{key}": value for key, value in settings.items()})
    assert nmse(logits_of(model), wanted) < 1e-5
    assert (nmse(by_transformers(folder)[4], wanted) > 1e-3) == bool(rope)


def test_a_weights_scale_is_applied(folder):
    tensors, weights = {}, changed(folder).tensors
    for name in ("blk.0.attn_q", "blk.1.ffn_down", "output"):
        tensors |= {f"{name}.weight": weights[f"{name}.weight"].numpy() * 4, f"{name}.scale": [0.25]}
    assert nmse(logits_of(changed(folder, tensors=tensors)), by_transformers(folder)[4]) < 1e-5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("llama.rope.scaling.type", "yarn"),
        ("llama.attention.causal", False),
        ("llama.attention.sliding_window", 4),
        ("llama.attention.head_count", [4, 2]),
        ("llama.attention.value_length", 8),
        ("llama.logit_scale", 0.5),
        ("llama.expert_count", 8),
        ("prism.hadamard.version", 1),
        ("blk.0.attn_q_norm.weight", np.ones(16)),
        ("blk.2.attn_norm.weight", np.ones(64)),
        ("token_embd.scale", np.ones(1)),
        ("blk.0.attn_k.weight", np.ones((64, 64))),
    ],
)
def test_what_the_example_would_ignore_is_refused_by_name(folder, name, value):
    with pytest.raises(BadModel, match=name):
        changed(folder, **{"tensors" if isinstance(value, np.ndarray) else "settings": {name: value}})


def test_a_split_model_loads_from_any_of_its_parts(folder, tmp_path):
    whole = gg.load_gguf(gguf_of(folder, "f32"))
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama", split_max_tensors=8)
    for key, value in whole.metadata.items():
        if key.startswith("llama."):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in whole.tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second, third = sorted(tmp_path.iterdir())
    for part in (first, third):
        assert nmse(logits_of(llama.load(str(part))), by_transformers(folder)[4]) < 1e-5
    renamed = second.rename(tmp_path / "renamed.gguf")
    with pytest.raises(gg.GgufError, match=second.name):
        llama.load(str(first))
    with pytest.raises(BadModel, match="one of 3 parts"):
        llama.load(str(renamed))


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
@pytest.mark.parametrize(
    "type",
    [
        "Q4_K_M",
        "Q4_0",
        *(pytest.param(x, marks=pytest.mark.large) for x in ("Q8_0", "Q6_K", "Q5_K_M", "Q5_0", "Q4_1")),
    ],
)
def test_a_file_from_llama_cpps_quantiser_errs_no_more_than_on_ggml(tmp_path, programs, type):
    whole, file = tmp_path / "whole.gguf", tmp_path / "quantised.gguf"
    convert(llama.HUB_MODEL, "f16", whole)
    subprocess.run([programs / "llama-quantize", whole, file, type], check=True, capture_output=True)
    model = llama.load(str(file))
    tokens = Vocabulary(model.metadata).encode(TEXT)
    wanted = by_transformers(fetched(llama.HUB_MODEL), tuple(tokens))
    for pieces in ([tokens], [[each] for each in tokens]):
        errors = []
        for device in ("cpu-numba", "ggml:CPU"):
            conversation = Conversation(model, 64, every_position=True, device=device, fallback="error")
            errors.append(nmse(np.concatenate([conversation.feed(piece) for piece in pieces]), wanted))
        assert errors[0] <= 1.2 * errors[1]
