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
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def word_splitters() -> dict[str, Any]:
    """By llama.cpp's names for the ways to cut text before merging its bytes."""
    words, uncut = (pre_tokenizers.ByteLevel(False, use_regex=cuts) for cuts in (True, False))
    return {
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
        numbers = {token: number for number, token in enumerate(tokens)}
        self.tokenizer = self._of_bytes(numbers) if kind == "gpt2" else self._of_pieces(numbers)
        types = zip(tokens, self._entry("token_type", ()), strict=False)
        self.tokenizer.add_tokens(
            [
                AddedToken(token, special=type == TokenType.CONTROL, normalized=False)
                for token, type in types
                if type in (TokenType.CONTROL, TokenType.USER_DEFINED)
            ]
        )
        starts = self._entry("add_bos_token", kind == "llama" or self._entry("pre", "") == "llama-bpe")
        self._start = [self._entry("bos_token_id")] if starts else []
        self.ends = {self._entry(f"{name}_token_id", -1) for name in ("eos", "eot")}

    def encode(self, text: str) -> list[int]:
        return [*self._start, *self.tokenizer.encode(text).ids]

    def _entry(self, key: str, default: Any = None) -> Any:
        if (value := self._metadata.get(f"tokenizer.ggml.{key}", default)) is None:
            raise BadModel(
                f"the file has no tokenizer.ggml.{key}, so it cannot work on text; --bench needs none"
            )
        return value

    def _of_bytes(self, numbers: dict[str, int]) -> Tokenizer:
        splitters = word_splitters()
        if (splitter := self._entry("pre", "gpt-2")) not in splitters:
            raise BadModel(f"the pre-tokenizer is {splitter!r}, and this example has {', '.join(splitters)}")
        merges = [tuple(merge.split(" ")) for merge in self._entry("merges")]
        tokenizer = Tokenizer(models.BPE(numbers, merges, ignore_merges=splitter == "llama-bpe"))
        tokenizer.pre_tokenizer, tokenizer.decoder = splitters[splitter], decoders.ByteLevel()
        return tokenizer

    def _of_pieces(self, numbers: dict[str, int]) -> Tokenizer:
        """SentencePiece joins the two neighbours whose union has the highest score."""
        scores: Sequence[float] = self._entry("scores")
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(numbers, key=lambda piece: -scores[numbers[piece]])
            for cut in range(1, len(piece))
            if piece[:cut] in numbers and piece[cut:] in numbers
        ]
        tokenizer = Tokenizer(models.BPE(numbers, merges, byte_fallback=True))
        prefix = _SPACE if self._entry("add_space_prefix", True) else ""
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(prefix), normalizers.Replace(" ", _SPACE)]
        )
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        )
        return tokenizer
