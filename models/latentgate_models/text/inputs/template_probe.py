"""Finds out what a chat template expects and how its model replies, by rendering made-up turns."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import product
from typing import Any

from latentgate_models.contract.text import Json
from latentgate_models.text.inputs.message_style import EXAMPLE, MessageStyle
from latentgate_models.text.outputs.formats import known, response_template
from latentgate_models.text.outputs.formats.learn_reply import ARGUMENTS, learn_reply
from latentgate_models.text.outputs.formats.probes import (
    FIRST,
    KEY,
    QUESTION,
    REASONING,
    SECOND,
    TEXT,
    TOOLS,
    USER,
    VALUE,
    turn,
)
from latentgate_models.text.outputs.formats.reply import ID, INDEX, ReplyFormat

CALL = turn(ARGUMENTS)
CALL_ID = CALL["tool_calls"][0]["id"]
RESULT = {"role": "tool", "tool_call_id": CALL_ID, "content": "ResultZq"}
IDS: Any = ("given", "nine", "named")


class TemplateProbe:
    def __init__(self, render: Callable[[list[Json], list[Json], Json], str]) -> None:
        """`render` takes messages, tools and the template's variables."""
        self._render = render

    def learn(
        self, source: str, added: Collection[str], end_tokens: Collection[str], described: Json
    ) -> tuple[MessageStyle, ReplyFormat]:
        """`added` are the tokenizer's added tokens, and `described` its `response_template`."""
        style = self._style_for_text()
        lists_tools = FIRST in self._whole(style, [USER])
        if own := self._style_for_calls(style):
            style = own
        elif writer := response_template.writer(described):
            style = replace(style, writer=writer)
        elif lists_tools:
            signs = [sign for place in (source, added) for sign in known.WRITERS if sign in place]
            style = replace(style, writer=known.WRITERS[signs[0]] if signs else None)
        else:
            style = replace(style, writer=known.hermes, plain_results=True)
        hint = response_template.reasoning_markers(described) or known.reasoning_markers(source)
        reply = learn_reply(lambda *turns: self._reply(style, *turns), end_tokens, hint)
        if not reply.calls and style.writer is known.hermes:  # as where the template refuses probes
            plain = learn_reply(_hermes_alone, (), ("", ""))
            reply = replace(reply, calls=plain.calls)
        bare = [{"type": "function", "function": {"name": FIRST}}]
        both = turn(ARGUMENTS, text=TEXT, reasoning=REASONING)
        style = replace(
            style,
            one_call=bool(own) and SECOND not in self._reply(style, [USER, turn({}, {})]),
            text_or_reasoning=bool(own) and not self._reply(style, [USER, both]),
            detailed_tools=lists_tools and not self._whole(style, [USER], bare),
            example="" if lists_tools else self._example(style, reply, end_tokens),
        )
        style = self._style_for_results(style)
        return replace(style, skips_calls=not (own or style.writer)), reply

    def _style_for_text(self) -> MessageStyle:
        for always_reasoning, content_parts in product((False, True), repeat=2):
            style = MessageStyle(content_parts, always_reasoning)
            if TEXT in self._whole(style, [USER, turn(text=TEXT)], []).partition(QUESTION)[2]:
                return style
        return MessageStyle()

    def _style_for_results(self, plain: MessageStyle) -> MessageStyle:
        for style in plain, replace(plain, named_results=True):
            if RESULT["content"] in self._reply(style, [USER, CALL, RESULT]):
                return style
        return replace(plain, plain_results=True)

    def _style_for_calls(self, plain: MessageStyle) -> MessageStyle | None:
        for text_arguments, ids in product((False, True), IDS):
            style = replace(plain, ids=ids, text_arguments=text_arguments)
            text = self._reply(style, [USER, CALL])
            if FIRST in text and VALUE in text:
                return style
        return None

    def _example(self, style: MessageStyle, reply: ReplyFormat, ends: Collection[str]) -> str:
        if style.writer or not reply.calls:
            return (style.writer or known.hermes)([EXAMPLE])
        text = self._reply(style, [USER, CALL])
        after = text.partition(FIRST)[2]
        for end in ends:
            after = after.partition(end)[0]
        words = {FIRST: "function_name", KEY: "argument", VALUE: "value", ID: "id", INDEX: "0"}
        text = reply.calls.openings[0] + FIRST + after
        for word, shown in words.items():
            text = text.replace(word, shown)
        return text.strip()

    def _whole(
        self,
        style: MessageStyle,
        messages: list[Json],
        tools: list[Json] = TOOLS,
        variables: Json | None = None,
    ) -> str:
        try:
            return self._render(*style.adapt(messages, tools), variables or {})
        except Exception:  # a template is a program, and fails in any way it likes
            return ""

    def _reply(
        self, style: MessageStyle, messages: list[Json], variables: Json | None = None
    ) -> str:
        """What follows the question, with a placeholder for each call's id."""
        text = self._whole(style, messages, TOOLS, variables).partition(QUESTION)[2]
        if style.ids != "named":
            adapted = MessageStyle(ids=style.ids).adapt(messages, [])[0]
            for call in (call for message in adapted for call in message.get("tool_calls", [])):
                text = text.replace(call["id"], ID).replace(call["id"][-9:], ID)
        return text


def _hermes_alone(messages: list[Json], _: Json) -> str:
    adapted = MessageStyle(writer=known.hermes).adapt(messages, [])[0]
    return "".join(message["content"] for message in adapted[1:])
