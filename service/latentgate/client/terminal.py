"""Text from a server, made safe to print."""

import re

# Control characters other than tab and newline: a terminal would take them as commands.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return CONTROLS.sub(lambda found: "" if found[0] == "\r" else ascii(found[0])[1:-1], text)
