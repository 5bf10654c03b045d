"""How each family of chat templates writes tool calls, and a reader for them.

Once a model opens a call, a grammar holds it to its format's exact layout. So the reader can
stream a call's arguments as they come, and never meets a malformed one.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from latentgate_models.contract.text import CallDelta, Json

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ToolCallFormat:
    """marker opening NAME middle ARGUMENTS (joint NAME middle ARGUMENTS)* closing"""

    marker: str
    opening: str
    middle: str
    joint: str | None  # `None` where a turn holds one call
    closing: str

    def triggers(self, names: Iterable[str]) -> list[str]:
        """Text that means a call has begun."""
        return [self.marker] if self.marker else [f'{self.opening}{name}"' for name in names]

    def write(self, calls: list[Json]) -> str:
        functions = [call["function"] for call in calls]
        bodies = [
            f["name"] + self.middle + json.dumps(f["arguments"], ensure_ascii=False)
            for f in functions
        ]
        return self.marker + self.opening + (self.joint or "").join(bodies) + self.closing


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
QWEN = ToolCallFormat(
    "<tool_call>",
    f"\n{_NAME}",
    _ARGUMENTS,
    f"}}\n</tool_call>\n<tool_call>\n{_NAME}",
    "}\n</tool_call>",
)
GRANITE = ToolCallFormat("<|tool_call|>", f"[{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]")
MISTRAL = ToolCallFormat("[TOOL_CALLS]", f"[{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]")
MISTRAL_BARE = ToolCallFormat("[TOOL_CALLS]", "", "[ARGS]", "[TOOL_CALLS]", "")
LLAMA = ToolCallFormat("", _NAME, '", "parameters": ', None, "}")
SIGNS = {
    "<|tool_call|>": GRANITE,
    "<tool_call>": QWEN,
    "[ARGS]": MISTRAL_BARE,
    "[TOOL_CALLS]": MISTRAL,
    '"parameters": ': LLAMA,
}


def detect_format(template: str) -> ToolCallFormat | None:
    return next((call_format for sign, call_format in SIGNS.items() if sign in template), None)


class ToolCallParser:
    """Reads the text that follows a format's marker."""

    def __init__(self, call_format: ToolCallFormat) -> None:
        leads = "|".join(
            map(re.escape, [call_format.joint or call_format.opening, call_format.opening])
        )
        self._head = re.compile(rf" ?(?:{leads})([\w.:/-]+){re.escape(call_format.middle)}")
        self._unread = ""
        self._index = -1
        self._in_arguments = self._in_string = self._escaped = False
        self._depth = 0

    def feed(self, text: str) -> list[CallDelta]:
        self._unread += text
        deltas = []
        while self._unread:
            name = None
            if not self._in_arguments:
                if not (head := self._head.match(self._unread)):
                    break
                name, self._unread = head[1], self._unread[head.end() :]
                self._index, self._in_arguments = self._index + 1, True
            end = self._scan(self._unread)
            deltas.append(CallDelta(self._index, name, self._unread[:end]))
            self._unread = self._unread[end:]
        return deltas

    def _scan(self, text: str) -> int:
        """How much of `text` belongs to the arguments, which are one JSON object."""
        for i, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    self._in_arguments = False
                    return i + 1
        return len(text)
