"""Learns a reply's parts from how a template renders turns with and without each of them."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace

from latentgate_models.contract.text import Json
from latentgate_models.text.outputs.formats.known import with_known_spellings
from latentgate_models.text.outputs.formats.learn_calls import learn_calls
from latentgate_models.text.outputs.formats.probes import (
    FIRST,
    KEY,
    REASONING,
    TEXT,
    USER,
    VALUE,
    NotUnderstoodError,
    Render,
    after_common_start,
    between,
    common_prefix,
    common_suffix,
    turn,
)
from latentgate_models.text.outputs.formats.reply import TAG, ReplyFormat, ToolCallFormat

# By default, and with each of the variables that templates use to switch reasoning on and off.
SWITCHES: list[Json] = [
    {},
    *({"enable_thinking": on, "thinking": on} for on in (True, False)),
    {"reasoning_effort": "high"},
]
ARGUMENTS = {KEY: VALUE}


def learn_reply(render: Render, end_tokens: Collection[str], hint: tuple[str, str]) -> ReplyFormat:
    """`hint` is the markers of reasoning, for a template that never renders any."""
    return _Learner(render, end_tokens).learn(hint)


class _Learner:
    def __init__(self, render: Render, end_tokens: Collection[str]) -> None:
        self._render, self._end_tokens = render, end_tokens
        self._prompts = [render([USER], {"add_generation_prompt": True} | s) for s in SWITCHES]
        answered = render([USER, turn(text=TEXT)], {}).partition(TEXT)[0]
        # What precedes every reply. A switch that adds to the question itself is left out.
        self._prompts = [prompt for prompt in self._prompts if common_prefix(prompt, answered)]
        rest = after_common_start(answered, *self._prompts) if self._prompts else answered
        self._base = answered.removesuffix(rest)
        thinking = (s for s in SWITCHES if REASONING in self._reasoned(s))
        self._switch = next(thinking, {})
        self._ending = self._turn(turn(text=TEXT)).partition(TEXT)[2]
        # Some templates print more after the last turn's end token, whatever the turn holds.
        rest = self._ending.removeprefix(self._cut(self._ending))
        self._after_turn = rest.removeprefix(next(filter(rest.startswith, end_tokens), ""))

    def learn(self, hint: tuple[str, str]) -> ReplyFormat:
        start, end = self._reasoning_markers() or hint
        header = self._base.removeprefix(self._render([USER], {})).strip()
        leads = self._leads(TEXT, end, lambda **more: turn(text=TEXT, **more))
        bare = _without(header, leads)
        text_starts = [
            lead for lead in bare if lead not in ("", start) and not (end and end in lead)
        ]
        reply = ReplyFormat(start, end, tuple(dict.fromkeys(text_starts)))
        tag = TAG.match(self._ending.lstrip())
        if reply.text_starts:
            ends = filter(None, [tag and tag[0], end if bare != leads else ""])
            trailer = self._cut(self._ending.lstrip()[tag.end() if tag else 0 :]).strip()
            reply = replace(
                reply,
                text_ends=tuple(dict.fromkeys(ends)),
                header=header if bare != leads else "",
                trailer=trailer,
            )
        elif (
            tag and self._cut(tag[0]) == tag[0]
        ):  # the prompt opens the text, and the model ends it
            reply = replace(reply, text_ends=(tag[0],))
        with suppress(NotUnderstoodError):
            reply = replace(reply, calls=self._calls(reply))
        return with_known_spellings(reply)

    def _turn(self, message: Json, switch: Json | None = None) -> str:
        text = self._render([USER, message], self._switch if switch is None else switch)
        return after_common_start(text, self._base)

    def _reasoned(self, switch: Json) -> str:
        """Some templates keep reasoning only beside a call."""
        text = self._turn(turn(text=TEXT, reasoning=REASONING), switch)
        return (
            text if REASONING in text else self._turn(turn(ARGUMENTS, reasoning=REASONING), switch)
        )

    def _reasoning_markers(self) -> tuple[str, str] | None:
        before, _, after = self._reasoned(self._switch).partition(REASONING)
        gap = re.split(f"{TEXT}|{FIRST}", after)[0].strip()
        if not (end := tag[0] if (tag := TAG.match(gap)) else gap):
            return None
        opened = [after_common_start(p, self._base) for p in self._prompts if end not in p]
        starts = [before.rpartition(end)[2], *opened, *TAG.findall(self._base)[-1:]]
        return next(((start.strip(), end) for start in starts if start.strip()), None)

    def _leads(self, word: str, end: str, message: Callable[..., Json]) -> list[str]:
        """What stands before the part that holds `word`: at first, and after reasoning."""
        plain, reasoned = self._turn(message()), self._turn(message(reasoning=REASONING))
        leads = []
        if word in plain:
            lead = plain.partition(word)[0]
            leads.append(lead.rpartition(end)[2] if end else lead)
        if end:
            with suppress(NotUnderstoodError):
                lead = between(between(reasoned, REASONING, word), end)
                leads += [lead.rpartition(end)[2], lead]
        return [lead.lstrip() for lead in leads]

    def _calls(self, reply: ReplyFormat) -> ToolCallFormat:
        leads = self._leads(FIRST, reply.reasoning_end, lambda **more: turn(ARGUMENTS, **more))
        with suppress(NotUnderstoodError):
            lead = between(self._turn(turn(ARGUMENTS, text=TEXT)), TEXT, FIRST)
            for end in reply.text_ends:
                lead = lead.rpartition(end)[2]
            leads.append(lead.lstrip())
        for end in reply.text_ends:  # an empty text may come first
            leads += [lead.rpartition(end)[2].lstrip() for lead in leads]
        openings = [lead for lead in _without(reply.header, leads) if self._cut(lead) == lead]
        if not openings:
            raise NotUnderstoodError
        calls = learn_calls(lambda *each: self._turn(turn(*each)), openings, self._closing)
        return replace(calls, joints=tuple(j for j in calls.joints if self._cut(j) == j))

    def _closing(self, text: str) -> str:
        """Without the end of the turn, for which the model writes an end token."""
        text = text.removesuffix(self._after_turn)
        if (cut := self._cut(text)) != text:
            return cut
        return text.removesuffix(common_suffix(text, self._ending))

    def _cut(self, text: str) -> str:
        """Up to the first end token."""
        return text[: min([len(text), *(text.find(e) for e in self._end_tokens if e in text)])]


def _without(header: str, leads: Iterable[str]) -> list[str]:
    return [lead.removeprefix(header).lstrip() for lead in leads]
