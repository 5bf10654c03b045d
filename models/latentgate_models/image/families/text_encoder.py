"""A text encoder with its tokenizer, and the part of a prompt that it has room for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from latentgate_models.image.components import Components


@dataclass(frozen=True)
class TruncatedPrompt:
    tokens: int  # in the whole prompt, with the special tokens around it
    limit: int
    kept: str
    cut: str | None = None

    @property
    def input_tokens(self) -> int:
        return min(self.tokens, self.limit)


class TextEncoder:
    def __init__(
        self,
        components: Components,
        suffix: str,
        kind: Any,
        length: int | None = None,
        template: Callable[[Any, str], str] = lambda tokenizer, prompt: prompt,
    ) -> None:
        self.tokenizer = components.tokenizer(f"tokenizer{suffix}")
        self.network = components.network(f"text_encoder{suffix}", kind)
        self.length = length or self.tokenizer.model_max_length
        self._template = template
        self._special_tokens = len(self.tokenizer(template(self.tokenizer, "")).input_ids)

    def truncate(self, prompt: str) -> TruncatedPrompt:
        spans = self.tokenizer(
            prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        ).offset_mapping
        tokens, room = len(spans) + self._special_tokens, self.length - self._special_tokens
        if tokens <= self.length:
            return TruncatedPrompt(tokens, self.length, prompt)
        end = spans[room][0]
        return TruncatedPrompt(tokens, self.length, prompt[:end].rstrip(), prompt[end:].strip())

    def tokenize(self, prompt: str) -> Any:
        """`input_ids` and `attention_mask`, each [1, length]."""
        return self.tokenizer(
            self._template(self.tokenizer, prompt),
            padding="max_length",
            max_length=self.length,
            truncation=True,
            return_tensors="pt",
        ).to(self.network.device)

    def encode(self, prompt: str, **options: Any) -> Any:
        """The encoder's output with the padding attended to, as most image models were trained."""
        return self.network(self.tokenize(prompt).input_ids, **options)
