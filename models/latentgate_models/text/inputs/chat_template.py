"""Conversations to tokens, through the checkpoint's chat template."""

import inspect
import json
import re
from datetime import UTC, datetime
from hashlib import sha256

import msgspec
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from latentgate_models.contract import RequestError
from latentgate_models.contract.text import Chat, Json
from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.outputs import tool_parser

TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
TOOL_BRIEF = """You can call these functions:
{tools}

To call one, reply in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer = vocabulary.tokenizer
        found = tokenizer.chat_template or ""  # some checkpoints have a second one for tools
        self._source: str = "".join(found.values()) if isinstance(found, dict) else found
        self._own_format = tool_parser.detect_format(self._source)
        self.call_format = self._own_format or tool_parser.QWEN
        self.thinks = tool_parser.THINK in self._source or tool_parser.END_THINK in self._source
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        controls = [
            text
            for text, token in vocabulary.added.items()
            if token in vocabulary.special or (text in self._source and text.strip())
        ]
        longest_first = sorted(controls, key=len, reverse=True)
        self._controls = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(self, chat: Chat, now: int, max_bytes: int = 1 << 20) -> list[int]:
        if not self._source:
            raise RequestError("This model has no chat template: use /v1/completions.", "model")
        if reserved := self._reserved & chat.template_kwargs.keys():
            message = f"`chat_template_kwargs` cannot set {min(reserved)!r}."
            raise RequestError(message, "chat_template_kwargs")
        # A role marker that a client spells out, in a value or a key, is marked to stay text.
        marked = mark_control_tokens(msgspec.json.encode(chat).decode(), self._controls)
        chat = msgspec.json.decode(marked, type=Chat)
        messages, tools = list(map(self._adapt, chat.messages)), chat.tools
        if not self._own_format:
            messages, tools = _in_plain_turns(messages, tools), []
        try:
            # The job's own date, so that a replay after midnight reads the same prompt.
            date = datetime.fromtimestamp(now, UTC)
            source = self._tokenizer.get_chat_template(None, tools or None)
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=TODAY.sub(lambda call: json.dumps(date.strftime(call[2])), source),
                add_generation_prompt=chat.add_generation_prompt,
                tokenize=False,
                **chat.template_kwargs,
            )
            if (size := len(text.encode())) > 2 * max_bytes:  # as by indenting deep JSON
                raise ValueError(f"it wrote {size} bytes, over the limit of {2 * max_bytes}")
            return encode_marked_chat(self._tokenizer, text)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and fails in any way it likes
            message = f"The model's chat template refused these messages: {error}"
            raise RequestError(message, "messages") from None

    def _adapt(self, message: Json) -> Json:
        """Put calls and results in a form that this template will print."""
        calls = message.get("tool_calls", [])
        if (
            self.call_format.marker == tool_parser.MISTRAL.marker
        ):  # it insists on ids of nine characters
            if calls:
                return message | {"tool_calls": [c | {"id": _nine(c["id"])} for c in calls]}
            if message["role"] == "tool":
                return message | {"tool_call_id": _nine(message.get("tool_call_id", ""))}
        if calls and not (self._own_format and "tool_calls" in self._source):
            return {
                "role": "assistant",
                "content": message["content"] + self.call_format.write(calls),
            }
        return message


def _nine(call_id: str) -> str:
    return sha256(call_id.encode()).hexdigest()[:9]


def _in_plain_turns(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that knows no tools: they head the first message, and the user gives results.

    Results in a row become one turn, since some templates insist that roles alternate.
    """
    turns: list[Json] = []
    open_turn = False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if open_turn and message["role"] == "user":
            turns[-1]["content"] += f"\n{message['content']}"
        else:
            turns.append(message)
        open_turn = role == "tool"
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        turns[0]["content"] = f"{TOOL_BRIEF.format(tools=listed)}\n\n{turns[0]['content']}"
    return turns
