"""The text endpoints' request bodies, and the engine requests that they become."""

from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, ConfigDict, Field, StrictInt

from latentgate.gateway import text_unsupported
from latentgate.gateway.desk import Generation
from latentgate.gateway.json import Body, Items
from latentgate.gateway.messages import Conversation, Message, NamedTool, Schema
from latentgate_models.contract import RequestError
from latentgate_models.contract.text import (
    Json,
    Prompt,
    Sampling,
    TextRequest,
    TokenizeRequest,
    ToolChoice,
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


class NamedSchema(Body):
    unsupported = text_unsupported.NAMED_SCHEMA

    schema_: Schema | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(None, alias="schema", description="llama.cpp's spelling.")

    def required(self) -> Json | None:
        if self.type == "text":
            return None
        if self.json_schema and self.json_schema.schema_ is not None:
            return self.json_schema.schema_
        if self.schema_ is None and self.type == "json_schema" and not self.json_schema:
            raise RequestError("Give the schema in `json_schema.schema`.", "response_format")
        return {"type": "object"} if self.schema_ is None else self.schema_


class TextBody(Generation):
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
            json_schema=self.response_format.required() if self.response_format else None,
            num_inference_steps=self.num_inference_steps,
            cache_salt=self._salt_digest(),
            **more,
        )


class CompletionBody(TextBody):
    unsupported = text_unsupported.COMPLETION
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"model": EXAMPLE_MODEL, "prompt": "Once upon a time", "max_tokens": 32}]
        }
    )

    prompt: str | Items[TokenId] | Items[str] | Items[Items[TokenId]]
    max_tokens: Count = Field(16, validation_alias=LIMIT)
    add_special_tokens: bool = ADD_SPECIAL
    suffix: str = Field("", description="For masked models: `max_tokens` fill the gap up to it.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)

    def request(self) -> TextRequest:
        prompt: Any = self.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts = prompt if several else [prompt]
        return self._request(
            prompts,
            self.max_tokens,
            logprobs=self.logprobs,
            echo=self.echo,
            suffix=self.suffix,
            add_special_tokens=self.add_special_tokens,
        )


class ChatBody(TextBody, Conversation):
    unsupported = text_unsupported.CHAT
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "model": EXAMPLE_MODEL,
                    "messages": [{"role": "user", "content": "Why is the sky blue?"}],
                    "max_completion_tokens": 64,
                }
            ]
        }
    )

    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = Field(None, description="By default, all that fit.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    parallel_tool_calls: bool = True

    def request(self) -> TextRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        limit = self.max_completion_tokens
        return self._request(
            [self.chat()],
            self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs if self.logprobs else None,
            tool_choice=self._tool_choice(),
        )

    def _tool_choice(self) -> ToolChoice:
        choice, names = self.tool_choice, [tool.function.name for tool in self.tools]
        if isinstance(choice, NamedTool):
            if choice.function.name not in names:
                raise RequestError(
                    f"`tool_choice` must name one of `tools`: {names}.", "tool_choice"
                )
            return ToolChoice("required", choice.function.name, parallel=False)
        if choice == "required" and not names:
            raise RequestError("`tool_choice: required` needs `tools`.", "tool_choice")
        return ToolChoice(choice, parallel=self.parallel_tool_calls)


class TokenizeBody(Conversation):
    unsupported = text_unsupported.TOKENIZE
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": EXAMPLE_MODEL, "prompt": "Hello there"}]}
    )

    model: str | None = None
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = ADD_SPECIAL

    def request(self) -> TokenizeRequest:
        if (self.prompt is None) != bool(self.messages):
            raise RequestError("Give either `prompt` or `messages`.", "prompt")
        if (
            self.messages
            and self.add_special_tokens
            and "add_special_tokens" in self.model_fields_set
        ):
            message = "The chat template adds the special tokens: leave `add_special_tokens` out."
            raise RequestError(message, "add_special_tokens")
        prompt = self.chat() if self.prompt is None else self.prompt
        return TokenizeRequest(prompt, self.add_special_tokens)


class DetokenizeBody(Body):
    unsupported = text_unsupported.DETOKENIZE
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": EXAMPLE_MODEL, "tokens": [19556, 665]}]}
    )

    model: str | None = None
    tokens: Items[TokenId]
