"""A text encoder with its tokenizer, and the part of a prompt that it has room for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from latentgate_models.contract import RequestError
from latentgate_models.image.components import Components

Template = Callable[[Any, str], str]  # (tokenizer, prompt) -> text, with all its special tokens


@dataclass(frozen=True)
class TruncatedPrompt:
    tokens: int  # in the whole prompt, with the special tokens around it
    limit: int
    kept: str
    cut: str | None = None

    @classmethod
    def of(cls, tokenizer: Any, prompt: str, limit: int, special: int) -> "TruncatedPrompt":
        """`special` tokens of the `limit` are not the prompt's."""
        spans = tokenizer(
            prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        ).offset_mapping
        if (tokens := len(spans) + special) <= limit:
            return cls(tokens, limit, prompt)
        end = spans[limit - special][0]
        return cls(tokens, limit, prompt[:end].rstrip(), prompt[end:].strip())

    @property
    def input_tokens(self) -> int:
        return min(self.tokens, self.limit)

    def checked(self, may_cut: bool, param: str) -> "TruncatedPrompt":
        if self.cut is not None and not may_cut:
            raise RequestError(
                f"{param} has {self.tokens} tokens, but this model reads {self.limit}. "
                "Shorten it, or set truncate_prompt to true.",
                param,
                "context_length_exceeded",
            )
        return self


class TextEncoder:
    def __init__(
        self,
        components: Components,
        suffix: str,
        kind: Any,
        length: int | None = None,
        template: Template | None = None,
    ) -> None:
        self.tokenizer = components.tokenizer(f"tokenizer{suffix}")
        self.network = components.network(f"text_encoder{suffix}", kind)
        if hasattr(self.network, "lm_head"):  # only hidden states are read
            self.network.lm_head = torch.nn.Identity()
        self.length = length or self.tokenizer.model_max_length
        self._template, self._device = template, components.device
        self._special_tokens = self.tokenize("", padding=False).input_ids.shape[1]

    def truncate(self, prompt: str, limit: int | None = None) -> TruncatedPrompt:
        limit = limit or self.length
        return TruncatedPrompt.of(self.tokenizer, prompt, limit, self._special_tokens)

    def tokenize(self, prompt: str, padding: bool = True) -> Any:
        """`input_ids` and `attention_mask`, each [1, length]."""
        return self.tokenizer(
            self._template(self.tokenizer, prompt) if self._template else prompt,
            add_special_tokens=not self._template,
            padding=padding and "max_length",
            max_length=self.length,
            truncation=True,
            return_token_type_ids=False,
            return_tensors="pt",
        ).to(self._device)

    def encode(self, prompt: str, **options: Any) -> Any:
        """The encoder's output with the padding attended to, as most image models were trained."""
        return self.network(self.tokenize(prompt).input_ids, **options)

    def chunks(self, prompt: str) -> tuple[Tensor, Tensor]:
        """All of `prompt`, as CLIP's input ids and attention mask, each [chunks, length]."""
        tokens = self.tokenizer(
            prompt,
            padding="max_length",
            max_length=self.length,
            truncation=True,
            return_overflowing_tokens=True,
            return_tensors="pt",
        )
        return tokens.input_ids.to(self._device), tokens.attention_mask.to(self._device)

    def encode_chunks(self, prompt: str, every: bool = True) -> tuple[Tensor, Any]:
        """CLIP's last layer but one, [1, chunks * length, width], and its whole output."""
        ids = self.chunks(prompt)[0]
        output = self.network(ids if every else ids[:1], output_hidden_states=True)
        return output.hidden_states[-2].flatten(0, 1)[None], output


def side_by_side(states: Sequence[Tensor]) -> Tensor:
    """Several CLIPs' states, token by token. One that needed fewer chunks is padded with zeros."""
    length = max(each.shape[1] for each in states)
    return torch.cat([F.pad(each, (0, 0, 0, length - each.shape[1])) for each in states], -1)


def as_chat(tokenizer: Any, prompt: str, thinking: bool) -> str:
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=thinking,
    )
