"""Text to tokens, and each token's own bytes."""

from collections.abc import Iterable
from pathlib import Path

import llguidance.hf
from transformers import AutoTokenizer

from latentgate_models.contract import LoadError, RequestError


class Vocabulary:
    def __init__(self, folder: Path, size: int, ends: Iterable[int]) -> None:
        """`size` is the number of logits, and `ends` the checkpoint's end tokens."""
        self.tokenizer = tokenizer = AutoTokenizer.from_pretrained(folder)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers made one up
            raise LoadError(f"{folder} has no tokenizer files")
        self.size = size
        self.ends = frozenset({*ends, tokenizer.eos_token_id} - {None})
        self.guide = llguidance.hf.from_tokenizer(
            tokenizer, max(size, len(tokenizer)), sorted(self.ends) or None
        )
        added = tokenizer.added_tokens_decoder
        self.added: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special = frozenset(i for i, token in added.items() if token.special)
        self.pieces = [self.guide.decode_bytes([token]) for token in range(len(tokenizer))]
        self.pieces += [b""] * (size - len(tokenizer))
        self.longest_piece = max(map(len, self.pieces))
        # SentencePiece puts a space before a text's first word, and takes it away on decoding.
        self.adds_space = self.pieces[self.encode("a", special=False)[0]].startswith(b" ")

    def encode(self, text: str, special: bool = True) -> list[int]:
        """With `special`, adds what the tokenizer puts around a text, such as BOS."""
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def check(self, tokens: Iterable[int], field: str) -> None:
        if (highest := max(tokens, default=0)) >= self.size:
            message = f"`{field}` has the token {highest}; this model's ids end at {self.size - 1}."
            raise RequestError(message, field)
