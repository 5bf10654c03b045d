"""What a template cannot tell: calls that it never renders, and spellings that only models use."""

import json
import re
from collections.abc import Callable
from dataclasses import replace

from latentgate_models.contract.text import Json
from latentgate_models.text.outputs.formats.reply import ID, ReplyFormat

Writer = Callable[[list[Json]], str]  # each call's name and arguments -> their text


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def hermes(functions: list[Json]) -> str:
    return "\n".join(f"<tool_call>\n{to_json(function)}\n</tool_call>" for function in functions)


def granite(functions: list[Json]) -> str:
    return f"<|tool_call|>{to_json(functions)}"


def python_calls(functions: list[Json]) -> str:
    def call(name: str, arguments: Json) -> str:
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"

    return f"[{', '.join(call(**function) for function in functions)}]"


def lfm2(functions: list[Json]) -> str:
    return f"<|tool_call_start|>{python_calls(functions)}<|tool_call_end|>"


# By a marker in the template or among the tokenizer's added tokens.
WRITERS: dict[str, Writer] = {
    "<|tool_call|>": granite,
    "<|tool_call_start|>": lfm2,
    "<|tool_list_start|>": lfm2,
    "<tool_call>": hermes,
}


def reasoning_markers(source: str) -> tuple[str, str]:
    """Those that a template mentions, as it does to open reasoning or to strip it."""
    if found := re.search(r"</?((?:\w+[:|])?think)>", source):
        return f"<{found[1]}>", f"</{found[1]}>"
    return ("[THINK]", "[/THINK]") if "[/THINK]" in source else ("", "")


def with_known_spellings(reply: ReplyFormat) -> ReplyFormat:
    if not (calls := reply.calls):
        return reply
    # Mistral's templates print each call's id, which its models mostly leave out.
    ids = re.compile(rf', "id": "{ID}"|\[CALL_ID\]{ID}')

    def either(spellings: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*spellings, *(ids.sub("", each) for each in spellings)]))

    calls = replace(
        calls,
        middles=either(calls.middles),
        joints=either(calls.joints),
        closings=either(calls.closings),
    )
    if "<|channel|>final<|message|>" not in reply.text_starts:
        return replace(reply, calls=calls)
    # In gpt-oss's Harmony the recipient may follow the channel, and a content type may be named.
    kinds = "<|message|>", " json<|message|>", " <|constrain|>json<|message|>"
    channels = "<|channel|>commentary", "<|channel|>analysis"
    middles = (channel + kind for channel in ("", *channels) for kind in kinds)
    texts = (channel + kind for channel in ("<|channel|>final", channels[0]) for kind in kinds)
    calls = replace(
        calls,
        openings=(*calls.openings, *(f"{channel} to=functions." for channel in channels)),
        middles=tuple(dict.fromkeys([*calls.middles, *middles])),
    )
    return replace(reply, text_starts=tuple(texts), calls=calls)
