"""The text endpoints' request bodies, and the engine requests that they become."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, ConfigDict, Field, StrictInt, model_validator

from latentgate.gateway.desk import Generation
from latentgate.gateway.json import Body, Items
from latentgate.gateway.messages import Conversation, Message, Schema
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

# Fields of OpenAI, vLLM and llama.cpp that change the result and that we do not implement, under
# what to do instead. Each is accepted when it is empty or, if it is in OFF, has a value there.
REMEDIES = {
    "use `tools` and `tool_choice`": "functions function_call",
    "use `response_format`": "guided_json guided_regex guided_choice guided_grammar "
    "structured_outputs grammar json_schema",
    "use `logit_bias`": "bad_words allowed_token_ids",
    "use `echo` with `logprobs` on /v1/completions": "prompt_logprobs echo",
    "use `n`": "best_of use_beam_search length_penalty",
    "use `temperature`, `top_p`, `top_k`, `min_p` and the penalties": "mirostat dynatemp_range "
    "dry_multiplier xtc_probability top_a typical_p tfs_z no_repeat_ngram_size",
    "leave it out": "audio modalities verbosity moderation chat_template documents lora "
    "continue_final_message include_stop_str_in_output truncate_prompt_tokens prompt_embeds "
    "skip_special_tokens web_search_options add_special_tokens suffix",
}
UNSUPPORTED = {name: remedy for remedy, names in REMEDIES.items() for name in names.split()}
OFF: dict[str, Sequence[object]] = {
    **dict.fromkeys(
        ["best_of", "length_penalty", "typical_p", "tfs_z", "skip_special_tokens"], (1,)
    ),
    **dict.fromkeys(["prompt_logprobs", "web_search_options"], ()),
    "function_call": ["none"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
}

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
LIMIT = AliasChoices("max_tokens", "max_completion_tokens", "n_predict")
ADD_SPECIAL = Field(True, description="For a string `prompt`: add BOS if the model does.")
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(max_length=1000)]


class StreamOptions(Body):
    include_usage: bool = False


class NamedSchema(Body):
    schema_: Schema = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(None, alias="schema", description="llama.cpp's spelling.")

    def required(self) -> Json | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if schema is None and self.type == "json_schema":
            raise RequestError("Give the schema in `json_schema.schema`.", "response_format")
        return {"type": "object"} if schema is None else schema


class TextBody(Generation):
    """Sampling fields that are left out follow the checkpoint's generation config."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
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

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            for name in UNSUPPORTED.keys() & fields.keys() - cls.model_fields.keys():
                if fields[name] not in (None, *OFF.get(name, (False, "", [], {}))):
                    raise RequestError(f"`{name}` is not supported: {UNSUPPORTED[name]}.", name)
        return fields

    def _request(self, prompts: list[Prompt], max_tokens: int | None, **more: Any) -> TextRequest:
        if len(prompts) * self.n > MAX_CHOICES:
            message = (
                f"{len(prompts)} prompts x {self.n} is over the limit of {MAX_CHOICES} choices."
            )
            raise RequestError(message, "prompt")
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise RequestError(f"`min_tokens` is over `max_tokens`, {max_tokens}.", "min_tokens")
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
            **more,
        )


class CompletionBody(TextBody):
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


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatBody(TextBody, Conversation):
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
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, description="`none` turns a model's thinking off.")

    def request(self) -> TextRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        effort = self.reasoning_effort
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        limit = self.max_completion_tokens
        return self._request(
            [self.chat(**thinking) if effort else self.chat()],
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
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": EXAMPLE_MODEL, "prompt": "Hello there"}]}
    )

    model: str | None = None
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = ADD_SPECIAL

    def request(self) -> TokenizeRequest:
        if (self.prompt is None) != bool(self.messages):
            raise RequestError("Give either `prompt` or `messages`.", "prompt")
        prompt = self.chat() if self.prompt is None else self.prompt
        return TokenizeRequest(prompt, self.add_special_tokens)


class DetokenizeBody(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"model": EXAMPLE_MODEL, "tokens": [19556, 665]}]}
    )

    model: str | None = None
    tokens: Items[TokenId]
