"""Turns a request's texts into token ids, within the model's length."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from latentgate_models import budget
from latentgate_models.contract import RequestError
from latentgate_models.contract.pooling import EmbedRequest, RerankRequest
from latentgate_models.loader.checkpoint import read_tokenizer
from latentgate_models.text.pooling.config import PoolingConfig

CHARACTERS_PER_TOKEN = 64  # no more of a text than this is tokenized, for each token that fits
BATCH = 16  # inputs that are tokenized at once
MAX_TOKENS = 1_000_000  # of one request


class Input(NamedTuple):
    tokens: list[int]
    types: list[int] | None = None  # which of a pair each token belongs to
    prompt: int = 0  # leading tokens that are the checkpoint's prompt


@dataclass
class PoolingTokenizer:
    config: PoolingConfig
    positions: int  # that the network has
    vocabulary: int
    _lock: Lock = field(default_factory=Lock)  # truncation is state of the tokenizer

    def __post_init__(self) -> None:
        folder, options = self.config.transformer.folder, self.config.transformer.options
        self._tokenizer = tokenizer = read_tokenizer(folder)
        self.length = min(
            options.get("max_seq_length") or tokenizer.model_max_length, self.positions
        )
        self._lower = options.get("do_lower_case", False)
        self._messages = options.get("modality_config", {}).get("message")
        self._template_options = options.get("processing_kwargs", {}).get("chat_template", {})
        added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self._controls = re.compile("|".join(map(re.escape, added)) or "(?!)")
        [marked] = self._encode([("a",)], "", None)
        bare = tokenizer("a", add_special_tokens=False)["input_ids"]
        start = (
            marked.tokens.index(bare[0]) if bare[0] in marked.tokens and not self._messages else -1
        )
        self._ends = (
            (marked.tokens[:start], marked.tokens[start + len(bare) :]) if start >= 0 else ([], [])
        )

    def encode(self, request: EmbedRequest | RerankRequest) -> list[Input]:
        limit = self.length if request.truncate in (None, -1) else request.truncate
        shortest = self._tokenizer.num_special_tokens_to_add(pair=True) + 2
        if not shortest <= limit <= self.length:
            message = f"`truncate_prompt_tokens` is -1, or from {shortest} to {self.length}."
            raise RequestError(message, "truncate_prompt_tokens")
        cut = None if request.truncate is None else limit
        name = "documents" if isinstance(request, RerankRequest) else "input"
        inputs, total = list[Input](), 0
        for i, each in enumerate(self._inputs(request, cut)):
            if not each.tokens:
                raise RequestError(f"`{name}[{i}]` is empty.", name)
            if len(each.tokens) > limit:
                raise self._too_long(f"`{name}[{i}]` has {len(each.tokens)}", name)
            if (total := total + len(each.tokens)) > MAX_TOKENS:
                message = f"`{name}` is over the limit of {MAX_TOKENS} tokens in all. Send fewer."
                raise RequestError(message, name)
            inputs.append(each)
        return inputs

    def _inputs(self, request: EmbedRequest | RerankRequest, cut: int | None) -> Iterator[Input]:
        if isinstance(request, RerankRequest):
            pairs = [(request.query, each) for each in request.documents]
            yield from self._in_batches(pairs, self.config.default_prompt, cut)
            return
        texts = [(each,) for each in request.inputs if isinstance(each, str)]
        encoded = self._in_batches(texts, self._prompt(request.prompt_name), cut)
        for each in request.inputs:
            yield next(encoded) if isinstance(each, str) else self._given(each, request, cut)

    def _in_batches(
        self, inputs: Sequence[tuple[str, ...]], prompt: str, cut: int | None
    ) -> Iterator[Input]:
        """A long query counts once for each document, so a small body can be much text."""
        for start in range(0, len(inputs), BATCH):
            budget.check_cancelled()
            yield from self._encode(inputs[start : start + BATCH], prompt, cut)

    def _prompt(self, name: str | None) -> str:
        if name is None:
            return self.config.default_prompt
        if name not in self.config.prompts:
            message = f"This model's prompts are {list(self.config.prompts)}."
            raise RequestError(message, "prompt_name")
        return self.config.prompts[name]

    def _given(self, tokens: list[int], request: EmbedRequest, cut: int | None) -> Input:
        first, last = self._ends
        end = len(tokens) - len(last)
        if tokens[: len(first)] != first or tokens[end:] != last or max(tokens) >= self.vocabulary:
            raise RequestError(
                "These token ids are not what this model's tokenizer gives, with its special "
                "tokens. Send text: in LangChain, set `check_embedding_ctx_length=False`.",
                "input",
            )
        if request.prompt_name:
            raise RequestError("`prompt_name` needs text, not token ids.", "prompt_name")
        return Input(tokens[: min(end, cut - len(last))] + last if cut else tokens)

    def _encode(
        self, inputs: Sequence[tuple[str, ...]], prompt: str, cut: int | None
    ) -> list[Input]:
        """Each input is one text or a pair."""
        most = self.length * CHARACTERS_PER_TOKEN
        if not cut and (longest := max(len(text) for each in inputs for text in each)) > most:
            raise self._too_long(f"an input has {longest} characters", None)
        inputs = [tuple(text[:most] for text in each) for each in inputs]
        if self._messages:
            return [self._through_template(each, prompt, cut) for each in inputs]
        firsts, *seconds = zip(*inputs, strict=True)
        encoded = self._tokenize([prompt + text for text in firsts], *seconds, cut=cut)
        skipped = 0
        if prompt:
            [alone] = self._tokenize([prompt], cut=None)["input_ids"]
            skipped = len(alone) - (alone[-1] in self._tokenizer.all_special_ids)
        types = encoded.get("token_type_ids") or [None] * len(inputs)
        return [Input(*each, skipped) for each in zip(encoded["input_ids"], types, strict=True)]

    def _tokenize(self, *columns: Any, cut: int | None) -> Any:
        texts = ([text.lower() if self._lower else text for text in each] for each in columns)
        options = {"truncation": bool(cut), "max_length": cut, "return_attention_mask": False}
        with self._lock:
            return self._tokenizer(*texts, **options, verbose=False)

    def _through_template(self, texts: tuple[str, ...], prompt: str, cut: int | None) -> Input:
        """Truncation shortens the longest text, by at most half at a time, so that a pair keeps
        some of each. It leaves the template's own ending."""
        roles = ["query", "document"] if texts[1:] else ["user"]
        while True:
            turns = [("system", prompt)] * bool(prompt) + list(zip(roles, texts, strict=True))
            messages = [{"role": role, "content": self._content(text)} for role, text in turns]
            with self._lock:
                rendered = self._tokenizer.apply_chat_template(
                    messages, tokenize=False, **self._template_options
                )
                tokens = encode_marked_chat(self._tokenizer, rendered)
                longest = max(texts, key=len)
                if not cut or len(tokens) <= cut or not longest:
                    return Input(tokens)
                own = self._tokenizer(
                    longest, add_special_tokens=False, return_offsets_mapping=True
                )
            offsets = own["offset_mapping"]
            end = offsets[max(len(offsets) - (len(tokens) - cut), len(offsets) // 2)][0]
            texts = tuple(text[:end] if text is longest else text for text in texts)

    def _content(self, text: str) -> object:
        marked = mark_control_tokens(text, self._controls)
        flat = self._messages.get("format") == "flat"
        return marked if flat else [{"type": "text", "text": marked}]

    def _too_long(self, problem: str, name: str | None) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.length} tokens, but {problem}. "
            "Shorten it, or set `truncate_prompt_tokens` to -1.",
            name,
            "context_length_exceeded",
        )
