"""A GGUF file's vocabulary as a tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from checkpoints import BadModel

_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT_2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# For a file that names no way to cut: at punctuation, then words, then numbers, then every three digits.
_DEFAULT_CUTS = (r"[\p{P}$+<=>^~|]+", _GPT_2_WORDS, r"\p{N}+", r"[0-9]{3}")
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Many files mark only the end of a text, so the tokens that end a turn are known by their names.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
    "<\N{FULLWIDTH VERTICAL LINE}end\u2581of\u2581sentence\N{FULLWIDTH VERTICAL LINE}>",
)
_LACKING = ("normalizer.nfc", "normalizer.lowercase", "normalizer.strip_accents", "suppress_tokens")
_NO_TOKEN = "<no token>\0"  # stands for a character that the tokenizer would otherwise drop
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def word_splitters() -> dict[str, Any]:
    """By llama.cpp's names for the ways to cut text before merging its bytes."""
    words, uncut = (pre_tokenizers.ByteLevel(False, use_regex=cuts) for cuts in (True, False))
    return {
        "default": pre_tokenizers.Sequence(
            [*(pre_tokenizers.Split(Regex(cut), "isolated") for cut in _DEFAULT_CUTS), uncut]
        ),
        "gpt-2": words,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words]),
        "llama-bpe": pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(_LLAMA_3_WORDS), "isolated"), uncut]
        ),
    }


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        kind, tokens = self._entry("model"), self._entry("tokens")
        if kind not in ("gpt2", "llama"):
            raise BadModel(f"the vocabulary is of the kind {kind!r}, and this example has gpt2 and llama")
        for key in _LACKING:
            if self._entry(key, False):
                raise BadModel(f"the file sets tokenizer.ggml.{key}, which this example does not have")
        self._no_token = len(tokens)
        numbers = {token: number for number, token in enumerate([*tokens, _NO_TOKEN])}
        self.tokenizer = self._of_bytes(numbers) if kind == "gpt2" else self._of_pieces(numbers)

        starts = self._entry("add_bos_token", kind == "llama" or self._entry("pre", "") == "llama-bpe")
        self._start = [self._entry("bos_token_id", 1 if kind == "llama" else None)] if starts else []
        self._end = [self._entry("eos_token_id")] if self._entry("add_eos_token", False) else []
        by_key = {self._entry(f"{name}_token_id", -1) for name in _END_KEYS}
        by_text = {numbers[text] for text in _ENDS if text in numbers}
        self.ends = (by_key | by_text) - {-1}

        types = dict(enumerate(self._entry("token_type", ())))
        types |= dict.fromkeys([*self._start, *by_text], TokenType.CONTROL)
        self.tokenizer.add_tokens(
            [
                AddedToken(token, special=types[number] == TokenType.CONTROL, normalized=False)
                for number, token in enumerate(tokens)
                if types.get(number) in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
            ]
        )

    def encode(self, text: str) -> list[int]:
        """With the tokens that the model wants before and after a text, unless the text has them."""
        encoded = self.tokenizer.encode(text)
        tokens: list[int] = encoded.ids
        if self._no_token in tokens:
            start, stop = encoded.offsets[tokens.index(self._no_token)]
            raise BadModel(f"the vocabulary has no token for {text[start:stop]!r}")
        before = [] if tokens[:1] == self._start else self._start
        after = [] if tokens[-1:] == self._end else self._end
        return [*before, *tokens, *after]

    def _entry(self, key: str, default: Any = None) -> Any:
        if (value := self._metadata.get(f"tokenizer.ggml.{key}", default)) is None:
            raise BadModel(
                f"the file has no tokenizer.ggml.{key}, so it cannot work on text; --bench needs none"
            )
        return value

    def _of_bytes(self, numbers: dict[str, int]) -> Tokenizer:
        splitters = word_splitters()
        if (splitter := self._entry("pre", "") or "default") not in splitters:
            raise BadModel(f"the pre-tokenizer is {splitter!r}, and this example has {', '.join(splitters)}")
        merges = [tuple(merge.split(" ")) for merge in self._entry("merges")]
        whole_words = splitter == "llama-bpe"
        tokenizer = Tokenizer(models.BPE(numbers, merges, unk_token=_NO_TOKEN, ignore_merges=whole_words))
        tokenizer.pre_tokenizer = splitters[splitter]
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _of_pieces(self, numbers: dict[str, int]) -> Tokenizer:
        """SentencePiece joins the two neighbours whose union has the highest score."""
        scores: Sequence[float] = self._entry("scores")
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(self._entry("tokens"), key=lambda piece: -scores[numbers[piece]])
            for cut in range(1, len(piece))
            if piece[:cut] in numbers and piece[cut:] in numbers
        ]
        tokenizer = Tokenizer(models.BPE(numbers, merges, unk_token=_NO_TOKEN, byte_fallback=True))
        prefix = _SPACE if self._entry("add_space_prefix", True) else ""
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(prefix), normalizers.Replace(" ", _SPACE)]
        )
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        )
        return tokenizer
