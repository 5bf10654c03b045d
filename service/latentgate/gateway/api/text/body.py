"""The request fields that text endpoints share, and the engine request that they become."""

from hashlib import sha256
from typing import Annotated, Any

from pydantic import AliasChoices, Field, StrictInt

from latentgate.gateway.api.text.structured_outputs import (
    ResponseFormat,
    StructuredOutputs,
    required_form,
)
from latentgate.gateway.json import Body, Items
from latentgate.gateway.submit import GenerationBody
from latentgate_models.contract import RequestError
from latentgate_models.contract.text import (
    Grammar,
    Prompt,
    Sampling,
    TextRequest,
)

MAX_CHOICES = 128

EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]

Count = Annotated[int, Field(ge=0, lt=2**31)]

LIMIT = AliasChoices("max_tokens", "max_completion_tokens", "n_predict")

ADD_SPECIAL = Field(
    True,
    validation_alias=AliasChoices("add_special_tokens", "add_special"),
    description="For a string `prompt`: add BOS if the model does.",
)

Penalty = Annotated[float, Field(ge=-2, le=2)]

Stop = Annotated[str, Field(max_length=1000)]

Salt = Annotated[str, Field(max_length=1024)]


class StreamOptions(Body):
    include_usage: bool = False


class TextBody(GenerationBody):
    """Sampling fields that are left out follow the checkpoint's generation config."""

    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    max_tokens: Count | None = Field(None, validation_alias=LIMIT)
    min_tokens: Count = Field(0, description="Nothing but `max_tokens` ends a choice before this.")
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31, description="0 or -1 keeps every token.")
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    repeat_last_n: int = Field(-1, description="With a penalty, only -1: the whole context.")
    logit_bias: dict[Count, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=10_000, fail_fast=True
    )
    stop: Stop | Annotated[Items[Stop], Field(max_length=64)] = []
    stop_token_ids: Items[TokenId] = Field([], max_length=1024)
    ignore_eos: bool = False
    num_inference_steps: int | None = Field(
        None, ge=1, le=1024, description="For diffusion models: passes over each block."
    )
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, lt=2**31, description="Keeps a prompt's last tokens; -1 keeps all that fit."
    )
    prompt_logprobs: int | None = Field(
        None, ge=0, le=20, description="Scores the prompt's tokens, with so many alternatives."
    )
    return_token_ids: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    cache_salt: Salt = Field(
        "", description="Only requests with the same salt share a prefix cache."
    )
    extra_key: Salt = Field("", description="SGLang's second salt.")

    def _salt_digest(self) -> str:
        """A salt is a secret, so it is not stored."""
        salts = self.cache_salt, self.extra_key
        return sha256(ascii(salts).encode()).hexdigest() if any(salts) else ""

    def _request(self, prompts: list[Prompt], max_tokens: int | None, **more: Any) -> TextRequest:
        if len(prompts) * self.n > MAX_CHOICES:
            message = (
                f"{len(prompts)} prompts x {self.n} is over the limit of {MAX_CHOICES} choices."
            )
            raise RequestError(message, "prompt")
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise RequestError(f"`min_tokens` is over `max_tokens`, {max_tokens}.", "min_tokens")
        penalties = (
            (self.repetition_penalty or 1) - 1,
            self.presence_penalty,
            self.frequency_penalty,
        )
        if self.repeat_last_n != -1 and any(penalties):
            message = "`repeat_last_n` is not supported: penalties have no window, so use -1."
            raise RequestError(message, "repeat_last_n")
        if self.truncate_prompt_tokens == 0:
            message = "`truncate_prompt_tokens` is at least 1, or -1 for all that fit."
            raise RequestError(message, "truncate_prompt_tokens")
        form = required_form(self.response_format, self.structured_outputs)
        sampling = Sampling(
            self.temperature,
            self.top_p,
            self.top_k and max(self.top_k, 0),
            self.min_p,
            self.repetition_penalty,
            self.presence_penalty,
            self.frequency_penalty,
            self.logit_bias,
        )
        return TextRequest(
            prompts,
            self.n,
            sampling,
            max_tokens,
            self.min_tokens,
            [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop],
            self.stop_token_ids,
            self.ignore_eos,
            json_schema=form if isinstance(form, dict) else None,
            grammar=form if isinstance(form, Grammar) else None,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            prompt_logprobs=self.prompt_logprobs,
            return_token_ids=self.return_token_ids,
            num_inference_steps=self.num_inference_steps,
            cache_salt=self._salt_digest(),
            **more,
        )
