"""Text to tokens, and each token's own bytes."""

from collections.abc import Iterable
from pathlib import Path

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from latentgate_models.contract import RequestError
from latentgate_models.loader.checkpoint import read_tokenizer


class Vocabulary:
    def __init__(
        self, folder: Path, size: int, ends: Iterable[int | None], chat_template: str | None = None
    ) -> None:
        """`size` is the number of logits, and `ends` the checkpoint's end tokens."""
        tokenizer = read_tokenizer(folder)
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        added = tokenizer.added_tokens_decoder
        self.tokenizer, self.size = tokenizer, size
        self.added: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special = frozenset(i for i, token in added.items() if token.special and i < size)
        known = range(min(size, len(tokenizer)))
        self.ends = frozenset(
            t for t in (*ends, tokenizer.eos_token_id) if t is not None and t in known
        )
        self.guide: LLTokenizer | None
        try:
            self.guide = from_tokenizer(
                tokenizer, max(size, len(tokenizer)), sorted(self.ends) or None
            )
            self.pieces = [self.guide.decode_bytes([token]) for token in known]
        except ValueError:  # its tokens are whole characters, as WordPiece's are, and not bytes
            self.guide, word = None, self.encode("a", special=False)
            skip = len(self.decode(word))
            self.pieces = [self.decode([*word, token])[skip:].encode() for token in known]
        self.pieces += [b""] * (size - len(known))
        self.longest_piece = max(map(len, self.pieces))
        # SentencePiece puts a space before a text's first word, and takes it away on decoding.
        self.adds_space = self.pieces[self.encode("a", special=False)[0]].startswith(b" ")

    def agrees_with(self, other: "Vocabulary") -> bool:
        """Whether ordinary tokens have the same ids in both."""
        extra = {*self.added.values(), *other.added.values()}
        pairs = enumerate(zip(self.pieces, other.pieces, strict=False))
        return all(ours == theirs or token in extra for token, (ours, theirs) in pairs)

    def encode(self, text: str, special: bool = True) -> list[int]:
        """With `special`, adds what the tokenizer puts around a text, such as BOS."""
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def check(self, tokens: Iterable[int], field: str) -> None:
        if (highest := max(tokens, default=0)) >= self.size:
            message = f"`{field}` has the token {highest}; this model's ids end at {self.size - 1}."
            raise RequestError(message, field)
