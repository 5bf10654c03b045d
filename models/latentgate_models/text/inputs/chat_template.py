"""Conversations to tokens, through the checkpoint's chat template."""

import inspect
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import msgspec
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from latentgate_models.contract import RequestError
from latentgate_models.contract.text import Chat, Json
from latentgate_models.text.inputs.image_parts import with_parts
from latentgate_models.text.inputs.template_probe import TemplateProbe
from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.outputs.formats.reply import Position, spell

logger = logging.getLogger(__name__)

TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
ENDING_TOKENS = 24  # of a prompt: enough to spell any marker


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # a template is a program, and fails in any way it likes
        message = f"The model's chat template refused these messages: {error}"
        raise RequestError(message, "messages") from None


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._tokenizer = vocabulary, (tokenizer := vocabulary.tokenizer)
        found = tokenizer.chat_template or ""  # some checkpoints have a second one for tools
        self._source: str = "".join(found.values()) if isinstance(found, dict) else found
        ends = [vocabulary.pieces[token].decode(errors="replace") for token in vocabulary.ends]
        self._style, self.reply = TemplateProbe(self._render).learn(
            self._source,
            vocabulary.added,
            list(filter(str.strip, ends)),
            getattr(tokenizer, "response_template", None) or {},
        )
        if self._source:
            self._report()
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        written = self._source + self.reply.markup(with_calls=not self._style.example)
        controls = [
            text
            for text, token in vocabulary.added.items()
            if token in vocabulary.special or (text in written and text.strip())
        ]
        # A chat is marked as JSON text, in which a token such as Gemma 4's <|"|> is escaped.
        spellings = {*controls, *(spell(text, '"') for text in controls)}
        longest_first = sorted(spellings, key=len, reverse=True)
        self._controls = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _report(self) -> None:
        reply = self.reply
        if reply.reasoning_end:
            logger.info(
                "reasoning is between %r and %r", reply.reasoning_start, reply.reasoning_end
            )
        if not reply.calls:
            logger.warning(
                "the chat template's format for tool calls was not understood: calls will arrive "
                "unparsed in `content`, and none can be required. --chat-template replaces it"
            )
        elif self._style.example:
            logger.info("the chat template lists no tools, so they will head the first message")

    def encode(self, chat: Chat, now: int, max_bytes: int = 1 << 20) -> list[int]:
        return self.tokenize(self.render(chat, now, max_bytes))

    def tokenize(self, rendered: str) -> list[int]:
        with _refusing():
            return encode_marked_chat(self._tokenizer, rendered)

    def render(self, chat: Chat, now: int, max_bytes: int) -> str:
        if not self._source:
            raise RequestError("This model has no chat template: use /v1/completions.", "model")
        if reserved := self._reserved & chat.template_kwargs.keys():
            message = f"`chat_template_kwargs` cannot set {min(reserved)!r}."
            raise RequestError(message, "chat_template_kwargs")
        # A role marker that a client spells out, in a value or a key, is marked to stay text.
        marked = mark_control_tokens(msgspec.json.encode(chat).decode(), self._controls)
        given, chat = chat, msgspec.json.decode(marked, type=Chat)
        variables = chat.template_kwargs | {"add_generation_prompt": chat.add_generation_prompt}
        if "enable_thinking" in variables and "enable_thinking" not in self._source:
            variables.setdefault("thinking", variables["enable_thinking"])  # as DeepSeek spells it
        with _refusing():
            if chat.continue_final_message:
                text = self._begun(chat, given.messages[-1]["content"], variables, now)
            else:
                text = self._render(*self._style.adapt(chat.messages, chat.tools), variables, now)
            if (size := len(text.encode())) > 2 * max_bytes:  # as by indenting deep JSON
                raise ValueError(f"it wrote {size} bytes, over the limit of {2 * max_bytes}")
            return text

    def position(self, chat: Chat, tokens: list[int]) -> Position:
        """Where the prompt leaves the model."""
        if chat.continue_final_message:
            return "reasoning" if self._open_reasoning(chat.messages[-1]["content"]) else "text"
        return self.reply.position(self._vocabulary.decode(tokens[-ENDING_TOKENS:]))

    def _open_reasoning(self, content: str) -> bool:
        start, end = self.reply.reasoning_start, self.reply.reasoning_end
        return bool(start) and content.lstrip().startswith(start) and end not in content

    def _begun(self, chat: Chat, unmarked: str, variables: Json, now: int) -> str:
        """The prompt whose last message the model is to continue."""
        if not self._open_reasoning(unmarked):
            variables = variables | {"continue_final_message": True}
            return self._render(*self._style.adapt(chat.messages, chat.tools), variables, now)
        # A template would close the reasoning, or drop it.
        variables = {"enable_thinking": True} | variables | {"add_generation_prompt": True}
        text = self._render(*self._style.adapt(chat.messages[:-1], chat.tools), variables, now)
        start = self.reply.reasoning_start
        thought = mark_control_tokens(unmarked.partition(start)[2], self._controls)
        return (text.rstrip() if text.rstrip().endswith(start) else text + start) + thought

    def _render(
        self, messages: list[Json], tools: list[Json], variables: Json, now: int = 0
    ) -> str:
        # The job's own date, so that a replay after midnight reads the same prompt.
        date = datetime.fromtimestamp(now, UTC)
        source = self._tokenizer.get_chat_template(None, tools or None)
        return self._tokenizer.apply_chat_template(
            list(map(with_parts, messages)),
            tools=tools or None,
            chat_template=TODAY.sub(lambda call: json.dumps(date.strftime(call[2])), source),
            tokenize=False,
            **variables,
        )
