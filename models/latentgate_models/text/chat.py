"""Conversations to tokens, through the checkpoint's chat template."""

import inspect
import json
from datetime import UTC, datetime
from hashlib import sha256

from latentgate_models.contract import RequestError
from latentgate_models.contract.text import Chat, Json
from latentgate_models.text import dialects
from latentgate_models.text.vocabulary import Vocabulary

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
        self._own_dialect = dialects.dialect_of(self._source)
        self.dialect = self._own_dialect or dialects.QWEN
        self.thinks = dialects.THINK in self._source or dialects.END_THINK in self._source
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}

    def encode(self, chat: Chat, now: int) -> list[int]:
        if not self._source:
            raise RequestError("This model has no chat template: use /v1/completions.", "model")
        if reserved := self._reserved & chat.template_kwargs.keys():
            message = f"`chat_template_kwargs` cannot set {min(reserved)!r}."
            raise RequestError(message, "chat_template_kwargs")
        messages, tools = list(map(self._adapt, chat.messages)), chat.tools
        if tools and not self._own_dialect:
            messages, tools = _with_brief(messages, tools), []
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=chat.add_generation_prompt,
                sanitize_control_tokens=True,  # a message that spells out a role marker is text
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                # The job's date, so that a replay after midnight reads the same prompt.
                **{
                    "strftime_now": datetime.fromtimestamp(now, UTC).strftime,
                    **chat.template_kwargs,
                },
            )
        except Exception as error:  # a template is a program, and fails in any way it likes
            message = f"The model's chat template refused these messages: {error}"
            raise RequestError(message, "messages") from None

    def _adapt(self, message: Json) -> Json:
        """Put calls and results in a form that this template will print."""
        calls = message.get("tool_calls", [])
        if self.dialect.marker == dialects.MISTRAL.marker:  # it insists on ids of nine characters
            if calls:
                return message | {"tool_calls": [c | {"id": _nine(c["id"])} for c in calls]}
            if message["role"] == "tool":
                return message | {"tool_call_id": _nine(message.get("tool_call_id", ""))}
        if calls and not (self._own_dialect and "tool_calls" in self._source):
            return {"role": "assistant", "content": message["content"] + self.dialect.write(calls)}
        if message["role"] == "tool" and not self._own_dialect:
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            return {"role": "user", "content": result}
        return message


def _nine(call_id: str) -> str:
    return sha256(call_id.encode()).hexdigest()[:9]


def _with_brief(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Tell a model whose template knows no tools about them, at the top of the first message."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    first, *rest = messages
    return [first | {"content": f"{TOOL_BRIEF.format(tools=listed)}\n\n{first['content']}"}, *rest]
