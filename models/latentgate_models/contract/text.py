"""Requests and events of text models."""

from typing import Any, Literal

from msgspec import field

from latentgate_models.contract.value import Value

Json = dict[str, Any]
FinishReason = Literal["stop", "length", "tool_calls"]


class Chat(Value):
    """A conversation, in the form that chat templates take."""

    messages: list[Json]
    tools: list[Json] = []
    template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # Files, by their SHA-256. A message that shows some has a list for its `content`, of
    # {"type": "text", "text": ...} and {"type": "image", "image": SHA-256, "detail": ...}.
    images: dict[str, bytes] = {}


Prompt = str | list[int] | Chat


class Sampling(Value):
    """How a token is chosen. `None` leaves a setting to the checkpoint's generation config."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 keeps every token
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}


class ToolChoice(Value):
    mode: Literal["none", "auto", "required"] = "auto"
    name: str | None = None  # the one tool that must be called
    parallel: bool = True
    allowed: list[str] | None = None  # the tools that may be called, though the prompt has all


class Grammar(Value):
    """What a reply must match, where that is no JSON schema."""

    kind: Literal["regex", "choice", "grammar"]  # a grammar is in Lark or GBNF
    options: list[str]  # only a choice has several


class TextRequest(Value, tag="text"):
    """Choice `p * n + i` is the i-th continuation of prompt p."""

    prompts: list[Prompt]
    n: int = 1
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # `None` allows the rest of the context
    min_tokens: int = 0
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logprobs: int | None = None  # alternatives to report beside each token's own logprob
    echo: bool = False
    json_schema: Json | None = None
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    add_special_tokens: bool = True  # to a prompt that is a string
    suffix: str = ""  # for diffusion: the text after the gap
    num_inference_steps: int | None = None  # for diffusion: passes over each block
    cache_salt: str = ""  # only requests with the same one share a prefix cache
    grammar: Grammar | None = None
    truncate_prompt_tokens: int | None = None  # keeps a prompt's last tokens; -1, all that fit
    prompt_logprobs: int | None = None  # alternatives to report for each of a prompt's tokens
    return_token_ids: bool = False


class TokenizeRequest(Value, tag="tokenize"):
    """Turns a text or a chat into tokens, or tokens into text."""

    prompt: Prompt
    add_special_tokens: bool = True


class Tokenized(Value, tag="tokenized"):
    tokens: list[int]
    text: str
    context_length: int


class Logprob(Value):
    piece: bytes  # the token's own bytes, which need not be whole characters
    value: float | None  # a prompt's first token has none
    top: list[tuple[bytes, float]] = []
    offset: int = 0  # characters of the choice's text before this token


class RankedToken(Value):
    token: int
    piece: bytes
    logprob: float
    rank: int | None = None  # from 1; known only among the alternatives


class CallDelta(Value):
    """More of a tool call. The first delta of a call has its name."""

    index: int
    name: str | None = None
    arguments: str = ""


class Echo(Value, tag="echo"):
    """A choice's prompt, sent back before its first `Delta`."""

    choice: int
    text: str
    logprobs: list[Logprob] = []
    tokens: list[int] = []  # with `return_token_ids`
    ranked: list[list[RankedToken]] = []  # with `prompt_logprobs`, from the second token on


class Delta(Value, tag="delta"):
    """One chosen token and all that it releases to the client. Replay needs only the tokens."""

    choice: int
    token: int | None  # `None` ends a choice that was allowed no tokens
    text: str = ""
    reasoning: str = ""
    calls: list[CallDelta] = []
    logprob: Logprob | None = None
    finish: FinishReason | None = None
    stop: str | None = None  # the stop string that finished it
