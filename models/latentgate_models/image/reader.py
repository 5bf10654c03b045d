"""A text encoder with its tokenizer, and the part of a prompt that it has room for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from latentgate_models.image.parts import Parts


@dataclass(frozen=True)
class Fit:
    tokens: int  # in the whole prompt, with the marks around it
    limit: int
    kept: str
    cut: str | None = None

    @property
    def read(self) -> int:
        return min(self.tokens, self.limit)


class Reader:
    def __init__(
        self,
        parts: Parts,
        suffix: str,
        kind: Any,
        length: int | None = None,
        frame: Callable[[Any, str], str] = lambda tokenizer, prompt: prompt,
    ) -> None:
        self.tokenizer = parts.tokenizer(f"tokenizer{suffix}")
        self.network = parts.network(f"text_encoder{suffix}", kind)
        self.length = length or self.tokenizer.model_max_length
        self._frame = frame
        self._marks = len(self.tokenizer(frame(self.tokenizer, "")).input_ids)

    def fit(self, prompt: str) -> Fit:
        spans = self.tokenizer(
            prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        ).offset_mapping
        tokens, room = len(spans) + self._marks, self.length - self._marks
        if tokens <= self.length:
            return Fit(tokens, self.length, prompt)
        end = spans[room][0]
        return Fit(tokens, self.length, prompt[:end].rstrip(), prompt[end:].strip())

    def tokens(self, prompt: str) -> Any:
        """`input_ids` and `attention_mask`, each [1, length]."""
        return self.tokenizer(
            self._frame(self.tokenizer, prompt),
            padding="max_length",
            max_length=self.length,
            truncation=True,
            return_tensors="pt",
        ).to(self.network.device)

    def read(self, prompt: str, **options: Any) -> Any:
        """The encoder's output with the padding attended to, as most image models were trained."""
        return self.network(self.tokens(prompt).input_ids, **options)
